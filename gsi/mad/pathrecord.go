package mad

// PathRecordSize is the length of a PathRecord on the wire.
const PathRecordSize = 64

// SelectorExactly marks an MTU, rate or lifetime as the path's own.
const SelectorExactly = 2

// saData is where an SA MAD's record starts, after the RMPP and SA headers.
const saData = 56

// PathRecord is the subnet administrator's description of a path (IBA 15.2.5.16).
type PathRecord struct {
	ServiceID                               ServiceID
	DGID, SGID                              GID
	DLID, SLID                              LID
	FlowLabel                               uint32
	HopLimit, TrafficClass                  uint8
	Reversible                              bool
	NumbPath                                uint8
	PKey                                    PKey
	QoSClass                                uint16
	SL                                      uint8
	MTUSelector, RateSelector, LifeSelector uint8
	MTU                                     MTU
	Rate                                    Rate
	PacketLife                              Timeout
}

func (r *PathRecord) layout(f fields) {
	whole(f, 0, &r.ServiceID)
	f.bytes(8, r.DGID[:])
	f.bytes(24, r.SGID[:])
	whole(f, 40, &r.DLID)
	whole(f, 42, &r.SLID)
	field(f, 44, 4, 20, &r.FlowLabel)
	whole(f, 47, &r.HopLimit)
	whole(f, 48, &r.TrafficClass)
	f.flag(49, 0, &r.Reversible)
	field(f, 49, 1, 7, &r.NumbPath)
	whole(f, 50, &r.PKey)
	field(f, 52, 0, 12, &r.QoSClass)
	field(f, 53, 4, 4, &r.SL)
	field(f, 54, 0, 2, &r.MTUSelector)
	field(f, 54, 2, 6, &r.MTU)
	field(f, 55, 0, 2, &r.RateSelector)
	field(f, 55, 2, 6, &r.Rate)
	field(f, 56, 0, 2, &r.LifeSelector)
	field(f, 56, 2, 6, &r.PacketLife)
}

// Bytes encodes the record.
func (r *PathRecord) Bytes() (b [PathRecordSize]byte) {
	r.layout(fields{b: b[:], write: true})
	return b
}

// ParsePathRecord is the inverse of Bytes.
func ParsePathRecord(b [PathRecordSize]byte) (r PathRecord) {
	r.layout(fields{b: b[:]})
	return r
}

// PathRequest asks for one reversible path in a partition.
type PathRequest struct {
	SGID, DGID GID
	// DLID, unless zero, takes the place of DGID.
	DLID LID
	PKey PKey
	// The administrator's QoS policy can choose a service level by these two.
	// A zero ServiceID is left out; so is QoSClass, unless HasQoSClass.
	ServiceID   ServiceID
	QoSClass    uint16
	HasQoSClass bool
}

// Query builds the Get.
func (q PathRequest) Query(tid TID) (m MAD) {
	const serviceBits, dgidBit, sgidBit, reversibleBit, numbPathBit, pkeyBit, qosClassBit = 3, 1 << 2, 1 << 3, 1 << 11, 1 << 12, 1 << 13, 1 << 14
	components := uint64(dgidBit | sgidBit | reversibleBit | numbPathBit | pkeyBit)
	if q.DLID != 0 {
		const dlidBit = 1 << 4
		components = components&^dgidBit | dlidBit
	}
	if q.ServiceID != 0 {
		components |= serviceBits
	}
	if q.HasQoSClass {
		components |= qosClassBit
	}
	m.SetHeader(Header{BaseVersion: 1, Class: ClassSA, Version: 2, Method: MethodGet, TID: tid, Attr: AttrPathRecord})
	be.PutUint64(m[saData-8:], components)
	r := PathRecord{ServiceID: q.ServiceID, SGID: q.SGID, DGID: q.DGID, DLID: q.DLID, PKey: q.PKey, QoSClass: q.QoSClass, Reversible: true, NumbPath: 1}
	r.layout(fields{b: m[saData:], write: true})
	return m
}

// PathRecord reads the record of an SA MAD.
func (m *MAD) PathRecord() PathRecord { return ParsePathRecord([PathRecordSize]byte(m[saData:])) }
