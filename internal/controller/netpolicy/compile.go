package netpolicy

import (
	"cmp"
	"fmt"
	"path"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// maxNamespaceSize bounds the policies of one namespace that select a node's pods, by policy.size. So no tenant can hold up another's.
const maxNamespaceSize = 8192

// namespace has only the name and labels.
type namespace struct{ metav1.ObjectMeta }

// claim is the addresses that one ResourceClaim has given its pod.
type claim struct {
	// ObjectMeta has the namespace and name.
	metav1.ObjectMeta
	held []published.Held
}

// cluster is what the API server has last said, in any order.
type cluster struct {
	pods       []*pod
	namespaces []*namespace
	policies   []*policy
	claims     []*claim
	// networks are those that an object declares.
	networks networkSet
	// holders is replaced by compile, which goes by what it had before.
	holders holders
}

// compiled is a table, and what their authors should hear of the objects in it.
type compiled struct {
	labelpolicy.Table
	mistakes []mistake
}

// compiler makes one table.
type compiler struct {
	*cluster
	table    labelpolicy.Table
	mistakes []mistake
	// claimed has the addresses that pods have through claims.
	claimed   map[nodeapi.UID][]labelpolicy.Address
	directory directory
	// candidates are the pods that are of interest, by name.
	candidates []*pod
	// used has the policies that are in the table, in its order.
	used []*policy
	// sizes has the sum of theirs.
	sizes map[share]int
	// local has this node's pods.
	local map[nodeapi.Identity]*pod
	// peerNetworks are those whose pods are peers.
	peerNetworks networkSet
	// peers has the table's, in its order, which keeps each namespace's together.
	peers       []*pod
	inNamespace map[string][]labelpolicy.PeerIndex
	// These give places in the table's PeerSets: by a selector's key, and by the set's content.
	selected map[string]int
	sets     map[setContent]int
}

// share is the policies that have one limit. Those in audit mode have their own, so that they cannot close a pod.
type share struct {
	namespace string
	isAudited bool
}

type setContent struct {
	first labelpolicy.PeerIndex
	bits  string
}

// localPods has this node's, by namespace and name.
func (c *cluster) localPods() map[nodeapi.Identity]*pod {
	local := map[nodeapi.Identity]*pod{}
	for _, p := range c.pods {
		if p.runtimeUID != "" {
			local[nodeapi.Identity{Namespace: p.Namespace, Pod: p.Name, UID: p.runtimeUID}] = p
			// Some runtimes do not tell a CNI plugin the UID.
			local[nodeapi.Identity{Namespace: p.Namespace, Pod: p.Name}] = p
		}
	}
	return local
}

// compile makes the table for a node's attachments. It leaves out those of pods that it has not heard of, which so stay closed.
// The same input, in whatever order, gives the same table.
func (c *cluster) compile(attachments []nodeapi.Attached) *compiled {
	b := &compiler{cluster: c, table: labelpolicy.Table{Version: labelpolicy.Version}, local: c.localPods(), peerNetworks: networkSet{},
		sizes: map[share]int{}, inNamespace: map[string][]labelpolicy.PeerIndex{}, selected: map[string]int{}, sets: map[setContent]int{}}
	b.survey(attachments)
	b.addInterfaces(attachments)
	b.addPeers()
	b.addPolicies()
	return &compiled{b.table, b.mistakes}
}

// survey finds who has which address, and which networks there are.
func (b *compiler) survey(attachments []nodeapi.Attached) {
	b.claimed = map[nodeapi.UID][]labelpolicy.Address{}
	for _, c := range slices.SortedFunc(slices.Values(b.claims), byName) {
		for _, held := range c.held {
			b.claimed[held.Pod] = append(b.claimed[held.Pod], labelpolicy.Address{Network: held.Network, IP: held.IP})
		}
	}
	b.candidates = slices.DeleteFunc(slices.Clone(b.pods), func(p *pod) bool { return !p.isOfInterest() })
	slices.SortFunc(b.candidates, byName)
	b.holders = findHolders(b.candidates, b.addressesOf, b.holders)

	b.directory = directory{declared: b.networks, usedIn: map[string]networkSet{}}
	for _, p := range b.candidates {
		for _, address := range b.addressesOf(p) {
			b.directory.noteUse(p.Namespace, address.Network)
		}
		for _, network := range p.requested {
			b.directory.noteUse(p.Namespace, network)
		}
	}
	for _, at := range attachments {
		owner := b.local[at.Identity]
		if owner == nil {
			continue
		}
		if network, _ := owner.networkOf(&at, &b.directory); network != "" {
			b.directory.noteUse(at.Namespace, network)
		}
	}
}

func (b *compiler) addressesOf(p *pod) []labelpolicy.Address {
	return slices.Concat(p.addresses, b.claimed[nodeapi.UID(p.UID)])
}

func byInterface(a, b nodeapi.Attached) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.UID, b.UID), cmp.Compare(a.Interface, b.Interface))
}

func (b *compiler) addInterfaces(attachments []nodeapi.Attached) {
	policiesIn := b.resolvePolicies(attachments)
	places := map[*policy]int{}
	for _, at := range slices.SortedFunc(slices.Values(attachments), byInterface) {
		owner := b.local[at.Identity]
		if owner == nil {
			continue
		}
		network, mayBeOn := owner.networkOf(&at, &b.directory)
		entry := labelpolicy.Interface{Pod: at.Identity, Name: at.Interface, Network: network, Ports: owner.ports, Labels: owner.Labels}
		entry.Closed = b.findDuplicate(owner, network)
		b.peerNetworks[network] = true
		for _, r := range policiesIn[owner.Namespace] {
			p := r.formFor(mayBeOn)
			if p == nil || !r.named.selects.Matches(labels.Set(owner.Labels)) {
				continue
			}
			if _, isUsed := places[p]; !isUsed {
				places[p] = len(b.used)
				b.used = append(b.used, b.withinLimit(p))
			}
			entry.Policies = append(entry.Policies, places[p])
		}
		b.table.Interfaces = append(b.table.Interfaces, entry)
	}
}

