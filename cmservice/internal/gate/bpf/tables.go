package bpf

import (
	"net/netip"

	"github.com/cilium/ebpf"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

// The limits of one pod's tables.
const (
	// MaxOpen leaves room for a second set, since the new ranges go in before the old ones go out.
	MaxOpen      = int(GateLimitMAX_OPEN) / 2
	MaxApprovals = int(GateLimitMAX_APPROVALS)
	MaxNamed     = int(GateLimitMAX_NAMED)
)

// A key's length in bits, up to and including each field.
const (
	toSource = 8 * (4 + 1 + 1)
	toLID    = toSource + 16
	toGID    = toLID + 128
	wholeKey = toGID + 32
)

// Target is a destination, as reached from one of the pod's addresses.
type Target struct {
	access.Destination
	// Source is that address's index among the port's GIDs.
	Source uint8
}

func (t Target) encode() GateDestination {
	return GateDestination{Device: uint32(t.Device), Port: t.Port, Source: t.Source, Lid: uint16(t.LID), Gid: t.GID}
}

func decodeTarget(d *GateDestination) Target {
	return Target{access.Destination{Device: rdmadev.Index(d.Device), Port: d.Port, LID: mad.LID(d.Lid), GID: d.Gid}, d.Source}
}

func encodePeer(peer access.Peer) GateIdentity {
	return GateIdentity{Gid: peer.GID, Ip: peer.IP.As16()}
}

func decodePeer(identity *GateIdentity) access.Peer {
	peer := access.Peer{GID: identity.Gid}
	if ip := netip.AddrFrom16(identity.Ip); !ip.IsUnspecified() {
		peer.IP = ip.Unmap()
	}
	return peer
}

// OpenRange is some targets that any QP may name. Its Source is zero unless the device is BySource.
type OpenRange struct {
	Target
	// GIDBits is how much of the GID counts, or AnyPeer.
	GIDBits int
}

// AnyPeer has neither the GID count, nor the LID.
const AnyPeer = toSource - toLID

func (r OpenRange) key() *GateOpenKey {
	return &GateOpenKey{Bits: uint32(toLID + r.GIDBits), To: r.encode()}
}

// OpenRanges has, on InfiniBand, the peer that each was opened for.
func (p *Pod) OpenRanges() (map[OpenRange]access.Peer, error) {
	all := map[OpenRange]access.Peer{}
	err := each(p.open, func(key *GateOpenKey, identity *GateIdentity) {
		all[OpenRange{decodeTarget(&key.To), int(key.Bits) - toLID}] = decodePeer(identity)
	})
	return all, err
}

// OpenTo opens the gate to a range.
func (p *Pod) OpenTo(r OpenRange, peer access.Peer) error {
	return p.open.Put(r.key(), new(encodePeer(peer)))
}

// CloseTo undoes OpenTo.
func (p *Pod) CloseTo(r OpenRange) error { return remove(p.open, r.key()) }

// Datagrams is the remote QP that stands for all address handles to a destination.
func Datagrams(to access.Destination) access.RemoteQP {
	return access.RemoteQP{Destination: to, QPN: mad.QPN(GatePseudoQpnQPN_DATAGRAMS)}
}

// This compiles only while the two constants are equal.
var _ = [1]struct{}{}[access.AlternatePath-mad.QPN(GatePseudoQpnQPN_ALTERNATE_PATH)]

func approvalKey(qp access.RemoteQP) *GateApprovalKey {
	return &GateApprovalKey{Bits: wholeKey, To: Target{Destination: qp.Destination}.encode(), RemoteQpn: uint32(qp.QPN)}
}

// Approve opens the gate to one remote QP. It keeps the admission for Approvals.
func (p *Pod) Approve(qp access.RemoteQP, a cep.Admission) error {
	value := GateAdmission{ServiceId: uint64(a.ServiceID), Peer: encodePeer(access.Peer{GID: a.PeerGID, IP: a.PeerIP}),
		Scope: uint32(a.Port), Pkey: uint16(a.PKey), IsInbound: a.Inbound, IsForeign: a.Foreign}
	return p.approvals.Update(approvalKey(qp), &value, ebpf.UpdateAny)
}

// Withdraw undoes Approve.
func (p *Pod) Withdraw(qp access.RemoteQP) error { return remove(p.approvals, approvalKey(qp)) }

func approvalKeys(qps []access.RemoteQP) []GateApprovalKey {
	keys := make([]GateApprovalKey, len(qps))
	for i, qp := range qps {
		keys[i] = *approvalKey(qp)
	}
	return keys
}

// ApproveConnections is Approve for many, without admissions. After an error some may be approved.
func (p *Pod) ApproveConnections(qps []access.RemoteQP) error {
	_, err := p.approvals.BatchUpdate(approvalKeys(qps), make([]GateAdmission, len(qps)), nil)
	return err
}

// WithdrawConnections is Withdraw for many. It stops with an error at one that is not approved.
func (p *Pod) WithdrawConnections(qps []access.RemoteQP) error {
	_, err := p.approvals.BatchDelete(approvalKeys(qps), nil)
	return err
}

// Approvals reads them all.
func (p *Pod) Approvals() (map[access.RemoteQP]cep.Admission, error) {
	all := map[access.RemoteQP]cep.Admission{}
	err := each(p.approvals, func(key *GateApprovalKey, a *GateAdmission) {
		qp := access.RemoteQP{Destination: decodeTarget(&key.To).Destination, QPN: mad.QPN(key.RemoteQpn)}
		peer := decodePeer(&a.Peer)
		all[qp] = cep.Admission{Inbound: a.IsInbound, Port: cep.PortID(a.Scope), ServiceID: mad.ServiceID(a.ServiceId),
			PeerGID: peer.GID, PeerIP: peer.IP, PKey: mad.PKey(a.Pkey), Foreign: a.IsForeign}
	})
	return all, err
}

// Named is a target that the pod has given to a QP or an address handle.
type Named struct {
	Target
	// DatagramPID is the process that made the address handle. It is zero for a connected QP.
	DatagramPID int32
}

func (n Named) key() *GateNamedKey {
	return &GateNamedKey{Bits: wholeKey, To: n.encode(), DatagramPid: uint32(n.DatagramPID)}
}

// NamedPeers has, on InfiniBand, the peer for which each was open then. That is zero if the gate was open to all.
func (p *Pod) NamedPeers() (map[Named]access.Peer, error) {
	all := map[Named]access.Peer{}
	err := each(p.named, func(key *GateNamedKey, identity *GateIdentity) {
		all[Named{decodeTarget(&key.To), int32(key.DatagramPid)}] = decodePeer(identity)
	})
	return all, err
}

// AddNamed is for a QP that the programs have not seen.
func (p *Pod) AddNamed(n Named, peer access.Peer) error {
	return p.named.Put(n.key(), new(encodePeer(peer)))
}

// ForgetNamed is for a target that no QP has any more.
func (p *Pod) ForgetNamed(n Named) error { return remove(p.named, n.key()) }
