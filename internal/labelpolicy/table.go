// Package labelpolicy is MultiNetworkPolicy as the agent has it: a table for one node, in which the
// controller has already worked out whom each selector selects. It knows nothing of the Kubernetes API.
package labelpolicy

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Version is the table's format, on the node socket and in the state directory.
const Version = 1

// MaxSize bounds a table in JSON.
const MaxSize = 64 << 20

// Table is all that one node needs.
type Table struct {
	Version int `json:"version"`
	// Interfaces are the node's own. One that is not here is closed.
	Interfaces []Interface `json:"interfaces"`
	// Policies are those that select any of them.
	Policies []Policy `json:"policies"`
	// Peers are the cluster's pods that have an address on a network of either.
	Peers []Peer `json:"peers"`
	// PeerSets has what the policies' selectors select. Many select the same.
	PeerSets []PeerSet `json:"peerSets"`
}

// Interface is one of a local pod's.
type Interface struct {
	Pod  nodeapi.Identity `json:"pod"`
	Name string           `json:"name"`
	// Network is empty until Multus has said which of the pod's it is. Its policies allow nothing until then.
	Network nodeapi.NetworkName `json:"network,omitempty"`
	// Policies are those that select it, by their place in the table.
	Policies []int       `json:"policies,omitempty"`
	Ports    []NamedPort `json:"ports,omitempty"`
	// Labels are the pod's. Its flows keep them, so that a policy can be made from those when the pod has gone.
	Labels map[string]string `json:"labels,omitempty"`
	// Closed, unless empty, says why it may make and take no connection, whatever its policies allow.
	Closed string `json:"closed,omitempty"`
}

// Policy is one MultiNetworkPolicy.
type Policy struct {
	// Name is namespace/name.
	Name     string                `json:"name"`
	Networks []nodeapi.NetworkName `json:"networks"`
	// Ingress and Egress are nil for a direction that it leaves alone.
	Ingress *Restriction `json:"ingress,omitempty"`
	Egress  *Restriction `json:"egress,omitempty"`
	// Audit means that it neither restricts nor allows anything. Flows show what it would do.
	Audit bool `json:"audit,omitempty"`
	// Problem says why it allows nothing, whatever its author wrote.
	Problem string `json:"problem,omitempty"`
}

// Restriction allows what any of its rules does.
type Restriction struct {
	Rules []Rule `json:"rules,omitempty"`
}

// Rule allows its peers on its ports.
type Rule struct {
	AnyPeer bool `json:"anyPeer,omitempty"`
	// PeerSets has one for each of its selectors, by its place in the table.
	PeerSets []int   `json:"peerSets,omitempty"`
	Blocks   []Block `json:"blocks,omitempty"`
	// Ports is empty for all services, with a port or without.
	Ports []PortRange `json:"ports,omitempty"`
}

// Block is a range of addresses, less some.
type Block struct {
	CIDR   netip.Prefix   `json:"cidr"`
	Except []netip.Prefix `json:"except,omitempty"`
}

// Protocol is as Kubernetes writes it.
type Protocol string

// The protocols that RDMA's port spaces count as.
const (
	TCP Protocol = "TCP"
	UDP Protocol = "UDP"
)

// PortRange is from First to Last, or the port that the listener's pod has given a Name.
type PortRange struct {
	Protocol Protocol `json:"protocol"`
	First    uint16   `json:"first,omitempty"`
	Last     uint16   `json:"last,omitempty"`
	Name     string   `json:"name,omitempty"`
}

// NamedPort is one of a container's.
type NamedPort struct {
	Name     string   `json:"name"`
	Protocol Protocol `json:"protocol"`
	Number   uint16   `json:"number"`
}

// Peer is a pod that may be at the far end.
type Peer struct {
	// Name is namespace/name.
	Name      string      `json:"name"`
	Addresses []Address   `json:"addresses"`
	Ports     []NamedPort `json:"ports,omitempty"`
}

// Address is a pod's on one network.
type Address struct {
	Network nodeapi.NetworkName `json:"network"`
	IP      netip.Addr          `json:"ip"`
}

// PeerIndex is a place in Table.Peers.
type PeerIndex int

// PeerSet has a bit for each peer from First on. The zero value is empty.
type PeerSet struct {
	First PeerIndex `json:"first"`
	Bits  []byte    `json:"bits"`
}

// NewPeerSet takes its members in any order.
func NewPeerSet(members []PeerIndex) PeerSet {
	if len(members) == 0 {
		return PeerSet{}
	}
	first := slices.Min(members)
	bits := make([]byte, (slices.Max(members)-first)/8+1)
	for _, member := range members {
		bits[(member-first)/8] |= 1 << ((member - first) % 8)
	}
	return PeerSet{first, bits}
}

func (s PeerSet) has(peer PeerIndex) bool {
	bit := int(peer - s.First)
	return bit >= 0 && bit/8 < len(s.Bits) && s.Bits[bit/8]&(1<<(bit%8)) != 0
}

// Parse reads a table in JSON.
func Parse(b []byte) (*Table, error) {
	if len(b) > MaxSize {
		return nil, fmt.Errorf("it is over the limit of %d MiB", MaxSize>>20)
	}
	var t Table
	err := json.Unmarshal(b, &t)
	switch {
	case t.Version > Version:
		return nil, fmt.Errorf("version %d is a newer release's", t.Version)
	case err != nil:
		return nil, err
	case t.Version < 1:
		return nil, errors.New("it has no version")
	}
	for _, i := range t.Interfaces {
		if !allWithin(i.Policies, len(t.Policies)) {
			return nil, fmt.Errorf("interface %q of pod %q has a policy that is not in it", i.Name, i.Pod)
		}
	}
	for _, p := range t.Policies {
		if !p.Ingress.fits(t.PeerSets) || !p.Egress.fits(t.PeerSets) {
			return nil, fmt.Errorf("policy %q has a set of peers that is not in it", p.Name)
		}
	}
	return &t, nil
}

func (r *Restriction) fits(sets []PeerSet) bool {
	return r == nil || !slices.ContainsFunc(r.Rules, func(rule Rule) bool { return !allWithin(rule.PeerSets, len(sets)) })
}

func allWithin(places []int, length int) bool {
	return !slices.ContainsFunc(places, func(place int) bool { return place < 0 || place >= length })
}
