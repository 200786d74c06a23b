package cni

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
)

// setHopLimit runs in the pod. A RoCE QP takes its hop limit from the route,
// whatever the CM has said, so that is where the network's has to go.
func setHopLimit(ifName string, limit uint8) error {
	err := os.WriteFile("/proc/sys/net/ipv6/conf/"+ifName+"/hop_limit", []byte(strconv.Itoa(int(limit))), 0)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("hopLimit: %w", err)
	}
	link, err := netlink.LinkByName(ifName)
	if err != nil {
		return err
	}
	// IPv4 has no such setting for an interface.
	routes, err := netdump.Routes(link, netlink.FAMILY_V4)
	if err != nil {
		return fmt.Errorf("hopLimit: listing the routes of %s: %w", ifName, err)
	}
	for _, old := range routes {
		if old.Hoplimit != 0 {
			continue
		}
		old.Flags &= unix.RTNH_F_ONLINK
		limited := old
		limited.Hoplimit = int(limit)
		// Replacing it could hit another rail's route to the same place.
		if err := netlink.RouteAppend(&limited); err != nil {
			return fmt.Errorf("hopLimit: the route to %v: %w", old.Dst, err)
		}
		if err := netlink.RouteDel(&old); err != nil {
			return fmt.Errorf("hopLimit: the route to %v: %w", old.Dst, err)
		}
	}
	return nil
}
