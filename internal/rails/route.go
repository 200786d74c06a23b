package rails

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
)

// Table is the number of a routing table.
type Table int

const (
	// firstTable is far above the numbers that sbr and people use.
	firstTable Table = 1 << 20
	// rulePriority is just before the main table's. A rule that is added later
	// without a priority, as sbr's is, comes before it and so wins.
	rulePriority = 32700
)

// mainRoutes gives each next hop of the main table as a route of its own.
func mainRoutes() (single []netlink.Route, err error) {
	routes, err := netdump.Routes(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("listing routes: %w", err)
	}
	for _, route := range routes {
		// Of the flags, the others describe the link, and may not be set.
		route.Flags &= unix.RTNH_F_ONLINK
		hops := route.MultiPath
		route.MultiPath = nil
		if len(hops) == 0 {
			single = append(single, route)
		}
		for _, hop := range hops {
			route.LinkIndex, route.Gw = hop.LinkIndex, hop.Gw
			single = append(single, route)
		}
	}
	return single, nil
}

func listRules() ([]netlink.Rule, error) {
	rules, err := netdump.Whole(func() ([]netlink.Rule, error) { return netlink.RuleList(netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("listing routing rules: %w", err)
	}
	return rules, nil
}

// planTable gives zero if a rule already routes one of the rail's addresses.
func (r *rail) planTable() (Table, error) {
	rules, err := listRules()
	for _, subnet := range r.subnets {
		if slices.ContainsFunc(rules, func(rule netlink.Rule) bool { return prefixOf(rule.Src).Contains(subnet.Addr()) }) {
			return 0, err
		}
	}
	return firstTable + Table(r.index), err
}

// route fills the rail's table, and sends its addresses there. The table has the
// rail's own routes, and those of other rails whose gateway it can reach too.
func (r *rail) route(table Table, rails []*rail) error {
	routes := slices.Clone(r.routes)
	for _, other := range rails {
		for _, route := range other.routes {
			if other != r && r.contains(route.Gw) {
				route.LinkIndex, route.Src = r.index, nil
				routes = append(routes, route)
			}
		}
	}
	// A gateway must be reachable before a route can name it.
	for _, direct := range []bool{true, false} {
		for _, route := range routes {
			if (route.Gw == nil) != direct {
				continue
			}
			route.Table = int(table)
			if err := netlink.RouteAdd(&route); err != nil && !errors.Is(err, unix.EEXIST) {
				return fmt.Errorf("adding the route to %v to table %d: %w", route.Dst, table, err)
			}
		}
	}
	for _, subnet := range r.subnets {
		address, rule := subnet.Addr(), netlink.NewRule()
		rule.Priority, rule.Table = rulePriority, int(table)
		rule.Src = &net.IPNet{IP: address.AsSlice(), Mask: net.CIDRMask(address.BitLen(), address.BitLen())}
		if err := netlink.RuleAdd(rule); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("adding the rule for %v: %w", address, err)
		}
	}
	return nil
}

// remove deletes the table's rules and routes.
func (t Table) remove() error {
	if t == 0 {
		return nil
	}
	rules, err := listRules()
	failures := []error{err}
	for _, rule := range rules {
		if rule.Table == int(t) {
			failures = append(failures, netlink.RuleDel(&rule))
		}
	}
	routes, err := netdump.Whole(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: int(t)}, netlink.RT_FILTER_TABLE)
	})

	failures = append(failures, err)
	for _, route := range routes {
		route.Flags = 0
		failures = append(failures, netlink.RouteDel(&route))
	}
	return errors.Join(failures...)
}
