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

type page struct {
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

// book has what is known of the allowed peers. It is safe for concurrent use.
type book struct {
	mu sync.Mutex
	// pages are by IP address, or for a peer that is known only by its GID, by that.
	pages  map[netip.Addr]*page
	allows func(access.Peer) bool
	// strangers has the address of each of the last denied peers that were heard, only so that a refusal can name its rule.
	strangers *simplelru.LRU[mad.GID, netip.Addr]
	// hasChanged means that entries would give something new.
	hasChanged bool
}

func (b *book) init(known []Entry, now time.Time) {
	b.pages = map[netip.Addr]*page{}
	b.strangers, _ = simplelru.NewLRU[mad.GID, netip.Addr](MaxPeers, nil) // it fails only for a size of zero
	for _, entry := range known {
		b.pages[keyOf(entry.Peer)] = &page{Entry: entry, heard: now, checked: now}
	}
}

func keyOf(peer access.Peer) netip.Addr {
	if peer.IP.IsValid() {
		return peer.IP
	}
	return netip.AddrFrom16(peer.GID)
}

// setRule drops the peers that it does not allow.
func (b *book) setRule(allows func(access.Peer) bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.allows = allows
	for key, p := range b.pages {
		if !allows(p.Peer) {
			delete(b.pages, key)
			b.strangers.Add(p.GID, p.IP)
		}
	}
}

// hear reports whether there is now something to ask.
func (b *book) hear(peer access.Peer, now time.Time) (isNews bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	known := b.pages[keyOf(peer)]
	if known != nil && known.GID == peer.GID {
		known.heard, known.silences, known.isDoubted = now, 0, false
		return false
	}
	if known != nil {
		delete(b.pages, keyOf(peer))
		b.hasChanged, isNews = true, true
	}
	// A VF may have gone to another pod, or a port may have several addresses.
	for _, other := range b.pages {
		if other.GID == peer.GID && other.IP.IsValid() {
			other.isDoubted = true
		}
	}
	switch {
	case !b.allows(peer):
		b.strangers.Add(peer.GID, peer.IP)
	case len(b.pages) < MaxPeers:
		b.strangers.Remove(peer.GID)
		b.pages[keyOf(peer)] = &page{Entry: Entry{Peer: peer}, heard: now}
		isNews = true
	}
	return isNews
}

func (b *book) stranger(gid mad.GID) (peer access.Peer, found bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	ip, found := b.strangers.Peek(gid)
	return access.Peer{GID: gid, IP: ip}, found
}

func (b *book) has(key netip.Addr) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.pages[key] != nil
}

// toAskAgain has the doubted addresses, and the one that has been silent longest if that was before a time.
// It counts the question, and forgets those that have had too many.
func (b *book) toAskAgain(before time.Time) (ips []netip.Addr) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var stalest *page
	for _, p := range b.pages {
		if p.IP.IsValid() && p.heard.Before(before) && (stalest == nil || p.heard.Before(stalest.heard)) {
			stalest = p
		}
	}
	if stalest != nil {
		stalest.isDoubted = true
	}
	for key, p := range b.pages {
		switch {
		case !p.isDoubted:
		case p.silences == maxSilences:
			delete(b.pages, key)
			b.hasChanged = true
		default:
			p.silences++
			ips = append(ips, p.IP)
		}
	}
	return ips
}

// toCheck has the GIDs whose path has never been asked for, and up to limit of those last asked for before a time.
func (b *book) toCheck(before time.Time, limit int) (gids []mad.GID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	oldestFirst := slices.SortedFunc(maps.Values(b.pages), func(p, q *page) int { return p.checked.Compare(q.checked) })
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
func (b *book) setPaths(asked []mad.GID, answers map[mad.GID]path, now time.Time) (hasMoved bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	wasAsked := map[mad.GID]bool{}
	for _, gid := range asked {
		wasAsked[gid] = true
	}
	for _, p := range b.pages {
		answer, isAnswered := answers[p.GID]
		if wasAsked[p.GID] {
			p.checked, p.isUnanswered = now, !isAnswered
		}
		if !isAnswered || answer == (path{p.LID, p.NeedsGID}) {
			continue
		}
		hasMoved = hasMoved || (p.LID != 0 && answer.lid != 0)
		p.LID, p.NeedsGID = answer.lid, answer.needsGID
		b.hasChanged = true
	}
	return hasMoved
}

// hasUnanswered reports a peer whose LID is not known for want of an administrator.
func (b *book) hasUnanswered() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, p := range b.pages {
		if p.isUnanswered && p.LID == 0 {
			return true
		}
	}
	return false
}

// entries has those with a path, in a fixed order.
func (b *book) entries() (all []Entry) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, key := range slices.SortedFunc(maps.Keys(b.pages), netip.Addr.Compare) {
		if p := b.pages[key]; p.LID != 0 {
			all = append(all, p.Entry)
		}
	}
	return all
}

func (b *book) takeChanged() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	hasChanged := b.hasChanged
	b.hasChanged = false
	return hasChanged
}
