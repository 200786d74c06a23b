package access

import (
	"cmp"
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// These give the flow of something that has passed. Its verdict is that of the rules as they are written, so that
// it shows what audit mode hides. The caller adds the process, the times and the count.

// FlowOf is for a request that a CM has seen.
func (r *Rules) FlowOf(a cep.Admission) nodeapi.Flow {
	peer := r.PeerAddress(a)
	f := r.NewFlow(peer.String())
	f.UsedCM, f.ServiceID, f.Direction = true, a.ServiceID, string(policy.DirectionOf(a.Inbound))
	protocol, _, hasPort := labelpolicy.ProtocolOf(a.ServiceID)
	switch {
	case peer.IsMulticast():
		f.Kind = nodeapi.Multicast
	case hasPort && protocol == labelpolicy.UDP:
		f.Kind = nodeapi.Datagram
	}

	written := r.AsWritten()
	if denial := written.Judge(a); denial != nil {
		f.Verdict, f.Rule = nodeapi.WouldDeny, podproto.FailureOf(denial).Detail
	} else {
		f.Verdict, f.Rule = nodeapi.Allowed, written.Allowing(a)
	}
	return f
}

// FlowTo is for a QP without a CM. name is what to call its peer.
func (r *Rules) FlowTo(peer Peer, name string) nodeapi.Flow {
	f, written := r.NewFlow(name), r.AsWritten()
	f.Verdict, f.Rule = nodeapi.WouldDeny, written.ExplainPeer(peer)
	if f.Rule != "" {
		return f
	}
	f.Verdict, f.Rule = nodeapi.Allowed, "the pod's own address"
	if !r.IsOwn(peer.GID) {
		f.Rule = written.Allowing(cep.Admission{ServiceID: labelpolicy.RoCEService, PeerGID: peer.GID, PeerIP: peer.IP})
	}
	return f
}

// NewFlow has what is known of both ends, and no verdict.
func (r *Rules) NewFlow(peer string) nodeapi.Flow {
	address := nodeapi.AddressIn(peer)
	f := nodeapi.Flow{Identity: r.Pod, Interface: r.IfName, PKey: r.PKey, Kind: nodeapi.Connected,
		Local: r.addressTowards(address), Peer: peer, PeerPod: r.NamePeer(address)}
	if r.Labels != nil {
		f.Network, f.Labels = r.Labels.Describe(r.Pod, r.IfName)
	}
	if !r.Link.Ethernet && len(r.Link.Addresses) > 0 {
		f.LocalGID, f.LocalLID = r.Link.Addresses[0].GID, r.Link.LID
	}
	return f
}

// addressTowards is the peer's own, if that is the interface's. Else it is the first that is of the peer's kind, or failing that, the first.
func (r *Rules) addressTowards(peer netip.Addr) netip.Addr {
	var first, alike netip.Addr
	for _, own := range r.Link.Addresses {
		if own.IP == peer && peer.IsValid() {
			return peer
		}
		if !own.IP.IsLinkLocalUnicast() {
			first = cmp.Or(first, own.IP)
		}
		isAlike := own.IP.BitLen() == peer.BitLen() && own.IP.IsLinkLocalUnicast() == peer.IsLinkLocalUnicast()
		// On InfiniBand a link-local peer is a GID, which says nothing of the kind of address.
		if isAlike && (r.Link.Ethernet || !peer.IsLinkLocalUnicast()) {
			alike = cmp.Or(alike, own.IP)
		}
	}
	return cmp.Or(alike, first)
}
