package ports

import (
	"math/rand/v2"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var one, two = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")

func TestConflicts(t *testing.T) {
	const v4, v6 = unix.AF_INET, unix.AF_INET6
	for name, c := range map[string]struct {
		first, second User
		want          unix.Errno
	}{
		"one address":        {User{Family: v4, IP: one}, User{Family: v4, IP: one}, unix.EADDRINUSE},
		"two addresses":      {User{Family: v4, IP: one}, User{Family: v4, IP: two}, 0},
		"a wildcard":         {User{Family: v4}, User{Family: v4, IP: two}, unix.EADDRNOTAVAIL},
		"both reuse":         {User{Reuse: true}, User{Reuse: true}, 0},
		"one reuses":         {User{}, User{Reuse: true}, unix.EADDRNOTAVAIL},
		"each its family":    {User{Family: v4, FamilyOnly: true}, User{Family: v6, FamilyOnly: true}, 0},
		"dual stack":         {User{Family: v4, FamilyOnly: true}, User{Family: v6}, unix.EADDRNOTAVAIL},
		"two native clients": {User{Filtered: true}, User{Filtered: true}, 0},
		"native and rdmacm":  {User{Filtered: true}, User{Family: v4, IP: one}, unix.EADDRNOTAVAIL},
	} {
		var table Table
		first, second := Claim{Space: mad.SpaceTCP, Port: 7, User: c.first}, Claim{Space: mad.SpaceTCP, Port: 7, User: c.second}
		table.Add(first)
		Equal(t, name, table.Conflict(second), c.want)
		Equal(t, name+", in another space", table.Conflict(Claim{Space: mad.SpaceUDP, Port: 7, User: c.second}), 0)
		table.Remove(first)
		Equal(t, name+", afterwards", table.Conflict(second), 0)
	}
}

func TestEphemeralPortsAreSharedOnlyBetweenPeers(t *testing.T) {
	var table Table
	var claims []Claim
	random := rand.New(rand.NewPCG(1, 1))
	exhaust := func(c Claim) int {
		got := map[uint16]bool{}
		for {
			c.Port = table.Ephemeral(c, random.Uint64())
			if c.Port == 0 {
				return len(got)
			}
			if got[c.Port] || !isEphemeral(c.Port) || c.Port == 40000 {
				t.Fatalf("port %d was given to %+v", c.Port, c)
			}
			got[c.Port] = true
			table.Add(c)
			claims = append(claims, c)
		}
	}
	listener := Claim{Port: 40000}
	table.Add(listener)
	peer := netip.AddrPortFrom(two, 1)
	Equal(t, "ports towards a peer", exhaust(Claim{User: User{IP: one}, Peer: peer}), ephemeralPorts-1)
	Equal(t, "from any address", exhaust(Claim{Peer: peer}), 0)
	Equal(t, "from another address", exhaust(Claim{User: User{IP: two}, Peer: peer}), ephemeralPorts-1)
	Equal(t, "towards another peer", exhaust(Claim{Peer: netip.AddrPortFrom(two, 2)}), ephemeralPorts-1)
	Equal(t, "without a peer", exhaust(Claim{}), 0)
	for _, c := range append(claims, listener) {
		table.Remove(c)
	}
	Equal(t, "what is left", table.Footprint(), 0)
	Equal(t, "the ports in use", table.ranges[0].used, bitmap{})
}
