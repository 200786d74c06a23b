package mad

// DREQ asks to end a connection.
type DREQ struct {
	IDPair
	RemoteQPN   QPN
	PrivateData [220]byte
}

func (r *DREQ) layout(f fields) {
	r.IDPair.layout(f)
	field(f, 8, 0, 24, &r.RemoteQPN)
	f.bytes(12, r.PrivateData[:])
}

// Encode implements Message.
func (r *DREQ) Encode(m *MAD) { r.layout(m.writer(AttrDREQ)) }

// Decode implements Message.
func (r *DREQ) Decode(m *MAD) { r.layout(m.reader()) }

// DREP answers a DREQ.
type DREP struct {
	IDPair
	PrivateData [224]byte
}

func (r *DREP) layout(f fields) { (*RTU)(r).layout(f) }

// Encode implements Message.
func (r *DREP) Encode(m *MAD) { r.layout(m.writer(AttrDREP)) }

// Decode implements Message.
func (r *DREP) Decode(m *MAD) { r.layout(m.reader()) }
