package mad

// LAP offers an alternate path.
type LAP struct {
	IDPair
	RemoteQPN       QPN
	ResponseTimeout Timeout
	Path            PathInfo
	PrivateData     [168]byte
}

func (r *LAP) layout(f fields) {
	r.IDPair.layout(f)
	field(f, 12, 0, 24, &r.RemoteQPN)
	field(f, 15, 0, 5, &r.ResponseTimeout)
	r.Path.layout(f.from(20), 41, 39, 40)
	f.bytes(64, r.PrivateData[:])
}

// Encode implements Message.
func (r *LAP) Encode(m *MAD) { r.layout(m.writer(AttrLAP)) }

// Decode implements Message.
func (r *LAP) Decode(m *MAD) { r.layout(m.reader()) }

// APR answers a LAP.
type APR struct {
	IDPair
	InfoLength  uint8
	Status      APStatus
	Info        [InfoSize]byte
	PrivateData [148]byte
}

func (r *APR) layout(f fields) {
	r.IDPair.layout(f)
	whole(f, 8, &r.InfoLength)
	whole(f, 9, &r.Status)
	f.bytes(12, r.Info[:])
	f.bytes(84, r.PrivateData[:])
}

// Encode implements Message.
func (r *APR) Encode(m *MAD) { r.layout(m.writer(AttrAPR)) }

// Decode implements Message.
func (r *APR) Decode(m *MAD) { r.layout(m.reader()) }
