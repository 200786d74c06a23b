package sim

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

var le = binary.LittleEndian

// socket is a stream between a program and its agent.
type socket struct {
	id                pod.ConnID
	toAgent, toClient []byte
	// closed is the program's doing, and hungUp the agent's.
	closed, hungUp bool
	greeted, full  bool
}

// connection is an attempt, as its two programs see it. Its tag travels as private data.
type connection struct {
	tag  uint32
	from *simPod
	// to is nil for the kernel peer.
	to   *simPod
	port uint16
	// ends are the active and the passive one.
	ends [2]*end
	// mayEnd means that something has happened that can end it.
	mayEnd bool
	// leftForAgent means that a REQ of it has been on the wire in the private class version.
	leftForAgent bool
	// requestID is that REQ's. disowned means that an agent has said that its address is not one of its pods'.
	requestID mad.CommID
	disowned  bool
	// refusedByKernel means that a kernel has answered one of its REQs with a REJ.
	refusedByKernel bool
	// wireMayRepeat means that the wire has lost one of its REQs, or has brought one after the
	// sender had stopped asking, or one that crossed a refusal. Any CM can then take a copy for a new request.
	wireMayRepeat bool
}

func (c *connection) address() netip.Addr {
	if c.to == nil {
		return kernelIP
	}
	return c.to.ip
}

func (c *connection) isDenied() bool {
	return c.port == c.from.agent.deniedPort || c.to != nil && c.port == c.to.agent.deniedPort
}

// isProtected reports a connection that both programs have seen come up, and that nothing should end.
func (c *connection) isProtected() bool {
	return !c.mayEnd && !slices.ContainsFunc(c.ends[:], func(e *end) bool { return e == nil || e.phase != established })
}

type phase string

const (
	opening     phase = "opening"
	listening   phase = "listening"
	asking      phase = "asking"
	answering   phase = "answering"
	established phase = "established"
	over        phase = "over"
)

// end is a listener, or one end of a connection.
type end struct {
	program *program
	number  int
	// adds is its pod's at the time.
	adds int
	// name is the agent's: a handle, or a librdmacm ID. It is zero until the agent has given one.
	name       uint64
	connection *connection
	phase      phase
	destroyed  bool
}

// qpn is one that no other end has.
func (e *end) qpn() mad.QPN { return mad.QPN(e.number + 2) }

// protocol is how a program speaks to its agent.
type protocol interface {
	hello() podproto.Hello
	// resume follows the agent's greeting.
	resume()
	take(frame []byte)
	// moves lists what the library would do of its own accord.
	moves() []func()

	listen(e *end, port uint16)
	dial(e *end)
	// accept answers a request, or on the active side a reply.
	accept(e *end)
	disconnect(e *end)
	destroy(e *end)
}

// program is a process with one session.
type program struct {
	world *world
	pod   *simPod
	token podproto.Token
	kind  string
	protocol
	// library is the protocol, if that is the queued one.
	library *queuedClient
	// socket is nil while it has none. greeted means that the agent has taken its hello, and known that one ever has.
	socket         *socket
	greeted, known bool
	ends           []*end
	// owed is what it will do about the events that it has had, when it gets round to it.
	owed []func()
}

func (p *program) String() string {
	return fmt.Sprintf("%v's %s program %x", p.pod, p.kind, uint16(p.token))
}

// keeper is a Go client's event socket, or the library's socket for that purpose.
func (p *program) keeper() kernelcm.Keeper {
	if p.library != nil {
		return p.token + 2
	}
	return p.token
}

func (w *world) useProgram() {
	if len(w.programs) < 3 || len(w.programs) < 12 && w.oneIn(6) {
		w.startProgram()
		return
	}
	p := pick(w, w.programs)
	switch roll := w.dice.IntN(40); {
	case roll == 0:
		p.exit()
	case roll < 3:
		p.listen(p.newEnd(nil), pick(w, []uint16{1, 2}))
	case roll < 10 && len(p.ends) > 0:
		p.hangUp(pick(w, p.ends))
	case roll < 12:
		p.dialInBurst()
	default:
		p.dialSomeone()
	}
}

