package sim

import (
	"bytes"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// queuedClient is the preload library under librdmacm, with one channel, as docs/pod-protocol.md describes it.
type queuedClient struct {
	*librdmacm
	seq    uint32
	memory *podqueue.Memory
	// recoverable means that an agent may take its descriptors.
	recoverable bool
	// slot is nil until the channel is open.
	slot      *podqueue.Channel
	datagrams [][]byte
	grants    map[uint32]*grant
	// The ID numbers that are left of a block, and the block's generation.
	nextNumber, numbersLeft, numbersGeneration uint32
	// awaited is the frame that waits for its reply, and replied what follows that.
	awaited []byte
	replied func(unix.Errno, []byte)
	// eventsOf counts what the program has had. It lacks the IDs that are destroyed.
	eventsOf  map[uint32]uint32
	listeners map[uint32]bool
}

type grant struct {
	podqueue.Grant
	used bool
}

func newQueuedClient(p *program) *queuedClient {
	return &queuedClient{librdmacm: &librdmacm{program: p}, memory: &podqueue.Memory{}, recoverable: !p.world.oneIn(5),
		grants: map[uint32]*grant{}, eventsOf: map[uint32]uint32{}, listeners: map[uint32]bool{}}
}

func (c *queuedClient) queueToken() podproto.Token { return c.token + 1 }

func (c *queuedClient) share() *podqueue.Shared {
	return &podqueue.Shared{Memory: c.memory, Recoverable: c.recoverable}
}

func (c *queuedClient) hello() podproto.Hello {
	return podproto.Hello{Dialect: podproto.Queued, Token: c.queueToken(), Keeper: c.keeper()}
}

func (c *queuedClient) resume() {
	c.wake()
	if c.awaited != nil && c.slot != nil {
		c.world.reached["command repeated"]++
	}
	c.send(c.awaited)
}

func (c *queuedClient) wake() { c.send([]byte{0, 0}) }

func (c *queuedClient) wakeIfAsleep() {
	if c.memory.Asleep.Swap(0) != 0 {
		c.wake()
	}
}

// moves needs no agent.
func (c *queuedClient) moves() []func() {
	switch {
	case c.awaited != nil:
		return nil
	case c.slot == nil:
		return []func(){c.openChannel}
	case len(c.queue) > 0:
		return []func(){c.runFirst}
	case len(c.datagrams) > 0:
		return []func(){c.takeEvent}
	}
	return nil
}

func (c *queuedClient) frame(call podproto.Call, written []byte) []byte {
	c.seq++
	call.Seq, call.Channel = c.seq, c.token
	w, at := podproto.Begin(nil)
	call.Walk(&w)
	w.Array(written)
	return podproto.End(&w, at)
}

func (c *queuedClient) callAndWait(kind podproto.CallKind, written []byte, then func(unix.Errno, []byte)) {
	c.awaited, c.replied = c.frame(podproto.Call{Kind: kind}, written), then
	c.send(c.awaited)
}

func (c *queuedClient) take(frame []byte) {
	if c.awaited == nil {
		fail("replay: %v got a reply to nothing", c.program)
	}
	var response []byte
	r := codec.Reader(frame[1:])
	r.Bytes(&response)
	c.awaited = nil
	c.storeGrant(r.Buf)
	c.replied(unix.Errno(frame[0]), response)
}

func (c *queuedClient) openChannel() {
	c.callAndWait(podproto.OpenChannel, nil, func(errno unix.Errno, response []byte) {
		if errno != 0 {
			c.exit()
			return
		}
		c.slot = &c.memory.Channels[le.Uint32(response)]
	})
}

var idOffsets = map[ucmabi.Command]int{ucmabi.DestroyID: 16, ucmabi.ResolveIP: 64, ucmabi.ResolveRoute: 8, ucmabi.Connect: 280, ucmabi.Accept: 288, ucmabi.Disconnect: 8, ucmabi.Listen: 8}

func (c *queuedClient) runFirst() {
	first := c.queue[0]
	c.queue = c.queue[1:]
	cmd, id := ucma.CommandOf(first.written), uint32(0)
	if at := idOffsets[cmd]; at != 0 {
		id = le.Uint32(first.written[at:])
	}
	finish := func(errno unix.Errno, response []byte) {
		c.finish(cmd, id, errno, response)
		if first.then != nil {
			first.then(errno, response)
		}
	}
	response, allowed := c.useGrant(cmd, id, first.written)
	if !allowed {
		c.callAndWait(podproto.Run, first.written, finish)
		return
	}
	call := podproto.Call{Kind: podproto.Run}
	if cmd == ucmabi.CreateID {
		call.Argument = uint64(response)
	}
	c.enqueue(c.frame(call, first.written))
	done := func(unix.Errno, []byte) { finish(0, le.AppendUint32(nil, response)) }
	if cmd == ucmabi.DestroyID && c.isAnnounced(id) {
		c.world.reached["event withdrawn"]++
		c.callAndWait(podproto.Sync, nil, done)
		return
	}
	done(0, nil)
}

// finish checks the count that librdmacm waits to see acknowledged.
func (c *queuedClient) finish(cmd ucmabi.Command, id uint32, errno unix.Errno, response []byte) {
	switch {
	case errno != 0:
	case cmd == ucmabi.CreateID:
		c.eventsOf[le.Uint32(response)] = 0
	case cmd == ucmabi.Listen:
		c.listeners[id] = true
	case cmd == ucmabi.DestroyID:
		if reported := le.Uint32(response); reported != c.eventsOf[id] && !c.listeners[id] {
			fail("replay: %v has had %d events of %x, and is told of %d", c.program, c.eventsOf[id], id, reported)
		}
		delete(c.eventsOf, id)
		delete(c.grants, id)
	}
	if next := c.nextEvent(); next != c.slot.Taken.Load() {
		c.datagrams = slices.DeleteFunc(c.datagrams, func(d []byte) bool { return !podqueue.Reached(le.Uint32(d), next) })
		c.slot.Taken.Store(next)
	}
}

func (c *queuedClient) enqueue(frame []byte) {
	if !c.pod.agent.running {
		c.world.reached["queued without an agent"]++
	}
	tail := c.memory.Tail.Load()
	for n, b := range frame {
		c.memory.Ring[(tail+uint32(n))%podqueue.RingSize] = b
	}
	c.memory.Tail.Add(uint32(len(frame)))
	c.wakeIfAsleep()
}

func (c *queuedClient) nextEvent() uint32 { return max(c.slot.Taken.Load(), c.slot.FirstValid.Load()) }

func (c *queuedClient) isAnnounced(id uint32) bool {
	for number := c.nextEvent(); number < c.slot.Announced.Load(); number++ {
		if c.slot.IDs[number%podqueue.Window].Load() == id {
			return true
		}
	}
	return false
}

func (c *queuedClient) takeEvent() {
	datagram := c.datagrams[0]
	c.datagrams = c.datagrams[1:]
	number, event := le.Uint32(datagram), datagram[4:4+eventSize]
	if number < c.nextEvent() {
		return
	}
	if number > c.nextEvent() {
		fail("replay: %v has event %d, and has missed %d", c.program, number, c.nextEvent())
	}
	c.slot.Taken.Store(number + 1)
	c.storeGrant(datagram[4+eventSize:])
	if number+1 >= c.slot.WakeAt.Load() {
		c.wakeIfAsleep()
	}
	c.countEvent(event)
	c.event(event)
}

// countEvent leaves out requests, which count for their listeners.
func (c *queuedClient) countEvent(event []byte) {
	id := le.Uint32(event[8:])
	if ucmabi.Event(le.Uint32(event[12:])) == ucmabi.ConnectRequest {
		c.eventsOf[id] = 0
		return
	}
	if _, exists := c.eventsOf[id]; !exists {
		fail("replay: %v has an event of %x, which it has destroyed", c.program, id)
	}
	c.eventsOf[id]++
}

func (c *queuedClient) storeGrant(b []byte) {
	if len(b) == 0 {
		return
	}
	g, r := &grant{}, codec.Reader(bytes.Clone(b))
	g.Walk(&r)
	if old := c.grants[g.ID]; old != nil && g.Seq < old.Seq {
		old.Reported = g.Reported
		return
	}
	c.grants[g.ID] = g
}

// useGrant returns what the command answers, if it may be queued.
func (c *queuedClient) useGrant(cmd ucmabi.Command, id uint32, written []byte) (response uint32, allowed bool) {
	m, g := c.memory, c.grants[id]
	rulesOfClasses := m.Rules[:m.RulesUsed.Load()]
	var flags podqueue.RuleFlags
	switch {
	case cmd == ucmabi.CreateID:
		_, allowed = findRule(rulesOfClasses, podqueue.NewID, written, false)
		return c.newID(allowed)
	case g == nil:
	case g.Class == podqueue.NewID || g.Generation == m.Generation.Load():
		flags, allowed = findRule(g.Rules, podqueue.NoClass, written, g.used || g.Version != c.slot.Version.Load())
		if !allowed {
			flags, allowed = findRule(rulesOfClasses, g.Class, written, g.used)
		}
	}
	if !allowed {
		return 0, false
	}
	g.used, g.Seq = g.used || flags&podqueue.KeepsRules == 0, c.seq+1
	return g.Reported, true
}

func (c *queuedClient) newID(hasRule bool) (id uint32, allowed bool) {
	generation := c.memory.Generation.Load()
	if c.numbersLeft == 0 || c.numbersGeneration != generation {
		c.nextNumber, c.numbersLeft, c.numbersGeneration = c.memory.NextBlock.Swap(0), podqueue.Block, generation
	}
	if c.nextNumber == 0 {
		c.numbersLeft = 0
	}
	if !hasRule || c.numbersLeft == 0 {
		return 0, false
	}
	id = c.nextNumber
	c.nextNumber++
	c.numbersLeft--
	c.grants[id] = &grant{Grant: podqueue.Grant{ID: id, Seq: c.seq + 1, Class: podqueue.NewID}}
	c.world.reached["ID made by the library"]++
	return id, true
}

func findRule(rules []byte, class podqueue.Class, written []byte, mustLast bool) (flags podqueue.RuleFlags, found bool) {
	for len(rules) > 0 {
		command, flags, size := rules[0], podqueue.RuleFlags(rules[1]), 4*int(le.Uint16(rules[2:]))
		allows := command == written[0] && flags&podqueue.MaxClass.Flags() == class.Flags() && (!mustLast || flags&podqueue.Lasting != 0)
		for condition := range slices.Chunk(rules[4:4+size], 4) {
			at := int(le.Uint16(condition))
			allows = allows && at < len(written) && condition[2] <= written[at] && written[at] <= condition[3]
		}
		if allows {
			return flags, true
		}
		rules = rules[4+size:]
	}
	return 0, false
}
