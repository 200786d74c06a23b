package subnet

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func prefixes(texts ...string) (all []netip.Prefix) {
	for _, text := range texts {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

func gid(last int) mad.GID { return netip.MustParseAddr(fmt.Sprint("fe80::", last)).As16() }

func peer(ip string, last int) access.Peer {
	return access.Peer{IP: netip.MustParseAddr(ip), GID: gid(last)}
}

func TestOnlyAllowedAddressesOnTheLinkAreAskedFor(t *testing.T) {
	open := prefixes("::ffff:192.0.2.0/126", "::ffff:198.51.100.0/120", "2001:db8::/64", "2001:db8::9/128", "fe80::/127")
	w := wantedOf(open, prefixes("192.0.2.1/24", "2001:db8::1/64"), gid(1))
	Equal(t, "the addresses", fmt.Sprint(w.ips), "[2001:db8::9 192.0.2.0 192.0.2.2 192.0.2.3]")
	Equal(t, "the GIDs", fmt.Sprint(w.gids), fmt.Sprint([]mad.GID{gid(0)}))
	Equal(t, "whether some are left out", w.isCut, false)
}

func TestNarrowRangesComeBeforeTheLimit(t *testing.T) {
	w := wantedOf(prefixes("::ffff:198.18.0.0/112", "::ffff:198.19.0.7/128"), prefixes("198.18.0.1/15"), gid(1))
	Equal(t, "the first", w.ips[0].String(), "198.19.0.7")
	Equal(t, "the count", len(w.ips), MaxPeers)
	Equal(t, "whether some are left out", w.isCut, true)

	w = wantedOf(prefixes("2001:db8::100/120", "2001:db8::200/120"), prefixes("2001:db8::1/64"), gid(1))
	Equal(t, "the count of IPv6", len(w.ips), maxIPv6)
	Equal(t, "whether some of those are left out", w.isCut, true)
}

// tableWith knows one allowed peer at LID 7. Only 192.0.2.2 is allowed.
func tableWith(known access.Peer, now time.Time) *peerTable {
	table := &peerTable{}
	table.init([]Entry{{Peer: known, LID: 7}}, now)
	table.setRule(func(p access.Peer) bool { return p.IP.String() == "192.0.2.2" })
	return table
}

func TestAnAddressThatMovesTakesItsPathAlong(t *testing.T) {
	now := time.Now()
	table := tableWith(peer("192.0.2.2", 2), now)
	Equal(t, "whether it is news", table.hear(peer("192.0.2.2", 3), now), true)
	Equal(t, "the entries before the administrator has answered", len(table.entries()), 0)
	asked := table.toCheck(now, 0)
	table.setPaths(asked, map[mad.GID]path{gid(3): {lid: 9}}, now)
	Equal(t, "the entry", table.entries()[0], Entry{Peer: peer("192.0.2.2", 3), LID: 9})
}

func TestAPortThatGoesToAStrangerIsClosed(t *testing.T) {
	now := time.Now()
	table := tableWith(peer("192.0.2.2", 2), now)
	table.hear(peer("192.0.2.3", 2), now)
	for range maxSilences {
		Equal(t, "who is asked again", fmt.Sprint(table.toAskAgain(now)), "[192.0.2.2]")
	}
	table.toAskAgain(now)
	Equal(t, "the entries", len(table.entries()), 0)
	stranger, _ := table.stranger(gid(2))
	Equal(t, "whom a refusal names", stranger, peer("192.0.2.3", 2))
}

func TestASilentAdministratorChangesNothing(t *testing.T) {
	now, asked := time.Now(), []mad.GID{gid(2)}
	table := tableWith(peer("192.0.2.2", 2), now)
	table.setPaths(asked, nil, now)
	Equal(t, "the LID", table.entries()[0].LID, 7)
	Equal(t, "whether a new LID is a move", table.setPaths(asked, map[mad.GID]path{gid(2): {lid: 8}}, now), true)
	table.setPaths(asked, map[mad.GID]path{gid(2): {}}, now)
	Equal(t, "the entries, once there is no path", len(table.entries()), 0)
}
