package gate

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/subnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// searchWait is how long a pod that has come to be restricted stays open while its InfiniBand peers are looked for.
const searchWait = 3 * time.Second

// interfaces completes a plan with what must be looked up: VLANs, and InfiniBand peers.
type interfaces struct {
	host Host
	// changed is called when a directory has.
	changed func()

	// layout is replaced as a whole, since a sweep may still read the last one.
	layout layout
	// vlans has what was found for each link.
	vlans map[*gsi.Link]bool
	// directories has one for each InfiniBand interface whose peers are searched for, and searches the end of each one's latest.
	directories map[cep.PortID]*subnet.Directory
	searches    []<-chan struct{}
	// toldCut has the interfaces whose pod knows that their directory is full.
	toldCut map[cep.PortID]bool
}

func (in *interfaces) follow(ctx context.Context, plan []access.Rules, stored *tables) {
	vlans, directories := map[*gsi.Link]bool{}, map[cep.PortID]*subnet.Directory{}
	in.layout, in.searches = nil, nil
	for _, rules := range plan {
		if rules.DependsOnVLAN() {
			rules.HasVLAN = in.lookUpVLAN(ctx, &rules, vlans)
		}
		n := newNIC(&rules)
		in.layout = append(in.layout, n)
		if searched := n.searched(); searched != nil {
			directories[n.Port] = in.directoryOf(n, stored)
			in.searches = append(in.searches, directories[n.Port].Follow(&searched.Rules, searched.open))
		}
	}
	for port, directory := range in.directories {
		if directories[port] == nil {
			directory.Close()
		}
	}
	in.vlans, in.directories = vlans, directories
}

// lookUpVLAN takes one that cannot be read for none, which closes the gate, and looks again at the next plan.
func (in *interfaces) lookUpVLAN(ctx context.Context, rules *access.Rules, found map[*gsi.Link]bool) bool {
	hasVLAN, isKnown := in.vlans[rules.Link]
	if !isKnown {
		isolation, err := in.host.Isolation(ctx, rules)
		if err != nil {
			in.host.Log().Warn("cannot read the interface's VLAN", zap.String("interface", rules.IfName), zap.Error(err))
			return false
		}
		hasVLAN = isolation.VLAN != 0
	}
	found[rules.Link] = hasVLAN
	return hasVLAN
}

func (in *interfaces) directoryOf(n *nic, stored *tables) *subnet.Directory {
	if known := in.directories[n.Port]; known != nil {
		return known
	}
	port := n.Port
	return subnet.New(subnet.Config{NS: in.host.NS(), Log: in.host.Log(), Changed: in.changed, Known: stored.peersOf(n),
		Administrator: func(ctx context.Context) *gsi.SA { return in.host.Administrator(ctx, port) }})
}

func (in *interfaces) awaitSearches(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, searchWait)
	defer cancel()
	for _, done := range in.searches {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}

// takePeers puts what the directories have now into the layout.
func (in *interfaces) takePeers() {
	in.layout = slices.Clone(in.layout)
	toldCut := map[cep.PortID]bool{}
	for i, old := range in.layout {
		directory := in.directories[old.Port]
		if directory == nil {
			continue
		}
		status, n := directory.Status(), *old
		n.peers, n.isSearched = directory.Entries(), status.IsComplete
		in.layout[i] = &n
		toldCut[n.Port] = status.IsCut
		if status.IsCut && !in.toldCut[n.Port] {
			in.host.Failed(nodeapi.Failure{Cause: nodeapi.CauseGate, Interface: n.IfName, PKey: n.PKey, Reason: explainUnsearched})
		}
	}
	in.toldCut = toldCut
}

var explainUnsearched = fmt.Sprintf("policy allows more than the %d addresses that are asked for on InfiniBand, so the gate opens "+
	"to another peer only once that has been heard from; allow a narrower range, or pods by label", subnet.MaxPeers)

// problemOf is empty unless an interface's directory is full.
func (in *interfaces) problemOf(n *nic) string {
	if in.toldCut[n.Port] {
		return explainUnsearched
	}
	return ""
}

// investigate gives the denied InfiniBand peer that a program has named, or zero. If there is none,
// the program may have named an allowed one that is new, so that is looked for.
func (in *interfaces) investigate(ctx context.Context, target bpf.Target) access.Peer {
	for _, n := range in.layout.carrying(target) {
		directory := in.directories[n.Port]
		if directory == nil {
			continue
		}
		peer, found := directory.Stranger(ctx, n.Link, target.Destination)
		if found && !n.searched().AllowsPeer(peer) {
			return peer
		}
		directory.Doubt()
	}
	return access.Peer{}
}

func (in *interfaces) close() {
	for _, directory := range in.directories {
		directory.Close()
	}
}
