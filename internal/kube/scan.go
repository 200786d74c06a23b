package kube

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// scanLife lets the pools, which look at about the same time, share one scan.
const scanLife = time.Second

// scans has the last look at the node's VFs.
type scans struct {
	mu        sync.Mutex
	inventory *pools.Inventory
	at        time.Time
	vfs       []pools.VF
	// users keeps the last answer of whoever cannot be asked now.
	users pools.Users
}

// vfs lists those of all pools. The caller must not change them.
func (s *Services) vfs(ctx context.Context) []pools.VF {
	last := &s.scans
	last.mu.Lock()
	defer last.mu.Unlock()
	if time.Since(last.at) > scanLife {
		// A node without VFs has nothing to ask about.
		if len(sysfs.Host.PFs()) > 0 {
			s.findUsers(ctx, &last.users)
		}
		last.vfs, last.at = last.inventory.Scan(&last.users), time.Now()
	}
	return last.vfs
}

// lastVFs is vfs without a new scan, for a call that the kubelet is waiting on.
func (s *Services) lastVFs() []pools.VF {
	s.scans.mu.Lock()
	defer s.scans.mu.Unlock()
	return s.scans.vfs
}

func (s *Services) vfsOf(ctx context.Context, pool string) []pools.VF {
	return slices.DeleteFunc(slices.Clone(s.vfs(ctx)), func(vf pools.VF) bool { return vf.Pool != pool })
}

func (s *Services) findUsers(ctx context.Context, users *pools.Users) {
	const kubeletPatience = 2 * time.Second
	ctx, cancel := context.WithTimeout(ctx, kubeletPatience)
	defer cancel()
	if all, err := s.allocations(ctx); err == nil {
		users.Allocations = map[string]pools.Allocation{}
		for _, a := range all {
			users.Allocations[a.id] = a.Allocation
		}
	}
	if resources, err := s.resources(ctx); err == nil {
		users.Resources = resources
	}
	if addressed, err := addressedLinks(); err == nil {
		users.Addressed = addressed
	}
	users.Claims = map[string]string{}
	for _, claim := range s.claims.List() {
		for _, device := range claim.Devices {
			users.Claims[device.ID] = claim.Namespace + "/" + claim.Name
		}
	}
	users.Records = map[string]*record.Record{}
	records, _ := s.store.Readable() // a VF that is in a pod shows as such without its record
	for _, r := range records {
		// A pod that is gone leaves its record until DEL, and the VF may have its next pod by then.
		if users.Records[r.DeviceID] == nil || r.Served {
			users.Records[r.DeviceID] = r
		}
	}
}

// addressedLinks leaves out the addresses that any interface gets by being up: link-local ones, and those from router advertisements.
func addressedLinks() (map[int]bool, error) {
	addresses, err := netdump.Addresses(nil)
	links := map[int]bool{}
	for _, a := range addresses {
		if !a.IP.IsLinkLocalUnicast() && (a.IP.To4() != nil || a.Flags&unix.IFA_F_PERMANENT != 0) {
			links[a.LinkIndex] = true
		}
	}
	return links, err
}
