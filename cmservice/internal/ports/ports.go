// Package ports is one pod's table of ports, whichever protocol asks for them. It
// follows the rules of Linux's CM, and knows nothing of IDs or sessions. No call's
// cost grows with the number of ports or of their users.
package ports

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// User is what decides who may share a port.
type User struct {
	Family uint16
	// IP is invalid for a wildcard.
	IP netip.Addr
	// Reuse shares with others that have it, and FamilyOnly with other families that have it.
	Reuse, FamilyOnly bool
	// Filtered is a native client's listener. cep keeps those apart by their filters,
	// so they share a port with each other.
	Filtered bool
}

// Claim is one use of a port.
type Claim struct {
	Space mad.PortSpace
	Port  uint16
	User
	// Peer has port zero unless the claim is for one connection.
	Peer netip.AddrPort
}

type portKey struct {
	space mad.PortSpace
	port  uint16
}

// group counts a port's users that are alike. There are few groups, since a pod has few addresses.
type group struct {
	User
	count int32
}

type entry struct {
	// groups has the latest to bind last.
	groups []group
	// peerless counts the claims without a peer, which keep connections from sharing the port.
	peerless int
}

// Table holds the claims. Its zero value is empty.
type Table struct {
	entries map[portKey]*entry
	ranges  map[mad.PortSpace]*ephemeralRange
}

// Count is how many ports have a claim, in all spaces.
func (t *Table) Count() int { return len(t.entries) }

// Footprint estimates the table's bytes.
func (t *Table) Footprint() int {
	const eachPort, eachPeer = 130, 200
	size := len(t.entries) * eachPort
	for _, r := range t.ranges {
		size += len(r.peers) * eachPeer
	}
	return size
}

// Conflict gives the errno that Linux refuses a claim with, or zero.
func (t *Table) Conflict(c Claim) unix.Errno {
	e := t.entries[portKey{c.Space, c.Port}]
	if e == nil {
		return 0
	}
	for _, other := range slices.Backward(e.groups) {
		switch {
		case c.mayShareWith(other.User):
		case !c.IP.IsValid() || !other.IP.IsValid():
			return unix.EADDRNOTAVAIL
		case c.Family == other.Family && c.IP == other.IP:
			return unix.EADDRINUSE
		}
	}
	return 0
}

func (u User) mayShareWith(other User) bool {
	return u.Reuse && other.Reuse || u.Filtered && other.Filtered || u.FamilyOnly && other.FamilyOnly && u.Family != other.Family
}

// Add records a claim, whether or not it conflicts.
func (t *Table) Add(c Claim) {
	if t.entries == nil {
		t.entries, t.ranges = map[portKey]*entry{}, map[mad.PortSpace]*ephemeralRange{}
	}
	key := portKey{c.Space, c.Port}
	if t.entries[key] == nil {
		t.entries[key] = &entry{}
	}
	e, joined := t.entries[key], group{User: c.User, count: 1}
	if i := e.indexOf(c.User); i >= 0 {
		joined.count += e.groups[i].count
		e.groups = slices.Delete(e.groups, i, i+1)
	}
	e.groups = append(e.groups, joined)
	if c.Peer.Port() == 0 {
		e.peerless++
	}
	if isEphemeral(c.Port) {
		t.rangeOf(c.Space).add(c, e)
	}
}

// Remove takes back a claim, as it was given to Add.
func (t *Table) Remove(c Claim) {
	key := portKey{c.Space, c.Port}
	e := t.entries[key]
	i := e.indexOf(c.User)
	e.groups[i].count--
	if e.groups[i].count == 0 {
		e.groups = slices.Delete(e.groups, i, i+1)
	}
	if c.Peer.Port() == 0 {
		e.peerless--
	}
	if isEphemeral(c.Port) {
		t.ranges[c.Space].remove(c, e)
	}
	if len(e.groups) == 0 {
		delete(t.entries, key)
	}
}

func (e *entry) indexOf(u User) int {
	return slices.IndexFunc(e.groups, func(g group) bool { return g.User == u })
}
