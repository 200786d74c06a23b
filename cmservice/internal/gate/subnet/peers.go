package subnet

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Entry is a peer, and how a QP reaches it.
type Entry struct {
	access.Peer
	// LID is zero until the subnet administrator has given a path.
	LID mad.LID
	// NeedsGID means that the LID alone leads elsewhere, as it does for a VF that shares its host's.
	NeedsGID bool
}

// maxSilences is how often in a row a peer may be asked in vain. Then its GID may be a stranger's.
const maxSilences = 3

type knownPeer struct {
	Entry
	// heard is when it last gave its address, and checked when its path was last asked for.
	heard, checked time.Time
	// isUnanswered means that the administrator has said nothing to the last question.
	isUnanswered bool
	// silences counts the questions since heard.
	silences int
	// isDoubted means that another address has been heard from its GID.
	isDoubted bool
}

// peerTable has what is known of the allowed peers. It is safe for concurrent use.
type peerTable struct {
	mu sync.Mutex
	// byAddress are by IP address, or for a peer that is known only by its GID, by that.
	byAddress map[netip.Addr]*knownPeer
	allows    func(access.Peer) bool
	// strangers has the address of each of the last denied peers that were heard, only so that a refusal can name its rule.
	strangers *simplelru.LRU[mad.GID, netip.Addr]
	// hasChanged means that entries would give something new.
	hasChanged bool
}

func (t *peerTable) init(known []Entry, now time.Time) {
	t.byAddress = map[netip.Addr]*knownPeer{}
	t.strangers, _ = simplelru.NewLRU[mad.GID, netip.Addr](MaxPeers, nil) // it fails only for a size of zero
	for _, entry := range known {
		t.byAddress[keyOf(entry.Peer)] = &knownPeer{Entry: entry, heard: now, checked: now}
	}
}

func keyOf(peer access.Peer) netip.Addr {
	if peer.IP.IsValid() {
		return peer.IP
	}
	return netip.AddrFrom16(peer.GID)
}

// setRule drops the peers that it does not allow.
func (t *peerTable) setRule(allows func(access.Peer) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.allows = allows
	for key, p := range t.byAddress {
		if !allows(p.Peer) {
			delete(t.byAddress, key)
			t.strangers.Add(p.GID, p.IP)
		}
	}
}

// hear reports whether there is now something to ask.
func (t *peerTable) hear(peer access.Peer, now time.Time) (isNews bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	known := t.byAddress[keyOf(peer)]
	if known != nil && known.GID == peer.GID {
		known.heard, known.silences, known.isDoubted = now, 0, false
		return false
	}
	if known != nil {
		delete(t.byAddress, keyOf(peer))
		t.hasChanged, isNews = true, true
	}
	// A VF may have gone to another pod, or a port may have several addresses.
	for _, other := range t.byAddress {
		if other.GID == peer.GID && other.IP.IsValid() {
			other.isDoubted = true
		}
	}
	switch {
	case !t.allows(peer):
		t.strangers.Add(peer.GID, peer.IP)
	case len(t.byAddress) < MaxPeers:
		t.strangers.Remove(peer.GID)
		t.byAddress[keyOf(peer)] = &knownPeer{Entry: Entry{Peer: peer}, heard: now}
		isNews = true
	}
	return isNews
}

func (t *peerTable) stranger(gid mad.GID) (peer access.Peer, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ip, found := t.strangers.Peek(gid)
	return access.Peer{GID: gid, IP: ip}, found
}

func (t *peerTable) has(key netip.Addr) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byAddress[key] != nil
}

// toAskAgain has the doubted addresses, and the one that has been silent longest if that was before a time.
// It counts the question, and forgets those that have had too many.
func (t *peerTable) toAskAgain(before time.Time) (ips []netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var stalest *knownPeer
	for _, p := range t.byAddress {
		if p.IP.IsValid() && p.heard.Before(before) && (stalest == nil || p.heard.Before(stalest.heard)) {
			stalest = p
		}
	}
	if stalest != nil {
		stalest.isDoubted = true
	}
	for key, p := range t.byAddress {
		switch {
		case !p.isDoubted:
		case p.silences == maxSilences:
			delete(t.byAddress, key)
			t.hasChanged = true
		default:
			p.silences++
			ips = append(ips, p.IP)
		}
	}
	return ips
}

// toCheck has the GIDs whose path has never been asked for, and up to limit of those last asked for before a time.
func (t *peerTable) toCheck(before time.Time, limit int) (gids []mad.GID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	oldestFirst := slices.SortedFunc(maps.Values(t.byAddress), func(p, q *knownPeer) int { return p.checked.Compare(q.checked) })
	for _, p := range oldestFirst {
		isNew := p.checked.IsZero()
		if !isNew && (limit == 0 || !p.checked.Before(before)) {
			break
		}
		if !isNew {
			limit--
		}
		gids = append(gids, p.GID)
	}
	return gids
}

// path is the subnet administrator's word on a GID. Its zero value says that there is none.
type path struct {
	lid      mad.LID
	needsGID bool
}

// setPaths reports whether a peer has moved from one LID to another. An asked GID without an answer keeps its path.
func (t *peerTable) setPaths(asked []mad.GID, answers map[mad.GID]path, now time.Time) (hasMoved bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	wasAsked := map[mad.GID]bool{}
	for _, gid := range asked {
		wasAsked[gid] = true
	}
	for _, p := range t.byAddress {
		answer, isAnswered := answers[p.GID]
		if wasAsked[p.GID] {
			p.checked, p.isUnanswered = now, !isAnswered
		}
		if !isAnswered || answer == (path{p.LID, p.NeedsGID}) {
			continue
		}
		hasMoved = hasMoved || (p.LID != 0 && answer.lid != 0)
		p.LID, p.NeedsGID = answer.lid, answer.needsGID
		t.hasChanged = true
	}
	return hasMoved
}

// hasUnanswered reports a peer whose LID is not known for want of an administrator.
func (t *peerTable) hasUnanswered() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.byAddress {
		if p.isUnanswered && p.LID == 0 {
			return true
		}
	}
	return false
}

// entries has those with a path, in a fixed order.
func (t *peerTable) entries() (all []Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, key := range slices.SortedFunc(maps.Keys(t.byAddress), netip.Addr.Compare) {
		if p := t.byAddress[key]; p.LID != 0 {
			all = append(all, p.Entry)
		}
	}
	return all
}

func (t *peerTable) takeChanged() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	hasChanged := t.hasChanged
	t.hasChanged = false
	return hasChanged
}
