// Package pools says which of a node's VFs belong to which pool, and which of them may be
// offered to pods now. It knows neither the device plugin's protocol nor DRA's.
package pools

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// Pool is a set of VFs that pods ask for as one resource. A VF must meet every
// condition that is given, and belongs to the first pool that it fits.
type Pool struct {
	// Name is the resource's, such as rdma-cm-plugin.io/roce.
	Name     string       `json:"name"`
	PFs      []PFSelector `json:"pfs,omitempty"`
	Vendors  []string     `json:"vendors,omitempty"`
	Drivers  []string     `json:"drivers,omitempty"`
	LinkType string       `json:"linkType,omitempty"`
	// RequireRDMA leaves out VFs that have no RDMA device.
	RequireRDMA bool `json:"requireRDMA,omitempty"`
	// Software makes this a pool of that many software VFs instead.
	Software int `json:"software,omitempty"`
	// DRA offers the pool to claims, and so not through the device plugin.
	DRA bool `json:"dra,omitempty"`
}

// PFSelector is a physical function and some of its VFs, as the SR-IOV device plugin writes them: ens1f0#0,2-7.
type PFSelector struct {
	// pf is an interface name or a PCI address.
	pf string
	// ranges is empty for all of its VFs.
	ranges []indexRange
}

type indexRange struct{ first, last int }

// UnmarshalText reads a name or an address, with or without ranges.
func (s *PFSelector) UnmarshalText(b []byte) error {
	pf, list, hasRanges := strings.Cut(string(b), "#")
	*s = PFSelector{pf: strings.TrimSpace(pf)}
	if address, err := sysfs.ParsePCI(pf); err == nil {
		s.pf = string(address)
	}
	if strings.Trim(s.pf, "0123456789-") == "" {
		return fmt.Errorf(`pfs: %q names no physical function; YAML cuts a list in brackets at each comma, so write ["ens1f0#0,2-7"] with its quotes`, b)
	}
	if !hasRanges {
		return nil
	}
	for part := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
		last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
		if firstErr != nil || lastErr != nil || first > last {
			return fmt.Errorf("pfs: %q is not a physical function with VF numbers; write one such as ens1f0#0,2-7", b)
		}
		s.ranges = append(s.ranges, indexRange{int(first), int(last)})
	}
	return nil
}

func (s PFSelector) selects(vf *VF) bool {
	inRange := func(r indexRange) bool { return r.first <= vf.VFIndex && vf.VFIndex <= r.last }
	return (s.pf == vf.PF || s.pf == vf.PFAddress) && (len(s.ranges) == 0 || slices.ContainsFunc(s.ranges, inRange))
}

const maxPools, maxSoftware = 64, 4096

const ethernet, infiniBand = "ethernet", "infiniband"

// Parse reads a JSON list of pools.
func Parse(b []byte) (pools []Pool, err error) {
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
		case p.LinkType != "" && p.LinkType != ethernet && p.LinkType != infiniBand:
			return nil, fmt.Errorf("pool %s: linkType is %q; write ethernet or infiniband", p.Name, p.LinkType)
		case p.Software < 0 || p.Software > maxSoftware:
			return nil, fmt.Errorf("pool %s: software is %d; the allowed range is 0 to %d", p.Name, p.Software, maxSoftware)
		case p.Software > 0 && (p.RequireRDMA || len(p.PFs)+len(p.Vendors)+len(p.Drivers)+len(p.LinkType) > 0):
			return nil, fmt.Errorf("pool %s: software VFs have no PF, vendor, driver, link type or RDMA device", p.Name)
		}
	}
	return pools, nil
}

// anyOf is true for a condition that is not given.
func anyOf[T any](wanted []T, matches func(T) bool) bool {
	return len(wanted) == 0 || slices.ContainsFunc(wanted, matches)
}

func (p *Pool) fits(vf *VF) bool {
	return p.Software == 0 && vf.driver != "vfio-pci" &&
		anyOf(p.PFs, func(s PFSelector) bool { return s.selects(vf) }) &&
		anyOf(p.Vendors, func(s string) bool { return strings.TrimPrefix(strings.ToLower(s), "0x") == vf.Vendor }) &&
		anyOf(p.Drivers, func(s string) bool { return s == vf.driver }) &&
		(p.LinkType == "" || p.LinkType == vf.LinkType) &&
		(!p.RequireRDMA || vf.RDMA)
}
