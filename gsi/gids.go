package gsi

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// maxGIDs is as many entries as a QP can name.
const maxGIDs = 256

// readGIDs gives each of the pod's addresses its entry in a RoCE port's table. known may be nil.
func (l *Link) readGIDs(port sysfs.RDMAPort, ips []netip.Addr, known *Link) {
	found := l.findGIDs(port, ips, known)
	for _, ip := range ips {
		index, ok := found[ip]
		switch {
		case ok:
			l.Addresses = append(l.Addresses, Address{mad.GIDFromIP(ip), index, ip})
		case l.InterfaceOf(ip).Distance == Beside:
			delete(l.Others, ip) // it is on another port
		case !ip.IsLinkLocalUnicast():
			l.Missing = append(l.Missing, ip)
		}
	}
}

// findGIDs takes the entry that is on the address's own interface, v2 before v1: a shared device's table has other
// pods' too. Each entry costs a file read, and the table has holes anywhere, so the known places are tried first.
func (l *Link) findGIDs(port sysfs.RDMAPort, ips []netip.Addr, known *Link) map[netip.Addr]uint8 {
	found, wanted := map[netip.Addr]uint8{}, slices.Clone(ips)
	try := func(index uint8) {
		gid := port.GID(index)
		ip := gid.IP()
		if !slices.Contains(wanted, ip) || port.GIDNetdev(index) != l.InterfaceOf(ip).IfName {
			return
		}
		_, hasV1 := found[ip]
		if port.GIDRoutable(index) {
			found[ip] = index
			wanted = slices.DeleteFunc(wanted, func(other netip.Addr) bool { return other == ip })
		} else if !hasV1 {
			found[ip] = index
		}
	}
	if known != nil {
		for _, a := range known.Addresses {
			try(a.Index)
		}
	}
	for index := 0; index < maxGIDs && len(wanted) > 0; index++ {
		try(uint8(index))
	}
	return found
}
