package netns

import (
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// TakeLink moves a link of the calling thread's namespace here, and names it.
// One request does both, so neither name has to be free on the other side.
func (ns *NS) TakeLink(link netlink.Link, name string) error {
	if err := FreeName(link, name); err != nil {
		return err
	}
	return ns.control(func(fd int) error {
		req := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
		msg := nl.NewIfInfomsg(unix.AF_UNSPEC)
		msg.Index = int32(link.Attrs().Index)
		req.AddData(msg)
		req.AddData(nl.NewRtAttr(unix.IFLA_NET_NS_FD, nl.Uint32Attr(uint32(fd))))
		req.AddData(nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)))
		_, err := req.Execute(unix.NETLINK_ROUTE, 0)
		return err
	})
}

// FreeName drops a link's alternative name if it stands in the way of a rename.
func FreeName(link netlink.Link, name string) error {
	if slices.Contains(link.Attrs().AltNames, name) {
		return netlink.LinkDelAltName(link, name)
	}
	return nil
}

// TakeRDMAByIndex moves an RDMA device of the calling thread's namespace here. udev may rename it meanwhile.
func (ns *NS) TakeRDMAByIndex(index uint32) error {
	link := &netlink.RdmaLink{Attrs: netlink.RdmaLinkAttrs{Index: index}}
	return ns.control(func(fd int) error { return netlink.RdmaLinkSetNsFd(link, uint32(fd)) })
}

// ExclusiveRDMA reports whether each RDMA device belongs to one namespace. In
// the other mode, shared, every namespace sees them all.
func ExclusiveRDMA() (bool, error) {
	mode, err := netlink.RdmaSystemGetNetnsMode()
	return mode == "exclusive", err
}

// NumberFor is the number by which this namespace's interfaces name another, or negative if they never have.
func (ns *NS) NumberFor(other *NS) (number int, err error) {
	err = ns.Do(func() error {
		return other.control(func(fd int) (err error) {
			number, err = netlink.GetNetNsIdByFd(fd)
			return err
		})
	})
	return number, err
}
