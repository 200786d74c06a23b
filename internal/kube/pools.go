package kube

import (
	"bytes"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"regexp"
	"slices"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// Pool is a set of VFs that pods ask for as one resource. A VF must meet every
// condition that is given, and belongs to the first pool that it fits.
type Pool struct {
	// Name is the resource's, such as rdma-cm-plugin.io/roce.
	Name string `json:"name"`
	// PFs are interface names or PCI addresses.
	PFs      []string `json:"pfs,omitempty"`
	Vendors  []string `json:"vendors,omitempty"`
	Drivers  []string `json:"drivers,omitempty"`
	LinkType string   `json:"linkType,omitempty"`
	// Software makes this a pool of that many software VFs instead.
	Software int `json:"software,omitempty"`
}

const maxPools, maxSoftware = 64, 4096

// ParsePools reads a JSON list of pools.
func ParsePools(b []byte) (pools []Pool, err error) {
	d := json.NewDecoder(bytes.NewReader(b))
	d.DisallowUnknownFields()
	if err := d.Decode(&pools); err != nil {
		return nil, err
	}
	if len(pools) > maxPools {
		return nil, fmt.Errorf("it has %d pools, over the limit of %d", len(pools), maxPools)
	}
	name := regexp.MustCompile(`^[a-z0-9]([a-z0-9.-]*[a-z0-9])?/[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$`)
	for i, p := range pools {
		switch {
		case !name.MatchString(p.Name):
			return nil, fmt.Errorf("pool %d: name is %q; write one such as rdma-cm-plugin.io/roce", i+1, p.Name)
		case slices.ContainsFunc(pools[:i], func(o Pool) bool { return o.Name == p.Name }):
			return nil, fmt.Errorf("two pools are named %s", p.Name)
		case p.LinkType != "" && p.LinkType != "ethernet" && p.LinkType != "infiniband":
			return nil, fmt.Errorf("pool %s: linkType is %q; write ethernet or infiniband", p.Name, p.LinkType)
		case p.Software < 0 || p.Software > maxSoftware:
			return nil, fmt.Errorf("pool %s: software is %d; the allowed range is 0 to %d", p.Name, p.Software, maxSoftware)
		case p.Software > 0 && len(p.PFs)+len(p.Vendors)+len(p.Drivers)+len(p.LinkType) > 0:
			return nil, fmt.Errorf("pool %s: software VFs have no PF, vendor, driver or link type", p.Name)
		}
	}
	return pools, nil
}

// device is one allocatable VF.
type device struct {
	id      string
	healthy bool
	numa    int
}

func (p *Pool) fits(sys sysfs.FS, pf, vf sysfs.PCI) bool {
	anyOf := func(wanted []string, match func(string) bool) bool {
		return len(wanted) == 0 || slices.ContainsFunc(wanted, match)
	}
	netdev, driver := sys.Netdev(pf), sys.Driver(vf)
	return p.Software == 0 && driver != "vfio-pci" &&
		anyOf(p.PFs, func(s string) bool { address, _ := sysfs.ParsePCI(s); return s == netdev || address == pf }) &&
		anyOf(p.Vendors, func(s string) bool { return strings.TrimPrefix(strings.ToLower(s), "0x") == sys.Vendor(vf) }) &&
		anyOf(p.Drivers, func(s string) bool { return s == driver }) &&
		(p.LinkType == "" || (p.LinkType == "infiniband") == sys.InfiniBand(netdev))
}

func (s *Services) devicesOf(index int) (devices []device) {
	pool := &s.pools[index]
	for n := range pool.Software {
		devices = append(devices, device{fmt.Sprintf("%s-%08x-%d", softwarePrefix, crc32.ChecksumIEEE([]byte(pool.Name)), n), true, -1})
	}
	for _, pf := range s.sys.PFs() {
		for _, vf := range s.sys.VFs(pf) {
			if slices.IndexFunc(s.pools, func(p Pool) bool { return p.fits(s.sys, pf, vf) }) == index {
				devices = append(devices, device{string(vf), s.sys.Driver(vf) != "" && s.sys.Carrier(s.sys.Netdev(pf)), s.sys.NUMANode(vf)})
			}
		}
	}
	return devices
}

const softwarePrefix = "soft"
