package nodeapi

import (
	"cmp"
	"maps"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Verdict is what policy has made of a flow. It is a metric's label.
type Verdict string

// The verdicts.
const (
	Allowed Verdict = "allowed"
	Denied  Verdict = "denied"
	// WouldDeny has passed, though a policy denies it. Mostly that policy is in audit mode.
	WouldDeny Verdict = "would-deny"
	// Lost is no flow. It counts the QPs that are missing from the others, and its Rule says why.
	Lost Verdict = "lost"
)

// FlowKind is the kind of a flow's QPs.
type FlowKind string

// The kinds.
const (
	Connected FlowKind = "connected"
	Datagram  FlowKind = "datagram"
	Multicast FlowKind = "multicast"
)

// Flow is all QPs of one interface that have had the same peer, service and verdict.
type Flow struct {
	Identity
	// Labels are the pod's latest. They and Network take policy by label to know, and Labels must be asked for.
	Labels    map[string]string `json:"labels,omitempty"`
	Network   NetworkName       `json:"network,omitempty"`
	Interface string            `json:"interface,omitempty"`
	PKey      mad.PKey          `json:"pkey,omitempty"`
	// Local is the pod's address. On InfiniBand its peer may know it by LocalGID or LocalLID instead.
	Local    netip.Addr `json:"local,omitzero"`
	LocalGID mad.GID    `json:"localGID,omitzero"`
	LocalLID mad.LID    `json:"localLID,omitempty"`
	// Peer is an IP address, a GID, or what LIDName writes.
	Peer string `json:"peer,omitempty"`
	// PeerPod is as in Failure.
	PeerPod string   `json:"peerPod,omitempty"`
	Kind    FlowKind `json:"kind,omitempty"`
	// Direction is "in" if the peer has dialled, "out" if the pod has, and absent if neither has.
	Direction string `json:"direction,omitempty"`
	// UsedCM means that a connection manager has set it up. Only then has it a service.
	UsedCM    bool          `json:"usedCM"`
	ServiceID mad.ServiceID `json:"serviceID,omitempty"`
	Service   string        `json:"service,omitempty"`
	Verdict   Verdict       `json:"verdict"`
	// Rule and Process are the latest QP's.
	Rule    string  `json:"rule"`
	Process Process `json:"process,omitzero"`
	// First and Last are when its QPs got their peer, and not when data moved.
	First time.Time `json:"first"`
	Last  time.Time `json:"last"`
	// QPs counts attempts if they were denied. For datagrams it counts address handles, queries and joins.
	QPs uint64 `json:"qps"`
}

// FlowKey tells one of a pod's flows from another.
type FlowKey struct {
	ifName, peer, peerPod, direction string
	kind                             FlowKind
	verdict                          Verdict
	service                          mad.ServiceID
	usedCM, isKernels                bool
}

// Key leaves out the pod.
func (f *Flow) Key() FlowKey {
	key := FlowKey{f.Interface, f.Peer, f.PeerPod, f.Direction, f.Kind, f.Verdict, f.ServiceID, f.UsedCM, f.Process.Kernel}
	if f.Verdict == Lost {
		key.peer = f.Rule
	}
	return key
}

// HasPassed reports a flow that could carry data.
func (f *Flow) HasPassed() bool { return f.Verdict == Allowed || f.Verdict == WouldDeny }

// Compare orders flows by pod, and then by peer.
func (f *Flow) Compare(other *Flow) int {
	return cmp.Or(cmp.Compare(f.Namespace, other.Namespace), cmp.Compare(f.Pod, other.Pod), cmp.Compare(f.PeerPod, other.PeerPod),
		cmp.Compare(f.Peer, other.Peer), cmp.Compare(f.ServiceID, other.ServiceID), cmp.Compare(f.Kind, other.Kind),
		f.First.Compare(other.First), cmp.Compare(f.Verdict, other.Verdict))
}

// LIDName stands for an InfiniBand peer of which nothing else is known.
func LIDName(lid mad.LID) string { return "LID " + strconv.Itoa(int(lid)) }

// PeerPodFor is a peer's name as the owner of a pod may see it, who has no business with the names in other namespaces.
func PeerPodFor(tenant Identity, peerPod string) string {
	if !strings.HasPrefix(peerPod, tenant.Namespace+"/") {
		return ""
	}
	return peerPod
}

// FlowDelay is the longest that an agent may take to learn of a QP. Usually it takes a second.
const FlowDelay = time.Minute

// FlowNews is for a watch, which lists the recent flows again and again.
type FlowNews struct{ shown map[shownFlow]time.Time }

type shownFlow struct {
	pod Identity
	key FlowKey
	qps uint64
}

// IsNews reports a flow that it has not been asked about with that many QPs.
func (n *FlowNews) IsNews(f *Flow) bool {
	if n.shown == nil {
		n.shown = map[shownFlow]time.Time{}
	}
	key := shownFlow{f.Identity, f.Key(), f.QPs}
	_, isShown := n.shown[key]
	n.shown[key] = f.Last
	return !isShown
}

// Forget drops the flows that were last seen before a time. Listings must leave those out from then on.
func (n *FlowNews) Forget(before time.Time) {
	maps.DeleteFunc(n.shown, func(_ shownFlow, last time.Time) bool { return last.Before(before) })
}

// LIDIn reads what LIDName writes, and is zero for anything else.
func LIDIn(peer string) mad.LID {
	digits, isLID := strings.CutPrefix(peer, "LID ")
	lid, err := strconv.ParseUint(digits, 10, 16)
	if !isLID || err != nil {
		return 0
	}
	return mad.LID(lid)
}
