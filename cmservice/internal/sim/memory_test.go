package sim

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// words are those of the memory that either side reads.
func (c *queuedClient) words() []*atomic.Uint32 {
	m, s := c.memory, c.slot
	return []*atomic.Uint32{&m.Tail, &m.Head, &m.Generation, &m.RulesVersion, &m.RulesUsed, &m.Asleep, &m.NextBlock,
		&s.Taken, &s.Version, &s.Announced, &s.Sending, &s.Sent, &s.FirstValid, &s.Repeated, &s.WakeAt, &s.Destroying}
}

// startBusyLibrary returns a program with a listener, connections to that, and events that it has not taken.
func startBusyLibrary(w *world) *queuedClient {
	w.healthy = true
	for _, a := range w.agents {
		a.podEndpoints = 4096
		a.start()
	}
	p := &program{world: w, pod: w.pods[0], token: 1, kind: "queued"}
	p.library = newQueuedClient(p)
	p.protocol, p.library.recoverable = p.library, true
	w.programs = append(w.programs, p)
	p.listen(p.newEnd(nil), 1)
	dial := func() {
		c := &connection{tag: uint32(len(w.connections) + 1), from: p.pod, to: p.pod, port: 1}
		c.ends[0] = p.newEnd(c)
		w.connections = append(w.connections, c)
		p.dial(c.ends[0])
	}
	for range 3 {
		dial()
		w.settle(0)
	}
	for range 3 {
		dial()
	}
	for len(p.library.datagrams) == 0 {
		pick(w, w.moves())()
	}
	return p.library
}

// Whatever a pod writes to its memory, the agent's journal stays exact, and nothing is left when the program exits.
//
// Each five bytes of script are a step. It queues the next bytes of ring, as they are or
// behind a call's header, or adds to a word of the memory, or restarts the agent.
func FuzzSharedMemory(f *testing.F) {
	const queueBytes, queueCall, restart, firstWord = 0, 1, 2, 3
	honest := startBusyLibrary(newWorld(1, map[string]int{}))
	if len(honest.datagrams) == 0 || honest.pod.core.View().Endpoints < 7 {
		f.Fatalf("the program has %d events and %d endpoints", len(honest.datagrams), honest.pod.core.View().Endpoints)
	}
	used := honest.memory.Ring[:honest.memory.Tail.Load()]
	f.Add(le.AppendUint32([]byte{queueBytes}, uint32(len(used))), used)
	f.Add([]byte{queueCall, 24, 0, byte(podproto.Run), 0, restart, 0, 0, 0, 0}, []byte{1, 0, 0, 0, 16, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0})
	f.Add([]byte{queueCall, 0, 0, byte(podproto.CloseChannel), 0}, []byte{})
	for word := range byte(len(honest.words())) {
		for _, amount := range []uint32{1, podqueue.RingSize, 1 << 30, 1<<32 - 1} {
			f.Add(append(le.AppendUint32([]byte{firstWord + word}, amount), restart, 0, 0, 0, 0), []byte{})
		}
	}

	f.Fuzz(func(_ *testing.T, script, ring []byte) {
		const stepSize, maxSteps = 5, 64
		w := newWorld(1, map[string]int{})
		c := startBusyLibrary(w)
		p, words := c.pod, c.words()
		// The program makes no more sense of what it is sent.
		c.greeted = false
		next := func(size uint16) (part []byte) {
			end := min(int(size), len(ring))
			part, ring = ring[:end], ring[end:]
			return part
		}
		for step := range slices.Chunk(script[:min(len(script)/stepSize, maxSteps)*stepSize], stepSize) {
			switch kind := int(step[0]) % (firstWord + len(words)); kind {
			case queueBytes:
				c.enqueue(next(le.Uint16(step[1:])))
			case queueCall:
				c.enqueue(c.frame(podproto.Call{Kind: podproto.CallKind(step[3]), Argument: uint64(step[4])}, next(le.Uint16(step[1:])%1024)))
			case restart:
				p.agent.die()
				p.agent.start()
				c.socket = nil
			default:
				words[kind-firstWord].Add(le.Uint32(step[1:]))
			}
			c.wakeAgent()
			w.wire = nil
			w.check()
		}
		c.exit()
		w.settle(2 * time.Minute)
		for _, p := range w.pods {
			p.delete()
		}
		w.settle(2 * time.Minute)
		w.checkEmpty()
	})
}

// wakeAgent has the agent read the memory at once.
func (c *queuedClient) wakeAgent() {
	if c.socket == nil || c.socket.hungUp {
		c.connect()
	}
	c.socket.toAgent = append(c.socket.toAgent, 0, 0)
	for len(c.socket.toAgent) > 0 && !c.socket.hungUp {
		c.pod.read(c.socket)
	}
}
