package mad

import "net/netip"

// An inquiry and its receipt pass only between agents. They are a DREQ that names no connection and
// its DREP, with private data. So an agent that knows nothing of them answers all the same, with none.

// MaxInquiryIDs is how many IDs one inquiry has room for.
const MaxInquiryIDs = 45

// inquiryVersion is in both messages. With any other they are a plain probe and its answer.
const inquiryVersion = 1

// InquiryID pairs a receipt with its inquiry. It is never zero.
type InquiryID CommID

// Inquiry asks which of its sender's unanswered messages have arrived.
type Inquiry struct {
	ID InquiryID
	// To picks one of the pods that share an InfiniBand port. It is the zero value on RoCE.
	To netip.Addr
	// Senders has the sender's communication ID for each message.
	Senders []CommID
}

// The layout of an inquiry's private data, which starts with room for an IP header.
const (
	inquiryVersionAt = IPHeaderSize
	inquiryCountAt   = inquiryVersionAt + 1
	inquirySendersAt = inquiryCountAt + 1
	commIDSize       = 4
)

// Encode overwrites the MAD. There must be at most MaxInquiryIDs senders.
func (q *Inquiry) Encode(m *MAD, tid TID) {
	dreq := DREQ{IDPair: IDPair{LocalID: CommID(q.ID)}}
	private := dreq.PrivateData[:]
	if q.To.IsValid() {
		IPHeader{Destination: q.To}.Append(private[:0])
	}
	private[inquiryVersionAt] = inquiryVersion
	private[inquiryCountAt] = uint8(len(q.Senders))
	for i, id := range q.Senders {
		be.PutUint32(private[inquirySendersAt+i*commIDSize:], uint32(id))
	}
	dreq.Encode(m)
	m.Stamp(VersionPrivate, tid, 0)
}

// IsInquiry reports a MAD that [MAD.Inquiry] can read.
func (m *MAD) IsInquiry() bool {
	if m.Attr() != AttrDREQ || m.Version() != VersionPrivate {
		return false
	}
	sender, receiver := m.IDs()
	private := m.PrivateData()
	return sender != 0 && receiver == 0 && private[inquiryVersionAt] == inquiryVersion && private[inquiryCountAt] <= MaxInquiryIDs
}

// Inquiry reads a MAD for which IsInquiry holds.
func (m *MAD) Inquiry() Inquiry {
	sender, _ := m.IDs()
	private := m.PrivateData()
	header, _ := ParseIPHeader(private) // without one, To is the zero value
	q := Inquiry{ID: InquiryID(sender), To: header.Destination, Senders: make([]CommID, private[inquiryCountAt])}
	for i := range q.Senders {
		q.Senders[i] = CommID(be.Uint32(private[inquirySendersAt+i*commIDSize:]))
	}
	return q
}

// Positions is a set of places in an inquiry's Senders.
type Positions uint64

// With adds a place.
func (p Positions) With(i int) Positions { return p | 1<<i }

// Has reports whether a place is in the set.
func (p Positions) Has(i int) bool { return p&(1<<i) != 0 }

// Receipt answers an inquiry.
type Receipt struct {
	Inquiry InquiryID
	// Waiting has the messages that have arrived, and wait for a program's answer.
	// Each of the others has not arrived, or its answer has left before the receipt.
	Waiting Positions
}

// The layout of a receipt's private data.
const receiptVersionAt, receiptWaitingAt = 0, 1

// Encode overwrites the MAD.
func (r *Receipt) Encode(m *MAD, tid TID) {
	drep := DREP{IDPair: IDPair{RemoteID: CommID(r.Inquiry)}}
	drep.PrivateData[receiptVersionAt] = inquiryVersion
	be.PutUint64(drep.PrivateData[receiptWaitingAt:], uint64(r.Waiting))
	drep.Encode(m)
	m.Stamp(VersionPrivate, tid, 0)
}

// IsReceipt reports a MAD that [MAD.Receipt] can read.
func (m *MAD) IsReceipt() bool {
	if m.Attr() != AttrDREP || m.Version() != VersionPrivate {
		return false
	}
	sender, receiver := m.IDs()
	return sender == 0 && receiver != 0 && m.PrivateData()[receiptVersionAt] == inquiryVersion
}

// Receipt reads a MAD for which IsReceipt holds.
func (m *MAD) Receipt() Receipt {
	_, receiver := m.IDs()
	return Receipt{InquiryID(receiver), Positions(be.Uint64(m.PrivateData()[receiptWaitingAt:]))}
}
