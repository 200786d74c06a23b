package sim

import (
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const eventSize = 336

// rdmacmClient is librdmacm and the preload library, as docs/pod-protocol.md describes them.
type rdmacmClient struct {
	*program
	prefetch   bool
	seq, taken uint32
	// queue has the commands that the program waits in; the first has number seq if numbered.
	queue    []command
	numbered bool
	// inFlight means that a frame awaits its reply, which is a resync's while resyncing.
	inFlight, resyncing bool
}

type command struct {
	written []byte
	then    func(errno unix.Errno, response []byte)
}

func (*rdmacmClient) hello() podproto.Hello {
	return podproto.Hello{Dialect: podproto.Commands, Position: 1}
}

func (c *rdmacmClient) resume() {
	if c.numbered {
		c.world.reached["command repeated"]++
	}
	c.resync()
}

func (c *rdmacmClient) resync() {
	c.signals, c.resyncing = 0, true
	c.write(nil)
}

func (c *rdmacmClient) write(written []byte) {
	w, at := podproto.Begin(nil)
	(&podproto.Command{Seq: c.seq, Taken: c.taken, Prefetch: c.prefetch}).Walk(&w)
	w.Array(written)
	c.inFlight = true
	c.send(podproto.End(&w, at))
}

// moves asks for an event only while the event socket is readable, so a lost signal shows.
func (c *rdmacmClient) moves() []func() {
	switch {
	case c.inFlight:
		return nil
	case len(c.queue) > 0:
		return []func(){c.sendFirst}
	case c.signals > 0:
		return []func(){c.getEvent}
	}
	return nil
}

func (c *rdmacmClient) sendFirst() {
	if !c.numbered {
		c.seq++
		c.numbered = true
	}
	c.write(c.queue[0].written)
}

func (c *rdmacmClient) run(written []byte, then func(unix.Errno, []byte)) {
	c.queue = append(c.queue, command{written, then})
}

func (c *rdmacmClient) getEvent() {
	c.run(harness.GetEvent(), func(errno unix.Errno, event []byte) {
		if errno == 0 {
			c.event(event)
		} else {
			c.resync()
		}
	})
}

func (c *rdmacmClient) take(frame []byte) {
	if len(frame) == 0 {
		return // it keeps no answers to be told about
	}
	var response, events []byte
	errno, removeSignal, refetch := unix.Errno(frame[0]), frame[2] != 0, frame[3] != 0
	r := codec.Reader(frame[8:])
	r.Bytes(&response)
	r.Bytes(&events)
	if !c.inFlight {
		fail("replay: %v got a reply to nothing", c.program)
	}
	c.inFlight = false
	if removeSignal {
		c.signals = max(c.signals-1, 0)
	}
	if c.resyncing {
		c.resyncing = false
		return
	}
	first := c.queue[0]
	c.queue, c.numbered = c.queue[1:], false
	if first.then != nil {
		first.then(errno, response)
	}
	for event := range slices.Chunk(events, eventSize) {
		c.taken++
		c.event(event)
	}
	if refetch && !c.inFlight {
		c.resync()
	}
}

func (c *rdmacmClient) event(b []byte) {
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
func (c *rdmacmClient) step(e *end, written []byte, then func()) {
	c.run(written, func(errno unix.Errno, _ []byte) {
		if errno != 0 {
			c.drop(e)
		} else if then != nil && !e.destroyed {
			then()
		}
	})
}

func (c *rdmacmClient) create(e *end, then func(id uint32)) {
	c.run(harness.CreateID(), func(errno unix.Errno, response []byte) {
		if errno != 0 {
			c.drop(e)
			return
		}
		e.name = uint64(le.Uint32(response))
		then(uint32(e.name))
	})
}

func (c *rdmacmClient) listen(e *end, port uint16) {
	c.create(e, func(id uint32) {
		c.step(e, harness.BindID(id, netip.AddrPortFrom(netip.IPv4Unspecified(), port)), func() {
			c.step(e, harness.Command(uint32(ucmabi.Listen), 8, 0, map[int]uint32{0: id}), func() { e.phase = listening })
		})
	})
}

func (c *rdmacmClient) dial(e *end) {
	c.create(e, func(id uint32) {
		c.step(e, harness.ResolveID(id, netip.AddrPortFrom(e.connection.address(), e.connection.port)), nil)
	})
}

func (c *rdmacmClient) accept(e *end) {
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

func (c *rdmacmClient) disconnect(e *end) {
	c.run(harness.Command(uint32(ucmabi.Disconnect), 4, 0, map[int]uint32{0: uint32(e.name)}), nil)
}

func (c *rdmacmClient) destroy(e *end) {
	c.run(harness.DestroyID(uint32(e.name)), func(errno unix.Errno, _ []byte) {
		if errno != 0 {
			fail("replay: %v cannot destroy %x: %v", c.program, e.name, errno)
		}
	})
}
