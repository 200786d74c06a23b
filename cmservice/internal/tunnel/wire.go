package tunnel

import (
	"bytes"
	"encoding/binary"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

var be = binary.BigEndian

// wireVersion is in every invitation and packet. Any other is ignored.
const wireVersion = 1

// attrInvitation is no attribute of the CM class, so an agent without tunnels drops it.
const attrInvitation mad.Attr = 0xff10

// key is what a peer's packets must start with. It travels only in an invitation.
type key uint64

// invitation is a MAD that says where its sender takes packets.
type invitation struct {
	isReply bool
	port    uint16
	key     key
}

const versionAt, isReplyAt, portAt, keyAt = 24, 25, 26, 28

func (i invitation) encode(tid mad.TID) (msg mad.MAD) {
	msg.SetHeader(mad.Header{BaseVersion: 1, Class: mad.ClassCM, Version: mad.VersionPrivate, Method: mad.MethodSend, TID: tid, Attr: attrInvitation})
	msg[versionAt] = wireVersion
	if i.isReply {
		msg[isReplyAt] = 1
	}
	be.PutUint16(msg[portAt:], i.port)
	be.PutUint64(msg[keyAt:], uint64(i.key))
	return msg
}

// IsInvitation reports a MAD that is for Table.Invited, and not for the CM.
func IsInvitation(msg *mad.MAD) bool {
	return msg.Attr() == attrInvitation && msg.Version() == mad.VersionPrivate
}

func parseInvitation(msg *mad.MAD) (i invitation, ok bool) {
	i = invitation{isReply: msg[isReplyAt] != 0, port: be.Uint16(msg[portAt:]), key: key(be.Uint64(msg[keyAt:]))}
	return i, msg[versionAt] == wireVersion && i.port != 0
}

// MaxPacket fits the least MTU of IPv6.
const MaxPacket = 1200

type packetKind uint8

const (
	// ping is padded to MaxPacket, so that its pong vouches for any packet.
	ping packetKind = iota + 1
	pong
	// messages has MADs, each as a length of 16 bits and its bytes up to the last that is not zero.
	messages
)

type header struct {
	key          key
	kind         packetKind
	trafficClass uint8
}

const headerSize = 11

func (h header) append(b []byte) []byte {
	b = be.AppendUint64(b, uint64(h.key))
	return append(b, wireVersion, byte(h.kind), h.trafficClass)
}

func parseHeader(packet []byte) (h header, rest []byte, ok bool) {
	if len(packet) < headerSize || len(packet) > MaxPacket || packet[8] != wireVersion {
		return h, nil, false
	}
	return header{key(be.Uint64(packet)), packetKind(packet[9]), packet[10]}, packet[headerSize:], true
}

// appendMAD reports false, and appends nothing, if the packet has no room.
func appendMAD(packet []byte, msg *mad.MAD) ([]byte, bool) {
	used := bytes.TrimRight(msg[:], "\x00")
	if len(packet)+2+len(used) > MaxPacket {
		return packet, false
	}
	packet = be.AppendUint16(packet, uint16(len(used)))
	return append(packet, used...), true
}

// nextMAD reports false at the end, and at anything that is not a MAD between agents.
func nextMAD(b []byte, msg *mad.MAD) (rest []byte, ok bool) {
	if len(b) < 2 {
		return nil, false
	}
	size, rest := int(be.Uint16(b)), b[2:]
	if size > mad.Size || size > len(rest) {
		return nil, false
	}
	*msg = mad.MAD{}
	copy(msg[:], rest[:size])
	return rest[size:], msg.Version() == mad.VersionPrivate && isCarried(msg.Attr())
}

// isCarried leaves out the rare messages, such as a REJ, which must not overtake the
// one before them. They always take the slower way.
func isCarried(attr mad.Attr) bool {
	switch attr {
	case mad.AttrREQ, mad.AttrREP, mad.AttrRTU, mad.AttrDREQ, mad.AttrDREP, mad.AttrSIDRReq, mad.AttrSIDRRep:
		return true
	default:
		return false
	}
}
