package mad_test

import (
	"bytes"
	"encoding/hex"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
	"pgregory.net/rapid"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/roce"
)

// kernelMADs reads the captures of Linux's CM talking to itself. Decoding the
// frames checks the kernel's ICRCs too.
func kernelMADs(t testing.TB) (all []mad.MAD) {
	files, _ := filepath.Glob("testdata/*.pcap")
	for _, name := range files {
		raw, _ := os.ReadFile(name)
		r, err := pcapgo.NewReader(bytes.NewReader(raw))
		if err != nil {
			t.Fatal(err)
		}
		for p := range gopacket.NewPacketSource(r, r.LinkType()).Packets() {
			udp, flow := p.TransportLayer().(*layers.UDP), p.NetworkLayer().NetworkFlow()
			from, _ := netip.AddrFromSlice(flow.Src().Raw())
			to, _ := netip.AddrFromSlice(flow.Dst().Raw())
			msg, err := roce.Decode(udp.Payload, netip.AddrPortFrom(from, uint16(udp.SrcPort)), netip.AddrPortFrom(to, uint16(udp.DstPort)))
			if err != nil {
				t.Fatal(name, err)
			}
			all = append(all, *msg)
		}
	}
	if len(all) != 18 {
		t.Fatalf("the captures have %d MADs", len(all))
	}
	return all
}

func again(b []byte) (out mad.MAD, body mad.Message, err error) {
	h, body, err := mad.Decode(b)
	if err == nil {
		body.Encode(&out)
		out.SetHeader(h)
	}
	return out, body, err
}

func TestKernelCapturesEncodeAgain(t *testing.T) {
	for _, msg := range kernelMADs(t) {
		if out, _, err := again(msg[:]); err != nil || out != msg {
			t.Errorf("%v: %v\n got %x\nwant %x", msg.Attr(), err, out, msg)
		}
	}
}

// The expected values are tshark's reading of the same packet.
func TestKernelREQ(t *testing.T) {
	var req mad.REQ
	req.Decode(&kernelMADs(t)[0])
	h, _ := mad.ParseIPHeader(req.PrivateData[:])
	got := fmt.Sprint(req.LocalID, req.ServiceID, req.CAGUID, req.QPN, req.StartingPSN, req.RemoteResponseTimeout, req.MaxCMRetries,
		req.Transport(), req.PKey, req.MTU.Bytes(), req.Primary.RemoteGID, req.Primary.HopLimit, req.Primary.AckTimeout, h)
	if want := "0xbf98048a port 7471 50:c1:61:ff:fe:2b:37:49 17 78973 20 15 RC 0xffff 1024 192.0.2.2 64 17 {192.0.2.1:45775 192.0.2.2}"; got != want {
		t.Errorf("got %s", got)
	}
	if !bytes.HasPrefix(req.PrivateData[:], h.Append(nil)) {
		t.Error("the IP header does not encode again")
	}
}

// No capture has these two, so their offsets are spelt out from the spec's tables.
func TestLAPAndAPRLayout(t *testing.T) {
	var m mad.MAD
	(&mad.LAP{IDPair: mad.IDPair{LocalID: 1, RemoteID: 2}, RemoteQPN: 0xabcdef, ResponseTimeout: 0x1f, PrivateData: [168]byte{0x77},
		Path: mad.PathInfo{LocalLID: 3, RemoteLID: 4, FlowLabel: 0x12345, TrafficClass: 6, HopLimit: 7, Rate: 0x3f, SL: 9, SubnetLocal: true, AckTimeout: 1}}).Encode(&m)
	if got, want := hex.EncodeToString(m[24:89]), "000000010000000200000000abcdeff80000000000030004"+strings.Repeat("00", 32)+"12345006073f980877"; got != want {
		t.Errorf("LAP is %s", got)
	}
	(&mad.APR{InfoLength: 1, Status: mad.APSameAsPrimary, Info: [72]byte{0x55}, PrivateData: [148]byte{0x77}}).Encode(&m)
	if got := hex.EncodeToString(m[32:37]); got != "0105000055" || m.PrivateData()[0] != 0x77 {
		t.Errorf("APR is %s", got)
	}
}

func FuzzDecode(f *testing.F) {
	for _, msg := range kernelMADs(f) {
		f.Add(msg[:])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		out, first, err := again(b)
		if err != nil {
			return
		}
		if _, second, _ := again(out[:]); !reflect.DeepEqual(first, second) {
			t.Errorf("%+v came back as %+v", first, second)
		}
		if h, ok := mad.ParseIPHeader(out.PrivateData()); ok {
			if back, _ := mad.ParseIPHeader(h.Append(nil)); back != h {
				t.Errorf("%v came back as %v", h, back)
			}
		}
		if r := out.PathRecord(); mad.ParsePathRecord(r.Bytes()) != r {
			t.Errorf("%+v does not come back", r)
		}
	})
}

func FuzzInquiry(f *testing.F) {
	var inquiry, receipt mad.MAD
	(&mad.Inquiry{ID: 1, To: netip.MustParseAddr("192.0.2.1"), Senders: make([]mad.CommID, mad.MaxInquiryIDs)}).Encode(&inquiry, 2)
	(&mad.Receipt{Inquiry: 1, Waiting: 5}).Encode(&receipt, 2)
	if !inquiry.IsInquiry() || !receipt.IsReceipt() {
		f.Fatal("the seeds are not recognised")
	}
	f.Add(inquiry[:])
	f.Add(receipt[:])
	f.Fuzz(func(t *testing.T, b []byte) {
		var in, out mad.MAD
		copy(in[:], b)
		if in.IsInquiry() {
			q := in.Inquiry()
			q.Encode(&out, 0)
			if !out.IsInquiry() || !reflect.DeepEqual(out.Inquiry(), q) {
				t.Errorf("%+v does not come back", q)
			}
		}
		if in.IsReceipt() {
			r := in.Receipt()
			r.Encode(&out, 0)
			if !out.IsReceipt() || out.Receipt() != r {
				t.Errorf("%+v does not come back", r)
			}
		}
	})
}

func FuzzText(f *testing.F) {
	for _, s := range []string{"0x8001", "0X1", "8001", "02:00:00:00:00:00:00:07", "fe80::1"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		if p, err := mad.ParsePKey(s); err == nil {
			if back, _ := mad.ParsePKey(p.String()); back != p || p.Partition() == 0 {
				t.Errorf("%q gave %v", s, p)
			}
		}
		if g, err := mad.ParseGUID(s); err == nil {
			if back, _ := mad.ParseGUID(g.String()); back != g {
				t.Errorf("%q gave %v", s, g)
			}
		}
	})
}

func TestTimeoutForIsTheShortestEnough(t *testing.T) {
	_ = flag.Set("rapid.seed", "1")
	rapid.Check(t, func(t *rapid.T) {
		d := time.Duration(rapid.Int64Range(1, int64(mad.MaxTimeout.Duration())).Draw(t, "d"))
		if n := mad.TimeoutFor(d); n.Duration() < d || n > 0 && (n-1).Duration() >= d {
			t.Fatalf("%v gave %d", d, n)
		}
	})
}
