package resolver

import (
	"net"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// kernelTable builds its own requests, since the library can only list the whole table.
type kernelTable struct{ socket *nl.NetlinkSocket }

func openKernelTable(ns *netns.NS) (neighbourTable, error) {
	var t kernelTable
	err := ns.Do(func() (err error) {
		t.socket, err = nl.Subscribe(unix.NETLINK_ROUTE)
		return err
	})
	return t, err
}

func (t kernelTable) request(kind, flags int, hop gsi.Hop, entryFlags uint8) ([][]byte, error) {
	ip := hop.Next.AsSlice()
	r := nl.NewNetlinkRequest(kind, flags)
	r.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: t.socket, Seq: r.Seq}}
	r.AddData(&netlink.Ndmsg{Family: uint8(nl.GetIPFamily(ip)), Index: uint32(hop.IfIndex), Flags: entryFlags})
	r.AddData(nl.NewRtAttr(netlink.NDA_DST, ip))
	return r.Execute(unix.NETLINK_ROUTE, 0)
}

func (t kernelTable) Get(hop gsi.Hop) (entryState, net.HardwareAddr) {
	const usable = netlink.NUD_PERMANENT | netlink.NUD_NOARP | netlink.NUD_REACHABLE | netlink.NUD_PROBE | netlink.NUD_STALE | netlink.NUD_DELAY
	answers, err := t.request(unix.RTM_GETNEIGH, 0, hop, 0)
	if err != nil || len(answers) == 0 {
		return absent, nil
	}
	switch entry, err := netlink.NeighDeserialize(answers[0]); {
	case err != nil:
	case entry.State&usable != 0:
		return valid, entry.HardwareAddr
	case entry.State&netlink.NUD_INCOMPLETE != 0:
		return incomplete, nil
	}
	return absent, nil
}

func (t kernelTable) Ask(hop gsi.Hop) error {
	_, err := t.request(unix.RTM_NEWNEIGH, unix.NLM_F_CREATE|unix.NLM_F_REPLACE|unix.NLM_F_ACK, hop, netlink.NTF_USE)
	return err
}

func (t kernelTable) Delete(hop gsi.Hop) {
	_, _ = t.request(unix.RTM_DELNEIGH, unix.NLM_F_ACK, hop, 0) // it may be gone already
}

func (t kernelTable) Close() { t.socket.Close() }
