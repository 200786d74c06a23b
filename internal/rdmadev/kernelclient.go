package rdmadev

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// From rdma_netlink.h.
const (
	getCMIDs, attrCMIDs                        = 11, 30
	attrPortSpace, attrSource, attrDestination = 32, 33, 34
	attrCMIDNumber                             = 63
)

// KernelClient is a connection that a module, such as NFS's, has made through the kernel's CM.
type KernelClient struct {
	// ID and QPN together tell it from the device's others, also from earlier ones.
	ID     uint32
	QPN    mad.QPN
	Port   uint8
	Module string
	Space  mad.PortSpace
	// IsInbound means that a listener of the kernel's has taken it.
	IsInbound     bool
	Local, Remote netip.AddrPort
}

// Service is the one that was dialled.
func (c *KernelClient) Service() mad.ServiceID {
	if c.IsInbound {
		return c.Space.Service(c.Local.Port())
	}
	return c.Space.Service(c.Remote.Port())
}

// KernelClients lists a device's. That takes no firmware command.
func KernelClients(index Index) ([]KernelClient, error) {
	var ids []KernelClient
	err := newRequest(getCMIDs, unix.NLM_F_DUMP, indexAttr(index)).ExecuteIter(unix.NETLINK_RDMA, 0, func(reply []byte) bool {
		ids = append(ids, parseKernelIDs(reply)...)
		return len(ids) <= MaxQPs
	})
	return connectionsAmong(ids), err
}

// parseKernelIDs passes over the IDs of programs.
func parseKernelIDs(reply []byte) (ids []KernelClient) {
	eachAttribute(parseAttributes(reply)[attrCMIDs], func(_ uint16, value []byte) {
		a := parseAttributes(value)
		if a.has(attrKernelName) {
			ids = append(ids, KernelClient{ID: a.number(attrCMIDNumber), QPN: mad.QPN(a.number(attrLocalQPN)), Port: uint8(a.number(attrPortIndex)),
				Module: unix.ByteSliceToString(a[attrKernelName]), Space: mad.PortSpace(a.number(attrPortSpace)),
				Local: parseSocketAddress(a[attrSource]), Remote: parseSocketAddress(a[attrDestination])})
		}
	})
	return ids
}

// connectionsAmong takes an ID without a peer for a listener.
func connectionsAmong(ids []KernelClient) (connections []KernelClient) {
	listening := map[mad.ServiceID]bool{}
	for _, id := range ids {
		if id.Remote.Port() == 0 {
			listening[id.Space.Service(id.Local.Port())] = true
		}
	}
	for _, id := range ids {
		if id.QPN != 0 && id.Remote.Port() != 0 {
			id.IsInbound = listening[id.Space.Service(id.Local.Port())]
			connections = append(connections, id)
		}
	}
	return connections
}

// parseSocketAddress is zero unless the bytes are a sockaddr_in or a sockaddr_in6.
func parseSocketAddress(b []byte) netip.AddrPort {
	var v4 struct {
		Family uint16
		Port   [2]byte
		IP     [4]byte
	}
	var v6 struct {
		_  [8]byte
		IP [16]byte
	}
	if _, err := binary.Decode(b, binary.NativeEndian, &v4); err != nil {
		return netip.AddrPort{}
	}
	port := binary.BigEndian.Uint16(v4.Port[:])
	if v4.Family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4(v4.IP), port)
	}
	if _, err := binary.Decode(b, binary.NativeEndian, &v6); err != nil || v4.Family != unix.AF_INET6 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(netip.AddrFrom16(v6.IP).Unmap(), port)
}
