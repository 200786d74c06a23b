package mad

import "encoding/binary"

var be = binary.BigEndian

// Size is the length of every MAD.
const Size = 256

const headerSize = 24

// MAD is one datagram as it is on the wire.
type MAD [Size]byte

type (
	// Class is a management class.
	Class uint8
	// Version is a class version.
	Version uint8
	// Method is a MAD's method.
	Method uint8
	// Status is the status field of a MAD's header.
	Status uint16
	// Attr names the message that a MAD carries.
	Attr uint16
)

// Classes.
const (
	ClassSA Class = 3
	ClassCM Class = 7
)

// VersionStandard is the CM of the spec. VersionPrivate carries the same
// messages between agents whose kernels have claimed the standard one.
const (
	VersionStandard Version = 2
	VersionPrivate  Version = 0x7f
)

// Methods.
const (
	MethodGet     Method = 1
	MethodSet     Method = 2
	MethodSend    Method = 3
	MethodGetResp Method = 0x81
)

// Header statuses.
const (
	StatusBusy            Status = 1
	StatusBadVersion      Status = 1 << 2
	StatusBadMethod       Status = 2 << 2
	StatusBadMethodOrAttr Status = 3 << 2
)

// Attributes of the CM class, and the one that we ask of the SA.
const (
	AttrClassPortInfo Attr = 0x01
	AttrREQ           Attr = 0x10
	AttrMRA           Attr = 0x11
	AttrREJ           Attr = 0x12
	AttrREP           Attr = 0x13
	AttrRTU           Attr = 0x14
	AttrDREQ          Attr = 0x15
	AttrDREP          Attr = 0x16
	AttrSIDRReq       Attr = 0x17
	AttrSIDRRep       Attr = 0x18
	AttrLAP           Attr = 0x19
	AttrAPR           Attr = 0x1a
	AttrPathRecord    Attr = 0x35
)

func (a Attr) String() string {
	if a == AttrClassPortInfo {
		return "ClassPortInfo"
	}
	if a < AttrREQ || a > AttrAPR {
		return nameOf(int(a), "attribute")
	}
	return [...]string{"REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP", "LAP", "APR"}[a-AttrREQ]
}

// Header is the part that all MADs share.
type Header struct {
	BaseVersion   uint8
	Class         Class
	Version       Version
	Method        Method
	Status        Status
	ClassSpecific uint16
	TID           TID
	Attr          Attr
	AttrMod       uint32
}

func (h *Header) layout(f fields) {
	whole(f, 0, &h.BaseVersion)
	whole(f, 1, &h.Class)
	whole(f, 2, &h.Version)
	whole(f, 3, &h.Method)
	whole(f, 4, &h.Status)
	whole(f, 6, &h.ClassSpecific)
	whole(f, 8, &h.TID)
	whole(f, 16, &h.Attr)
	whole(f, 20, &h.AttrMod)
}

// Header decodes the common header.
func (m *MAD) Header() (h Header) {
	h.layout(fields{b: m[:]})
	return h
}

// SetHeader replaces the common header.
func (m *MAD) SetHeader(h Header) {
	clear(m[:headerSize])
	h.layout(fields{b: m[:], write: true})
}

// Attr is a short cut to the header's attribute.
func (m *MAD) Attr() Attr { return Attr(be.Uint16(m[16:])) }

// Version is a short cut to the header's class version.
func (m *MAD) Version() Version { return Version(m[2]) }

// IDs returns the sender's communication ID and the one that it addresses. A
// REQ or SIDR_REQ addresses none, and a SIDR_REP's sender has none.
func (m *MAD) IDs() (sender, receiver CommID) {
	first, second := CommID(be.Uint32(m[headerSize:])), CommID(be.Uint32(m[headerSize+4:]))
	switch m.Attr() {
	case AttrREQ, AttrSIDRReq:
		return first, 0
	case AttrSIDRRep:
		return 0, first
	default:
		return first, second
	}
}

// ServiceID is a short cut to the service that a REQ or SIDR_REQ asks for.
func (m *MAD) ServiceID() ServiceID { return ServiceID(be.Uint64(m[headerSize+8:])) }

// PrivateData is the message's whole room for private data, in place. The wire
// has no length for it: what the sender did not fill is zero.
func (m *MAD) PrivateData() []byte { return m[Size-m.Attr().PrivateDataSize():] }

// PrivateDataSize is how much private data the message holds.
func (a Attr) PrivateDataSize() int {
	if a < AttrREQ || a > AttrAPR {
		return 0
	}
	return [...]int{92, 222, 148, 196, 224, 220, 224, 216, 136, 168, 148}[a-AttrREQ]
}

func (m *MAD) reader() fields { return fields{b: m[headerSize:]} }

// writer starts a CM message in m. The caller may change the header after it.
func (m *MAD) writer(a Attr) fields {
	*m = MAD{0: 1, 1: byte(ClassCM), 2: byte(VersionStandard), 3: byte(MethodSend), 17: byte(a)}
	return fields{b: m[headerSize:], write: true}
}

// Stamp sets what differs between the headers of CM messages.
func (m *MAD) Stamp(v Version, tid TID, attrMod uint32) {
	m[2] = byte(v)
	be.PutUint64(m[8:], uint64(tid))
	be.PutUint32(m[20:], attrMod)
}

// Message is the body of a CM MAD.
type Message interface {
	// Encode overwrites the MAD with this message under a standard header.
	Encode(*MAD)
	// Decode reads the MAD's body as this message.
	Decode(*MAD)
}

// Decode parses any CM MAD.
func Decode(b []byte) (Header, Message, error) {
	if len(b) != Size {
		return Header{}, nil, ErrSize
	}
	m := (*MAD)(b)
	h := m.Header()
	blank, known := messages[h.Attr]
	if h.BaseVersion != 1 || h.Class != ClassCM || !known {
		return h, nil, ErrUnsupported
	}
	msg := blank()
	msg.Decode(m)
	return h, msg, nil
}

var messages = map[Attr]func() Message{
	AttrClassPortInfo: func() Message { return new(ClassPortInfo) },
	AttrREQ:           func() Message { return new(REQ) },
	AttrMRA:           func() Message { return new(MRA) },
	AttrREJ:           func() Message { return new(REJ) },
	AttrREP:           func() Message { return new(REP) },
	AttrRTU:           func() Message { return new(RTU) },
	AttrDREQ:          func() Message { return new(DREQ) },
	AttrDREP:          func() Message { return new(DREP) },
	AttrSIDRReq:       func() Message { return new(SIDRReq) },
	AttrSIDRRep:       func() Message { return new(SIDRRep) },
	AttrLAP:           func() Message { return new(LAP) },
	AttrAPR:           func() Message { return new(APR) },
}

// IsRequest reports the messages that look for a listener.
func (a Attr) IsRequest() bool { return a == AttrREQ || a == AttrSIDRReq }