// resolvePolicies gives those of the namespaces that have an attachment, by namespace.
func (b *compiler) resolvePolicies(attachments []nodeapi.Attached) map[string][]resolved {
	policiesIn := map[string][]resolved{}
	for _, at := range attachments {
		policiesIn[at.Namespace] = nil
	}
	for _, p := range slices.SortedFunc(slices.Values(b.policies), byName) {
		if others, isHere := policiesIn[p.Namespace]; isHere {
			policiesIn[p.Namespace] = append(others, b.directory.resolve(p))
		}
	}
	return policiesIn
}

// findDuplicate says why a pod is closed on a network, or nothing. Its peers would take it for the address's holder.
func (b *compiler) findDuplicate(p *pod, network nodeapi.NetworkName) string {
	for _, address := range b.addressesOf(p) {
		if address.Network == network && b.holders[address] != p.UID {
			reason := fmt.Sprintf("another pod had its address %v on network %s first: "+
				"give the network an IPAM plugin that knows every node, and make this pod anew", address.IP, network)
			b.mistakes = append(b.mistakes, duplicateIn(p, reason))
			return reason
		}
	}
	return ""
}

// withinLimit gives a policy as it is, or if its namespace has had its share, one that allows nothing.
func (b *compiler) withinLimit(p *policy) *policy {
	own := share{p.Namespace, p.isAudited}
	if b.sizes[own]+p.size <= maxNamespaceSize {
		b.sizes[own] += p.size
		return p
	}
	return p.allowingNothing(fmt.Sprintf("over the limit of %d entries for one namespace on a node", maxNamespaceSize))
}

func (p *policy) namesPorts() bool {
	return slices.ContainsFunc(p.egress, func(r rule) bool {
		return slices.ContainsFunc(r.Ports, func(port labelpolicy.PortRange) bool { return port.Name != "" })
	})
}

func (b *compiler) addPeers() {
	for _, p := range b.used {
		for _, network := range p.networks {
			b.peerNetworks[network] = true
		}
	}
	withPorts := slices.ContainsFunc(b.used, (*policy).namesPorts)
	for _, p := range b.candidates {
		addresses := slices.DeleteFunc(b.addressesOf(p), func(a labelpolicy.Address) bool {
			return !b.peerNetworks[a.Network] || b.holders[a] != p.UID
		})
		if len(addresses) == 0 {
			continue
		}
		peer := labelpolicy.Peer{Name: path.Join(p.Namespace, p.Name), Addresses: addresses}
		if withPorts {
			peer.Ports = p.ports
		}
		b.inNamespace[p.Namespace] = append(b.inNamespace[p.Namespace], labelpolicy.PeerIndex(len(b.peers)))
		b.peers, b.table.Peers = append(b.peers, p), append(b.table.Peers, peer)
	}
}

func (b *compiler) addPolicies() {
	for _, p := range b.used {
		entry := labelpolicy.Policy{Name: path.Join(p.Namespace, p.Name), Networks: p.networks, Audit: p.isAudited, Problem: p.problem}
		if p.problem != "" {
			b.mistakes = append(b.mistakes, mistakeIn(p))
		}
		if p.restrictsIngress {
			entry.Ingress = b.restrictionOf(p.ingress, p.Namespace)
		}
		if p.restrictsEgress {
			entry.Egress = b.restrictionOf(p.egress, p.Namespace)
		}
		b.table.Policies = append(b.table.Policies, entry)
	}
}

func (b *compiler) restrictionOf(rules []rule, ownNamespace string) *labelpolicy.Restriction {
	restriction := &labelpolicy.Restriction{}
	for _, r := range rules {
		for _, selector := range r.selectors {
			r.PeerSets = append(r.PeerSets, b.setOf(selector, ownNamespace))
		}
		restriction.Rules = append(restriction.Rules, r.Rule)
	}
	return restriction
}

// setOf gives the place in the table of what a selector selects.
func (b *compiler) setOf(selector peerSelector, ownNamespace string) int {
	if place, found := b.selected[selector.key]; found {
		return place
	}
	set := b.peersOf(selector, ownNamespace)
	content := setContent{set.First, string(set.Bits)}
	place, found := b.sets[content]
	if !found {
		place = len(b.table.PeerSets)
		b.table.PeerSets = append(b.table.PeerSets, set)
	}
	b.selected[selector.key], b.sets[content] = place, place
	return place
}

func (b *compiler) peersOf(selector peerSelector, ownNamespace string) labelpolicy.PeerSet {
	var members []labelpolicy.PeerIndex
	for _, name := range b.namespacesOf(selector, ownNamespace) {
		for _, index := range b.inNamespace[name] {
			if selector.pods.Matches(labels.Set(b.peers[index].Labels)) {
				members = append(members, index)
			}
		}
	}
	return labelpolicy.NewPeerSet(members)
}

func (b *compiler) namespacesOf(selector peerSelector, own string) (names []string) {
	if selector.namespaces == nil {
		return []string{own}
	}
	for _, n := range b.namespaces {
		if selector.namespaces.Matches(labels.Set(n.Labels)) {
			names = append(names, n.Name)
		}
	}
	return names
}
