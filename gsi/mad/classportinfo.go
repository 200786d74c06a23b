package mad

// Capabilities that a CM announces in ClassPortInfo.
const (
	CapReliableConnection   = 1 << 9
	CapUnreliableConnection = 1 << 12
	CapSIDR                 = 1 << 13
)

// ClassPortInfo describes a management class on a port.
type ClassPortInfo struct {
	BaseVersion     uint8
	ClassVersion    Version
	CapabilityMask  uint16
	CapabilityMask2 uint32
	ResponseTime    Timeout
	Redirect, Trap  Target
	// TrapHopLimit sits where Redirect has reserved bits.
	TrapHopLimit uint8
}

// Target is where ClassPortInfo sends requests or traps.
type Target struct {
	GID          GID
	TrafficClass uint8
	SL           uint8
	FlowLabel    uint32
	LID          LID
	PKey         PKey
	QPN          QPN
	QKey         QKey
}

func (t *Target) layout(f fields) {
	f.bytes(0, t.GID[:])
	whole(f, 16, &t.TrafficClass)
	field(f, 17, 0, 4, &t.SL)
	field(f, 17, 4, 20, &t.FlowLabel)
	whole(f, 20, &t.LID)
	whole(f, 22, &t.PKey)
	field(f, 25, 0, 24, &t.QPN)
	whole(f, 28, &t.QKey)
}

func (r *ClassPortInfo) layout(f fields) {
	whole(f, 0, &r.BaseVersion)
	whole(f, 1, &r.ClassVersion)
	whole(f, 2, &r.CapabilityMask)
	field(f, 4, 0, 27, &r.CapabilityMask2)
	field(f, 7, 3, 5, &r.ResponseTime)
	r.Redirect.layout(f.from(8))
	r.Trap.layout(f.from(40))
	whole(f, 64, &r.TrapHopLimit)
}

// Encode implements Message.
func (r *ClassPortInfo) Encode(m *MAD) { r.layout(m.writer(AttrClassPortInfo)) }

// Decode implements Message.
func (r *ClassPortInfo) Decode(m *MAD) { r.layout(m.reader()) }
