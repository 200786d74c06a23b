package cep

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// This is the side that answers inquiries. A receipt comes from the endpoints alone, so it
// needs no state of its own, is true after a restart, and does not wait for any consumer.

// maxInquiriesIn bounds those that wait for their receipts. One more is answered at once.
const maxInquiriesIn = 64

// takeInquiry leaves the receipt to the next Expire. Messages that were sent
// before the inquiry, through a tunnel, may be later in the same batch.
func (m *Manager) takeInquiry(in *arguments) {
	if in.peer != 0 {
		m.peers.at(in.peer).receipts = receiptsGiven
	}
	if len(m.inquiriesIn) >= maxInquiriesIn {
		m.sendReceipt(&in.datagram)
		return
	}
	m.inquiriesIn = append(m.inquiriesIn, in.datagram)
}

func (m *Manager) sendReceipts() {
	for i := range m.inquiriesIn {
		m.sendReceipt(&m.inquiriesIn[i])
	}
	m.inquiriesIn = nil
}

// sendReceipt tells of the asker's own connections only, since a remote ID is filed under its peer.
func (m *Manager) sendReceipt(d *Datagram) {
	p := m.port(d.Port)
	if p == nil {
		return
	}
	asker := m.peers.byAddress[p.peerAddress(&d.Path)]
	inquiry := d.MAD.Inquiry()
	receipt := mad.Receipt{Inquiry: inquiry.ID}
	for i, id := range inquiry.Senders {
		slot := m.byRemoteID[peerKey{asker, uint32(id)}]
		if slot != 0 && m.slots.at(slot).awaitsConsumer() {
			receipt.Waiting = receipt.Waiting.With(i)
		}
	}
	out := m.datagram(d.Port, &d.Path)
	receipt.Encode(&out.MAD, d.MAD.Header().TID)
	m.countSent(out)
}

// awaitsConsumer reports an endpoint that has a peer's message, and owes the answer.
func (e *endpoint) awaitsConsumer() bool {
	switch e.state {
	case cm.REQRcvd, cm.MRAREQSent, cm.REPRcvd, cm.MRAREPSent, cm.DREQRcvd, cm.SIDRReqRcvd:
		return true
	default:
		return false
	}
}
