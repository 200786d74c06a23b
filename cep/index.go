package cep

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// peerKey is a number that a peer chose. It is filed under the peer's address,
// not the adapter GUID that it claims, or any sender could name another's QP
// and have that connection torn down as stale.
type peerKey struct {
	peer peerID
	n    uint32
}

// localQP is an adapter's position in Manager.adapters over a QP number.
type localQP uint32

type crossKey struct {
	peer    peerID
	service mad.ServiceID
}

func (m *Manager) localQP(adapter mad.GUID, qpn mad.QPN) localQP {
	i := slices.Index(m.adapters, adapter)
	if i < 0 {
		i, m.adapters = len(m.adapters), append(m.adapters, adapter)
	}
	return localQP(i)<<24 | localQP(qpn)
}

func (m *Manager) assignID(e *endpoint) {
	for e.LocalID == 0 || m.byID[e.LocalID] != 0 {
		e.LocalID = mad.CommID(m.rand.Uint64())
	}
	m.byID[e.LocalID] = e.slot
}

// checkQP refuses a QP that another endpoint holds. A new QP only shares its number with that of a closing connection.
func (m *Manager) checkQP(e *endpoint, adapter mad.GUID, qpn mad.QPN, isNew bool) error {
	holder := m.byLocalQP[m.localQP(adapter, qpn)]
	if holder == 0 || holder == e.slot || m.cfg.ReuseQP {
		return nil
	}
	state := m.slots.at(holder).state
	if isNew && slices.Contains(states(cm.DREQSent, cm.DREQRcvd, cm.SimDREQRcvd, cm.TimeWait), state) {
		return nil
	}
	return cm.ErrQPInUse.With("QP %#x has a connection in %v; wait for its time-wait to end, or set reuse-qp",
		uint32(qpn), state)
}

// claimQP records the endpoint's QP. A consumer without one gets a number that
// stands in for it, from the top half of the range, which adapters reach last.
func (m *Manager) claimQP(e *endpoint, qpn mad.QPN) {
	m.releaseQP(e)
	e.LocalQPN = qpn
	if e.has(unchecked) {
		return
	}
	for e.LocalQPN == 0 || qpn == 0 && m.byLocalQP[m.localQP(e.LocalGUID, e.LocalQPN)] != 0 {
		e.LocalQPN = 1<<23 + mad.QPN(m.rand.Uint64()%(1<<23-1))
	}
	key := m.localQP(e.LocalGUID, e.LocalQPN)
	if earlier := m.byLocalQP[key]; earlier != 0 {
		m.releaseQP(m.slots.at(earlier))
		m.markChanged(m.slots.at(earlier))
	}
	e.set(holdsLocalQP, true)
	m.byLocalQP[key] = e.slot
}

func (m *Manager) releaseQP(e *endpoint) {
	if e.has(holdsLocalQP) {
		e.set(holdsLocalQP, false)
		deleteIf(m.byLocalQP, m.localQP(e.LocalGUID, e.LocalQPN), e.slot)
	}
}

func (e *endpoint) remoteIDKey() peerKey { return peerKey{e.peer, uint32(e.RemoteID)} }
func (e *endpoint) remoteQPKey() peerKey { return peerKey{e.peer, uint32(e.RemoteQPN)} }

// holderOf finds the connection that a remote QP is already in.
func (m *Manager) holderOf(peer peerID, adapter mad.GUID, qpn mad.QPN) *endpoint {
	if slot := m.byRemoteQP[peerKey{peer, uint32(qpn)}]; slot != 0 && m.slots.at(slot).RemoteGUID == adapter {
		return m.slots.at(slot)
	}
	return nil
}

func (m *Manager) indexRemote(e *endpoint) {
	if e.RemoteID != 0 {
		m.byRemoteID[e.remoteIDKey()] = e.slot
	}
	if e.RemoteQPN != 0 && e.state != cm.TimeWait {
		m.byRemoteQP[e.remoteQPKey()] = e.slot
	}
}

func (m *Manager) unindex(e *endpoint) {
	if e.peer == 0 {
		return
	}
	m.releaseQP(e)
	deleteIf(m.byID, e.LocalID, e.slot)
	deleteIf(m.byRemoteID, e.remoteIDKey(), e.slot)
	deleteIf(m.byRemoteQP, e.remoteQPKey(), e.slot)
	if d := m.pathChanges[e.slot]; d != nil && d.watched != 0 {
		m.releasePeer(d.watched)
	}
	delete(m.pathChanges, e.slot)
	m.releasePeer(e.peer)
}

func deleteIf[K comparable](index map[K]Slot, key K, slot Slot) {
	if index[key] == slot {
		delete(index, key)
	}
}
