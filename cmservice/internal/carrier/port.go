package carrier

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Port says which ways a scope has.
type Port struct {
	ID cep.PortID
	// Link is nil while the scope is down.
	Link *gsi.Link
	// Open means that it takes new connections. Only a port with a link can.
	Open bool
	// Standard means that the agent has the port's standard CM class.
	Standard bool
	// BesideIWARP means that the pod can see an iWARP device.
	BesideIWARP bool
	// NoKernel says why the kernel's CM cannot be used, or is nil.
	NoKernel error
}

// FirstVersion is what a request starts in. A port without an RDMA device spares
// itself the search, since a peer's kernel serves it as well as an agent would.
func (p Port) FirstVersion() mad.Version {
	if p.Link.Transport == gsi.UDP {
		return mad.VersionStandard
	}
	return mad.VersionPrivate
}

// WireMode is the port's, as pods shows it.
func (p Port) WireMode() string {
	if p.Standard {
		return nodeapi.WireModeOf(mad.VersionStandard)
	}
	return nodeapi.WireModeOf(mad.VersionPrivate)
}

// OtherPeers names the CM that serves the port's peers without an agent.
func (p Port) OtherPeers() nodeapi.CM {
	switch {
	case p.Standard:
		return nodeapi.CEP
	case p.usesKernel():
		return nodeapi.Kernel
	}
	return nodeapi.NoCM
}

// otherVersion is what a request to a peer without an agent goes in.
func (p Port) otherVersion() mad.Version {
	if p.Standard {
		return mad.VersionStandard
	}
	return cep.Delegated
}

func (p Port) usesKernel() bool { return p.Link != nil && p.NoKernel == nil && !p.Standard }

// port is a Port and what is known of its peers, which outlasts a link.
type port struct {
	Port
	peers *discovery.Table
}

func (p *port) peerAt(path *cm.Path) discovery.Peer { return discovery.PeerAt(path, p.Link.Ethernet) }

// ports are a pod's, oldest first.
type ports []*port

func (all ports) find(id cep.PortID) *port {
	for _, p := range all {
		if p.ID == id {
			return p
		}
	}
	return nil
}

// linked is nil for a port that is gone or down.
func (all ports) linked(id cep.PortID) *port {
	if p := all.find(id); p != nil && p.Link != nil {
		return p
	}
	return nil
}

// startOf finds the open port that a path starts at.
func (all ports) startOf(path *cm.Path) *port {
	for _, p := range all {
		if p.Open && slices.ContainsFunc(p.Link.Addresses, func(a gsi.Address) bool { return a.GID == path.LocalGID }) {
			return p
		}
	}
	return nil
}

// listenAddresses is every address at once, unless the pod can see an iWARP device: such a listener
// would take a TCP port there, and fail if that is in use.
func (all ports) listenAddresses() (addresses []bridge.Address) {
	if !slices.ContainsFunc(all, func(p *port) bool { return p.BesideIWARP }) {
		return []bridge.Address{{}}
	}
	for _, p := range all {
		if !p.Open || !p.usesKernel() {
			continue
		}
		for _, a := range p.Link.Addresses {
			isListed := slices.ContainsFunc(addresses, func(other bridge.Address) bool { return other.IP == a.IP })
			if a.IP.IsValid() && !isListed {
				addresses = append(addresses, bridge.Address{IP: a.IP, IfIndex: p.Link.InterfaceOf(a.IP).IfIndex})
			}
		}
	}
	return addresses
}

// kernelsFor finds the open port on which the kernel's CM serves an address; on InfiniBand, in a partition.
func (all ports) kernelsFor(local netip.Addr, pkey mad.PKey) *port {
	for _, p := range all {
		if !p.Open || !p.usesKernel() {
			continue
		}
		inPartition := p.Link.Ethernet || p.Link.Granted.Partition() == pkey.Partition()
		if inPartition && slices.ContainsFunc(p.Link.Addresses, func(a gsi.Address) bool { return a.IP == local }) {
			return p
		}
	}
	return nil
}
