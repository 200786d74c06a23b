// Package rails keeps a pod's interfaces apart where they share a subnet or a
// route. Left alone, Linux answers ARP for any address on any interface, and sends
// from any address through the first route that fits. Every function here works
// on the calling thread's network namespace, except Diagnose.
package rails

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
)

// Change is what has been done, or is about to be, for one interface.
type Change struct {
	// Settings are the IPv4 sysctls that were changed from zero.
	Settings []Setting `json:"settings,omitempty"`
	// Table is the routing table of its addresses, or zero if another plugin routes them.
	Table Table `json:"table,omitempty"`
}

// Changes has a Change for each interface that overlaps another, by name.
type Changes map[string]Change

// read lists the interfaces that have a routable address.
func read() ([]*rail, error) {
	addresses, err := netdump.Addresses(nil)
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	byIndex := map[int]*rail{}
	for _, a := range addresses {
		if subnet := prefixOf(a.IPNet); subnet.Addr().IsGlobalUnicast() {
			if byIndex[a.LinkIndex] == nil {
				byIndex[a.LinkIndex] = &rail{index: a.LinkIndex}
			}
			byIndex[a.LinkIndex].subnets = append(byIndex[a.LinkIndex].subnets, subnet)
		}
	}
	if len(byIndex) < 2 {
		return nil, nil
	}
	routes, err := mainRoutes()
	if err != nil {
		return nil, err
	}
	var all []*rail
	for _, index := range slices.Sorted(maps.Keys(byIndex)) {
		link, err := netlink.LinkByIndex(index)
		if err != nil {
			continue // it has just gone
		}
		r := byIndex[index]
		r.name = link.Attrs().Name
		r.routes = slices.DeleteFunc(slices.Clone(routes), func(route netlink.Route) bool { return route.LinkIndex != index })
		all = append(all, r)
	}
	return all, nil
}

// Overlaps reports whether an interface overlaps any other of the namespace.
func Overlaps(name string) (bool, error) {
	all, err := read()
	i := slices.IndexFunc(all, func(r *rail) bool { return r.name == name })
	return i >= 0 && slices.ContainsFunc(all, all[i].overlaps), err
}

// Reconcile sets up those of the named interfaces that overlap one another, and
// undoes what was done for any other. It calls store before each change that
// would need undoing, and at the end.
func Reconcile(names []string, done Changes, store func(Changes) error) error {
	all, err := read()
	if err != nil {
		return err
	}
	ours := slices.DeleteFunc(all, func(r *rail) bool { return !slices.Contains(names, r.name) })
	wanted, changes := map[string]*rail{}, Changes{}
	maps.Copy(changes, done)
	for _, r := range ours {
		if !slices.ContainsFunc(ours, r.overlaps) {
			continue
		}
		wanted[r.name] = r
		if _, planned := changes[r.name]; !planned {
			changes[r.name], err = r.plan()
			if err != nil {
				return err
			}
		}
	}
	if err := store(changes); err != nil {
		return err
	}
	var failures []error
	for _, name := range slices.Sorted(maps.Keys(changes)) {
		if r := wanted[name]; r != nil {
			err = r.apply(changes[name], ours)
		} else {
			err = undo(name, changes[name])
			if err == nil {
				delete(changes, name)
			}
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", name, err))
		}
	}
	return errors.Join(append(failures, store(changes))...)
}

func (r *rail) plan() (Change, error) {
	table, err := r.planTable()
	return Change{Settings: planSettings(r.name), Table: table}, err
}

func (r *rail) apply(c Change, rails []*rail) error {
	if err := applySettings(r.name, c.Settings); err != nil || c.Table == 0 {
		return err
	}
	return r.route(c.Table, rails)
}

func undo(name string, c Change) error {
	return errors.Join(undoSettings(name, c.Settings), c.Table.remove())
}
