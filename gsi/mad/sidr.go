package mad

// SIDRReq asks which datagram QP serves a service ID.
type SIDRReq struct {
	RequestID   CommID
	PKey        PKey
	ServiceID   ServiceID
	PrivateData [216]byte
}

func (r *SIDRReq) layout(f fields) {
	whole(f, 0, &r.RequestID)
	whole(f, 4, &r.PKey)
	whole(f, 8, &r.ServiceID)
	f.bytes(16, r.PrivateData[:])
}

// Encode implements Message.
func (r *SIDRReq) Encode(m *MAD) { r.layout(m.writer(AttrSIDRReq)) }

// Decode implements Message.
func (r *SIDRReq) Decode(m *MAD) { r.layout(m.reader()) }

// SIDRRep answers a SIDRReq.
type SIDRRep struct {
	RequestID   CommID
	Status      SIDRStatus
	InfoLength  uint8
	VendorID    uint32
	QPN         QPN
	ServiceID   ServiceID
	QKey        QKey
	Info        [InfoSize]byte
	PrivateData [136]byte
}

func (r *SIDRRep) layout(f fields) {
	whole(f, 0, &r.RequestID)
	whole(f, 4, &r.Status)
	whole(f, 5, &r.InfoLength)
	field(f, 8, 0, 24, &r.QPN)
	f.scattered(&r.VendorID, 6, 7, 11)
	whole(f, 12, &r.ServiceID)
	whole(f, 20, &r.QKey)
	f.bytes(24, r.Info[:])
	f.bytes(96, r.PrivateData[:])
}

// Encode implements Message.
func (r *SIDRRep) Encode(m *MAD) { r.layout(m.writer(AttrSIDRRep)) }

// Decode implements Message.
func (r *SIDRRep) Decode(m *MAD) { r.layout(m.reader()) }
