package system

import (
	"encoding/binary"
	"net/netip"
	"regexp"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// askAbout has the two queries that librdmacm makes after a bind. The library answers them if it can.
func askAbout(id uint32) [][]byte {
	const query, address, gid, room = 19, 0, 2, 280
	return [][]byte{Command(query, 16, room, map[int]uint32{8: id, 12: address}), Command(query, 16, room, map[int]uint32{8: id, 12: gid})}
}

// The library binds most IDs of a burst by itself. It must say of each just what an agent would.
func TestBurstOfBinds(t *testing.T) {
	t.Parallel()
	const count, portAt = 600, 18
	p := newPair(t, "--log-level", "debug")
	AwaitAddresses(t, p.a.NS)
	c, other := Must(OpenChannel(t, p.a))(t), Must(OpenChannel(t, p.a))(t)
	addresses := []netip.Addr{netip.MustParseAddr(ipA), netip.IPv4Unspecified()}
	ids := c.CreateIDs(t, count)
	var commands, queries [][]byte
	for i, id := range ids {
		commands = append(commands, BindID(id, netip.AddrPortFrom(addresses[i/100%2], 0)))
		commands = append(commands, askAbout(id)...)
		queries = append(queries, askAbout(id)...)
	}
	told := c.Run(t, commands...)
	Eventually(t, "a bind has been queued", func() bool {
		return regexp.MustCompile(`"BIND_IP","seq":\d+,"queued":true`).MatchString(p.a.Node.Log())
	})

	// The next agent takes every grant back, and so answers by itself.
	p.a.Node.Stop(syscall.SIGKILL)
	OK(t, p.a.Node.Start())
	truth := c.Run(t, queries...)
	latecomer, taken := other.CreateIDs(t, 1)[0], map[uint16]bool{}
	for i := range ids {
		Equal(t, "the bind", told[3*i].Errno, 0)
		Equal(t, "the library's answers", told[3*i+1:3*i+3], truth[2*i:2*i+2])
		port := binary.BigEndian.Uint16(truth[2*i].Response[portAt:])
		taken[port] = true
		refusal := []unix.Errno{unix.EADDRINUSE, unix.EADDRNOTAVAIL}[i/100%2]
		Equal(t, "another's bind to its port", other.Run(t, BindID(latecomer, netip.AddrPortFrom(addresses[0], port)))[0].Errno, refusal)
	}
	Equal(t, "the different ports", len(taken), count)
}
