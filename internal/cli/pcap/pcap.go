// Package pcap writes MADs as a pcapng file. The agent sees no frames, so the
// headers are rebuilt: RoCEv2 over IP, or InfiniBand's own in an ERF record.
package pcap

import (
	"cmp"
	"encoding/binary"
	"io"
	"net/netip"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/roce"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Writer writes one capture.
type Writer struct {
	out io.Writer
	ng  *pcapgo.NgWriter
	// infiniBand is the second interface's number, once there has been a use for it.
	infiniBand int
}

// NewWriter writes the file's header at once, so that an empty capture opens too.
func NewWriter(out io.Writer) (*Writer, error) {
	ng, err := pcapgo.NewNgWriterInterface(out, pcapgo.NgInterface{Name: "roce", LinkType: layers.LinkTypeRaw, TimestampResolution: 9},
		pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "rdma-cm-plugin"}})
	if err != nil {
		return nil, err
	}
	return &Writer{out: out, ng: ng}, ng.Flush()
}

// Write adds a packet.
func (w *Writer) Write(p *nodeapi.Packet) (err error) {
	if len(p.MAD) != mad.Size {
		return mad.ErrSize
	}
	from, to := netip.AddrPortFrom(p.RemoteGID.IP(), roce.UDPPort), netip.AddrPortFrom(p.LocalGID.IP(), roce.UDPPort)
	fromLID, toLID := p.RemoteLID, p.LocalLID
	if p.Sent {
		from, to, fromLID, toLID = to, from, toLID, fromLID
	}
	var payload roce.Packet
	payload.Encode((*mad.MAD)(p.MAD), from, to)
	info, frame := gopacket.CaptureInfo{Timestamp: p.Time}, append(roce.AppendIP(nil, from, to), payload[:]...)
	if !p.Ethernet {
		const linkTypeERF = 197
		if w.infiniBand == 0 {
			w.infiniBand, err = w.ng.AddInterface(pcapgo.NgInterface{Name: "infiniband", LinkType: linkTypeERF, TimestampResolution: 9})
			if err != nil {
				return err
			}
		}
		binary.BigEndian.PutUint16(payload[2:], uint16(p.PKey))
		info.InterfaceIndex, frame = w.infiniBand, erfRecord(p.Time, fromLID, toLID, &payload)
	}
	info.CaptureLength, info.Length = len(frame), len(frame)
	return cmp.Or(w.ng.WritePacket(info, frame), w.ng.Flush())
}

func erfRecord(at time.Time, from, to mad.LID, payload *roce.Packet) []byte {
	const erfSize, typeInfiniBand, varyingLength, lrhSize, vcrcSize, nextIsBTH = 16, 21, 4, 8, 2, 2
	const wire = lrhSize + roce.Size + vcrcSize
	be := binary.BigEndian
	b := binary.LittleEndian.AppendUint64(nil, uint64(at.Unix())<<32|uint64(at.Nanosecond())<<32/1e9)
	b = be.AppendUint16(append(be.AppendUint16(append(b, typeInfiniBand, varyingLength), erfSize+wire), 0, 0), wire)
	b = be.AppendUint16(be.AppendUint16(be.AppendUint16(append(b, 0, nextIsBTH), uint16(to)), (lrhSize+roce.Size)/4), uint16(from))
	return append(append(b, payload[:]...), make([]byte, vcrcSize)...)
}
