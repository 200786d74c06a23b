package pools

import (
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// VF is one of a pool's.
type VF struct {
	nodeapi.Offer
	driver string
	// Withheld says why it cannot be offered now, or is empty.
	Withheld string
}

// Allocation is a device that the kubelet has given a pod.
type Allocation struct {
	Resource string
	Pod      nodeapi.Identity
}

// Users is who has the node's VFs at one moment. Its maps are by device ID.
type Users struct {
	// Allocations is nil if the kubelet has never answered.
	Allocations map[string]Allocation
	// Resources has the resource that a device is offered as, by whichever device plugin.
	Resources map[string][]string
	// Claims has the namespace and name of a prepared claim.
	Claims  map[string]string
	Records map[string]*record.Record
	// Addressed has the indexes of the host's interfaces that were given an address.
	Addressed map[int]bool
}

// Inventory sorts a node's VFs into pools. It is for one goroutine at a time.
type Inventory struct {
	sys   sysfs.FS
	pools []Pool
	// handedOut has the VFs that their pool has given a pod, and that have not been seen back since.
	handedOut map[string]bool
}

// NewInventory reads nothing yet.
func NewInventory(sys sysfs.FS, pools []Pool) *Inventory {
	return &Inventory{sys, pools, map[string]bool{}}
}

// Scan lists the VFs of all pools.
func (v *Inventory) Scan(users *Users) (vfs []VF) {
	for _, pool := range v.pools {
		for n := range pool.Software {
			id := fmt.Sprintf("soft-%08x-%d", crc32.ChecksumIEEE([]byte(pool.Name)), n)
			vfs = append(vfs, VF{Offer: nodeapi.Offer{ID: id, Pool: pool.Name, Software: true, NUMANode: -1}})
		}
	}
	for _, pf := range v.sys.PFs() {
		port := v.describePF(pf)
		fault := v.faultOf(pf, port.PF)
		for index, address := range v.sys.VFs(pf) {
			vf := v.describe(port, index, address, users.Records[string(address)])
			first := slices.IndexFunc(v.pools, func(p Pool) bool { return p.fits(&vf) })
			if first < 0 {
				continue
			}
			vf.Pool, vf.Withheld = v.pools[first].Name, v.otherUse(&v.pools[first], address, users)
			if vf.driver == "" {
				vf.Withheld = "it has no driver"
			} else if fault != "" {
				vf.Withheld = fault
			}
			vfs = append(vfs, vf)
		}
	}
	return vfs
}

// faultOf says why none of a physical function's VFs can be used, or is empty.
func (v *Inventory) faultOf(pf sysfs.PCI, netdev string) string {
	port, isInfiniBand := v.sys.InfiniBandPort(pf)
	switch {
	case v.sys.LacksIPoIB(pf):
		return sysfs.ErrNoIPoIB.Error()
	// Its IPoIB interface may be down, or in a partition without IPoIB, and the VFs work all the same.
	case isInfiniBand && !port.Active():
		return fmt.Sprintf("port %d of %s is not active", port.Num, port.Device)
	case !isInfiniBand && !v.sys.Carrier(netdev):
		return netdev + " has no link"
	}
	return ""
}

// describePF has what all of its VFs share.
func (v *Inventory) describePF(pf sysfs.PCI) nodeapi.Offer {
	netdev := v.sys.Netdev(pf)
	port := nodeapi.Offer{PF: netdev, PFAddress: string(pf), LinkType: ethernet, SpeedMbps: v.sys.SpeedMbps(netdev)}
	if v.sys.InfiniBand(netdev) || v.sys.LacksIPoIB(pf) {
		port.LinkType = infiniBand
	}
	return port
}

func (v *Inventory) describe(port nodeapi.Offer, index int, address sysfs.PCI, attachment *record.Record) VF {
	vf := VF{Offer: port, driver: v.sys.Driver(address)}
	vf.ID, vf.VFIndex, vf.Vendor, vf.NUMANode = string(address), index, v.sys.Vendor(address), v.sys.NUMANode(address)
	// The host does not see a device that is in a pod, or that is being made anew for one.
	vf.RDMA = v.sys.RDMADevice(address) != "" || attachment != nil && attachment.RDMAFunction == address
	return vf
}

// otherUse says who has a VF, unless that is nobody or one of the pool's own pods.
func (v *Inventory) otherUse(pool *Pool, vf sysfs.PCI, users *Users) string {
	id := string(vf)
	allocation, isAllocated := users.Allocations[id]
	claim, isClaimed := users.Claims[id]
	switch {
	case isAllocated && allocation.Resource == pool.Name && !pool.DRA, isClaimed && pool.DRA:
		v.handedOut[id] = true
		return ""
	case isAllocated:
		return fmt.Sprintf("pod %v has it as %s", allocation.Pod, allocation.Resource)
	case isClaimed:
		return "the claim " + claim + " has it"
	}
	for _, resource := range users.Resources[id] {
		if !slices.ContainsFunc(v.pools, func(p Pool) bool { return p.Name == resource }) {
			return "another device plugin offers it, as " + resource
		}
	}
	inPod := v.useInPod(vf, users.Records[id])
	// The kubelet rejects a pod for good if a VF that the scheduler counts as free is withheld.
	// So one that our pod is giving back stays on offer, and so does one that may be our pod's.
	mayBeOurs := v.handedOut[id] || users.Allocations == nil && users.Records[id] != nil && !pool.DRA
	switch {
	case inPod == "":
		delete(v.handedOut, id)
		return v.useOnHost(vf, users)
	case mayBeOurs:
		return ""
	}
	return inPod
}

func (v *Inventory) useInPod(vf sysfs.PCI, attachment *record.Record) string {
	if attachment == nil && v.sys.Netdev(vf) == "" {
		return "its interface is in another namespace"
	}
	if attachment == nil {
		return ""
	}
	ns, err := attachment.OpenNetns()
	if err != nil {
		return "" // the next ADD takes it back
	}
	ns.Close()
	return "pod " + attachment.Owner() + " has it, from network " + attachment.Network
}

func (v *Inventory) useOnHost(vf sysfs.PCI, users *Users) string {
	netdev := v.sys.Netdev(vf)
	if netdev == "" {
		return ""
	}
	if users.Addressed[v.sys.IfIndex(vf)] {
		return "the host has an address on " + netdev
	}
	if upper := v.sys.Upper(netdev); upper != "" {
		return "the host's " + upper + " is on top of " + netdev
	}
	return ""
}