func (w *world) startProgram() {
	p := &program{world: w, pod: pick(w, w.pods), token: podproto.Token(w.dice.Uint64())}
	if w.oneIn(2) {
		p.kind, p.protocol = "native", &nativeClient{program: p}
	} else {
		p.library = newQueuedClient(p)
		p.kind, p.protocol = "queued", p.library
	}
	w.programs = append(w.programs, p)
	w.note("%v starts", p)
	p.listen(p.newEnd(nil), pick(w, []uint16{1, 1, 2}))
}

func (p *program) newEnd(c *connection) *end {
	p.world.lastEnd++
	e := &end{program: p, number: p.world.lastEnd, adds: p.pod.adds, connection: c, phase: opening}
	p.ends = append(p.ends, e)
	return e
}

func (p *program) endNamed(name uint64) *end {
	if i := slices.IndexFunc(p.ends, func(e *end) bool { return e.name == name }); i >= 0 {
		return p.ends[i]
	}
	return nil
}

func (p *program) dialSomeone() {
	to := pick(p.world, p.world.programs).pod
	if p.world.oneIn(10) {
		to = nil
	}
	p.dialAt(to)
}

// dialInBurst has one peer sent enough messages for a tunnel.
func (p *program) dialInBurst() {
	to := pick(p.world, p.world.programs).pod
	for range 12 {
		p.dialAt(to)
	}
}

func (p *program) dialAt(to *simPod) {
	w := p.world
	c := &connection{tag: uint32(len(w.connections) + 1), from: p.pod, to: to, port: pick(w, []uint16{1, 1, 2})}
	c.mayEnd = c.isDenied() || !c.from.isAttached() || c.to != nil && !c.to.isAttached()
	c.ends[0] = p.newEnd(c)
	w.connections = append(w.connections, c)
	w.note("%v dials %v:%d, with tag %d", p, c.address(), c.port, c.tag)
	p.dial(c.ends[0])
}

func (p *simPod) isAttached() bool { return p.attachment != nil && p.link != gone }

func (p *program) hangUp(e *end) {
	if e.name == 0 {
		return
	}
	if e.connection != nil {
		e.connection.mayEnd = true
	}
	if e.phase == established && p.world.oneIn(2) {
		p.disconnect(e)
	} else {
		p.drop(e)
	}
}

// drop has the agent destroy what it has for an end.
func (p *program) drop(e *end) {
	e.phase = over
	if e.connection != nil {
		e.connection.mayEnd = true
	}
	if e.name != 0 && !e.destroyed {
		p.world.note("%v destroys %x", p, e.name)
		p.destroy(e)
	}
	e.destroyed = true
	p.ends = slices.DeleteFunc(p.ends, func(other *end) bool { return other == e })
}

func (p *program) exit() {
	p.world.note("%v exits", p)
	for _, e := range p.ends {
		e.phase = over
		if e.connection != nil {
			e.connection.mayEnd = true
		}
	}
	if p.socket != nil {
		p.socket.closed = true
	}
	p.world.programs = slices.DeleteFunc(p.world.programs, func(other *program) bool { return other == p })
	p.pod.closeUnkept()
}

func (p *program) moves() (all []func()) {
	s := p.socket
	switch {
	case s == nil && p.pod.core != nil && !p.pod.agent.stalled:
		all = append(all, p.connect)
	case s == nil:
	case hasFrame(s.toClient):
		all = append(all, p.read)
	case s.hungUp:
		all = append(all, func() { p.socket, p.greeted = nil, false })
	}
	if len(p.owed) > 0 {
		all = append(all, func() {
			first := p.owed[0]
			p.owed = p.owed[1:]
			first()
		})
	}
	if p.greeted || p.library != nil {
		all = append(all, p.protocol.moves()...)
	}
	return all
}

func hasFrame(stream []byte) bool { return len(stream) >= 2 && len(stream) >= 2+int(le.Uint16(stream)) }

