// Package netdump reads a whole table from netlink. The kernel sends a table in parts, and
// marks the dump as interrupted if the table changes meanwhile: an entry may then be missing.
package netdump

import (
	"context"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// Whole repeats a dump until one is not interrupted, for a second at most. It stays on the calling thread.
func Whole[T any](dump func() ([]T, error)) (all []T, err error) {
	pace := retry.Pace{First: time.Millisecond / 4, Longest: 20 * time.Millisecond, Limit: time.Second}
	err = pace.While(context.Background(), retry.Is(netlink.ErrDumpInterrupted), func() error {
		all, err = dump()
		return err
	})
	return all, err
}

// Addresses lists a link's, or with nil every link's.
func Addresses(link netlink.Link) ([]netlink.Addr, error) {
	return Whole(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
}

// Routes lists the main table's routes through a link, or with nil through any.
func Routes(link netlink.Link, family int) ([]netlink.Route, error) {
	return Whole(func() ([]netlink.Route, error) { return netlink.RouteList(link, family) })
}
