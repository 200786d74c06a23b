package sim

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const eventSize = 336

// librdmacm turns a program's calls into commands, and the events that it is given into the program's.
type librdmacm struct {
	*program
	// queue has the commands that the program waits in.
	queue []command
}

type command struct {
	written []byte
	then    func(errno unix.Errno, response []byte)
}

func (c *librdmacm) run(written []byte, then func(unix.Errno, []byte)) {
	c.queue = append(c.queue, command{written, then})
}

func (c *librdmacm) event(b []byte) {
	const privateAt = 28
	id, kind := uint64(le.Uint32(b[8:])), ucmabi.Event(le.Uint32(b[12:]))
	e := c.endNamed(id)
	switch {
	case kind == ucmabi.ConnectRequest:
		c.requested(id, b[privateAt:])
	case e == nil || kind == ucmabi.AddrChange:
	case kind == ucmabi.AddrResolved:
		c.step(e, harness.ResolveRoute(uint32(id)), nil)
	case kind == ucmabi.RouteResolved:
		const sizeAt, validAt = 264, 268
		e.move("route resolved", opening, asking)
		c.step(e, harness.Command(uint32(ucmabi.Connect), 288, 0, map[int]uint32{0: uint32(e.qpn()), 8: e.connection.tag, sizeAt: 4, validAt: 1 << 24, 272: uint32(id)}), nil)
	case kind == ucmabi.ConnectResponse:
		c.replied(e)
	case kind == ucmabi.Established:
		c.cameUp(e)
	default:
		c.ended(e, fmt.Sprint("event ", kind))
	}
}

// step runs a command whose failure is the end.
func (c *librdmacm) step(e *end, written []byte, then func()) {
	c.run(written, func(errno unix.Errno, _ []byte) {
		if errno != 0 {
			c.drop(e)
		} else if then != nil && !e.destroyed {
			then()
		}
	})
}

func (c *librdmacm) create(e *end, then func(id uint32)) {
	c.run(harness.CreateID(), func(errno unix.Errno, response []byte) {
		if errno != 0 {
			c.drop(e)
			return
		}
		e.name = uint64(le.Uint32(response))
		then(uint32(e.name))
	})
}

func (c *librdmacm) listen(e *end, port uint16) {
	c.create(e, func(id uint32) {
		c.step(e, harness.BindID(id, netip.AddrPortFrom(netip.IPv4Unspecified(), port)), func() {
			c.step(e, harness.Command(uint32(ucmabi.Listen), 8, 0, map[int]uint32{0: id}), func() { e.phase = listening })
		})
	})
}

func (c *librdmacm) dial(e *end) {
	c.create(e, func(id uint32) {
		c.step(e, harness.ResolveID(id, netip.AddrPortFrom(e.connection.address(), e.connection.port)), nil)
	})
}

func (c *librdmacm) accept(e *end) {
	const validAt, idAt = 276, 280
	if e == e.connection.ends[0] {
		// The kernel's CM has no event for this side's coming up.
		c.step(e, harness.Command(uint32(ucmabi.Accept), 296, 0, map[int]uint32{idAt: uint32(e.name)}), func() {
			if e.phase == answering {
				c.cameUp(e)
			}
		})
		return
	}
	c.step(e, harness.Command(uint32(ucmabi.Accept), 296, 0, map[int]uint32{0: 1, 8: uint32(e.qpn()), validAt: 1 << 24, idAt: uint32(e.name)}), nil)
}

func (c *librdmacm) disconnect(e *end) {
	c.run(harness.Command(uint32(ucmabi.Disconnect), 4, 0, map[int]uint32{0: uint32(e.name)}), nil)
}

func (c *librdmacm) destroy(e *end) {
	c.run(harness.DestroyID(uint32(e.name)), func(errno unix.Errno, _ []byte) {
		if errno != 0 {
			fail("replay: %v cannot destroy %x: %v", c.program, e.name, errno)
		}
	})
}
