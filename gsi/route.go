package gsi

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Hop is where the pod's routes send an IP address.
type Hop struct {
	IfIndex int
	Source  netip.Addr
	// Next is the gateway, or the destination itself.
	Next netip.Addr
	// Local means that the destination is one of the pod's own addresses.
	Local bool
	// HopLimit is the route's own, or zero.
	HopLimit uint8
}

// FindHop asks the routing table behind a netlink handle, which answers at
// once. The source and the interface are optional.
func FindHop(h *netlink.Handle, from, to netip.Addr, ifindex int) (Hop, error) {
	routes, err := h.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: from.AsSlice(), OifIndex: ifindex})
	if err != nil || len(routes) == 0 {
		return Hop{}, fmt.Errorf("the pod has no route to %v: %w", to, cmp.Or(err, error(unix.ENETUNREACH)))
	}
	r := routes[0]
	hop := Hop{IfIndex: r.LinkIndex, Source: from, Next: to, Local: r.Type == unix.RTN_LOCAL, HopLimit: uint8(r.Hoplimit)}
	if src, ok := netip.AddrFromSlice(r.Src); ok && !from.IsValid() {
		hop.Source = src.Unmap()
	}
	if gateway, ok := netip.AddrFromSlice(r.Gw); ok {
		hop.Next = gateway.Unmap()
	}
	// An IPv4 route can have an IPv6 next hop (RFC 8950).
	if via, ok := r.Via.(*netlink.Via); ok {
		gateway, _ := netip.AddrFromSlice(via.Addr)
		hop.Next = gateway.Unmap()
	}
	return hop, nil
}

// FindNeighbour has the pod's kernel resolve the next hop's hardware address.
func FindNeighbour(ctx context.Context, ns *netns.NS, hop Hop) (net.HardwareAddr, error) {
	h, err := ns.Netlink()
	if err != nil {
		return nil, err
	}
	defer h.Close()
	const valid = netlink.NUD_PERMANENT | netlink.NUD_NOARP | netlink.NUD_REACHABLE | netlink.NUD_PROBE | netlink.NUD_STALE | netlink.NUD_DELAY
	want := netlink.Neigh{LinkIndex: hop.IfIndex, IP: hop.Next.AsSlice(), Flags: netlink.NTF_USE, Family: netlink.FAMILY_V6}
	if hop.Next.Is4() {
		want.Family = netlink.FAMILY_V4
	}
	var hardware net.HardwareAddr
	asked := false
	pace := retry.Pace{First: time.Millisecond / 4, Longest: 50 * time.Millisecond, Limit: retry.NoLimit}
	done := pace.Until(ctx, func() bool {
		var neighbours []netlink.Neigh
		neighbours, err = netdump.Whole(func() ([]netlink.Neigh, error) { return h.NeighList(hop.IfIndex, want.Family) })
		if err != nil {
			return true
		}
		i := slices.IndexFunc(neighbours, func(n netlink.Neigh) bool { return n.IP.Equal(want.IP) })
		if i >= 0 && neighbours[i].State&valid != 0 {
			hardware = neighbours[i].HardwareAddr
			return true
		}
		if !asked || i < 0 || neighbours[i].State&netlink.NUD_FAILED != 0 {
			asked = true
			err = h.NeighSet(&want)
		}
		return err != nil
	})
	switch {
	case !done:
		return nil, fmt.Errorf("%v does not answer ARP or neighbour discovery: %w", hop.Next, unix.ETIMEDOUT)
	case err != nil:
		return nil, fmt.Errorf("resolving %v: %w", hop.Next, err)
	}
	return hardware, nil
}

// GIDOfNeighbour takes the GID out of an IPoIB hardware address (RFC 4391).
func GIDOfNeighbour(hardware net.HardwareAddr) (mad.GID, bool) {
	if len(hardware) != 20 {
		return mad.GID{}, false
	}
	return mad.GID(hardware[4:]), true
}

// FindIPoIBPeer gives the GID of the next hop from one IPoIB address to another.
func FindIPoIBPeer(ctx context.Context, ns *netns.NS, from, to netip.Addr) (mad.GID, error) {
	h, err := ns.Netlink()
	if err != nil {
		return mad.GID{}, err
	}
	defer h.Close()
	hop, err := FindHop(h, from, to, 0)
	if err != nil {
		return mad.GID{}, err
	}
	hardware, err := FindNeighbour(ctx, ns, hop)
	gid, ok := GIDOfNeighbour(hardware)
	if !ok {
		return gid, cmp.Or(err, fmt.Errorf("%v is not an IPoIB neighbour", hop.Next))
	}
	return gid, nil
}