func (p *program) connect() {
	p.pod.lastConn++
	p.socket = &socket{id: p.pod.lastConn}
	p.pod.sockets = append(p.pod.sockets, p.socket)
	hello := p.hello()
	hello.Version, hello.Token, hello.Resume = podproto.Version, cmp.Or(hello.Token, p.token), p.known
	w, at := podproto.Begin(nil)
	hello.Walk(&w)
	p.socket.toAgent = podproto.End(&w, at)
	inputs := []pod.Input{pod.Connected{Conn: p.socket.id, Process: nodeapi.Process{PID: 1}}}
	if p.library != nil {
		inputs = append(inputs, pod.Offered{Conn: p.socket.id, Shared: p.library.share()})
	}
	p.pod.step(inputs...)
}

// send loses the frame if there is no socket. The protocol must see to that.
func (p *program) send(frame []byte) {
	if p.greeted {
		p.socket.toAgent = append(p.socket.toAgent, frame...)
	}
}

func (p *program) read() {
	s := p.socket
	size := 2 + int(le.Uint16(s.toClient))
	frame := s.toClient[2:size]
	s.toClient = s.toClient[size:]
	if p.greeted {
		p.take(frame)
		return
	}
	var refusal podproto.Failure
	r := codec.Reader(frame)
	refusal.Walk(&r)
	if refusal.Err() == nil {
		p.greeted, p.known = true, true
		p.resume()
		return
	}
	// The library starts again with a new queue if it has no channel yet.
	hadSession := p.known && (p.library == nil || p.library.slot != nil)
	if hadSession && errors.Is(refusal.Err(), cm.ErrStaleHandle) {
		fail("replay: %v has lost its session", p)
	}
	p.exit()
}

// The rest is what a program does with events, whatever its protocol.

func (e *end) move(event string, from, to phase) {
	e.program.world.note("%v: %s on %x", e.program, event, e.name)
	if e.phase != from {
		fail("replay: %v has had %s on %x, which was %s", e.program, event, e.name, e.phase)
	}
	e.phase = to
}

func (p *program) owe(e *end, f func(*end)) {
	p.owed = append(p.owed, func() {
		if !e.destroyed {
			f(e)
		}
	})
}

func (p *program) requested(name uint64, private []byte) {
	c := p.world.connections[le.Uint32(private)-1]
	if c.to != p.pod || c.from.pkey != p.pod.pkey {
		fail("isolation: %v got the request with tag %d, from %v to %v", p, c.tag, c.from, c.to)
	}
	if p.endNamed(name) != nil {
		fail("replay: %v has had the request for %x twice", p, name)
	}
	e := p.newEnd(c)
	e.name = name
	e.move("request", opening, answering)
	if c.ends[1] != nil && !c.wireMayRepeat && c.ends[1].program.pod.adds == c.ends[1].adds {
		fail("one request: %v has had a second request with tag %d", p, c.tag)
	}
	c.mayEnd = c.mayEnd || c.ends[1] != nil
	c.ends[1] = e
	p.owe(e, p.accept)
}

func (p *program) replied(e *end) {
	e.move("reply", asking, answering)
	p.owe(e, p.accept)
}

func (p *program) cameUp(e *end) {
	e.move("established", answering, established)
	reached, c := p.world.reached, e.connection
	reached[p.kind+" up"]++
	if p.pod.kernel != nil && p.pod.kernel.hasQP(e.qpn()) {
		if e == c.ends[0] {
			reached["dialled through the kernel"]++
		} else {
			reached["accepted through the kernel"]++
		}
	}
	switch {
	case c.to == nil:
		reached["up with a kernel"]++
	case p.world.infiniBand:
		reached["up on InfiniBand"]++
	case c.from.udp && !c.to.udp && !c.to.agent.standard:
		reached["up after a kernel's refusal"]++
	}
}

// ended takes an end's last event. A second one can follow only while the program has yet to destroy it.
func (p *program) ended(e *end, why string) {
	p.world.note("%v: %s on %x", p, why, e.name)
	if c := e.connection; c != nil && c.isProtected() {
		fail("loss: %v has had %s for tag %d, which nothing should have ended", p, why, c.tag)
	} else if c != nil {
		c.mayEnd = true
		if c.isDenied() && e.phase == established {
			p.world.reached["ended by policy"]++
		}
	}
	e.phase = over
	p.owe(e, p.drop)
}
