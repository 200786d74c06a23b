package cep

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

var (
	histories = flag.Int("histories", 10_000, "how many histories TestSimulation runs")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first history")
)

// TestSimulation runs random histories on a faulty network; see simcheck_test.go
// for what must hold after every step.
func TestSimulation(t *testing.T) {
	var (
		wg       sync.WaitGroup
		next     atomic.Uint64
		reached  atomic.Uint32
		failures sync.Once
	)
	for range runtime.GOMAXPROCS(0) {
		wg.Go(func() {
			for i := next.Add(1) - 1; i < uint64(*histories) && !t.Failed(); i = next.Add(1) - 1 {
				seed := *firstSeed + i
				steps := stepsOf(seed)
				w := replay(seed, steps, false)
				reached.Or(w.reached)
				if w.failure != "" {
					failures.Do(func() {
						w = replay(seed, shrink(seed, steps, w.failure), true)
						t.Errorf("seed %d (rerun with -seed %d -histories 1): %s\n%s", seed, seed, w.failure, w.ladder)
					})
				}
			}
		})
	}
	wg.Wait()
	for s := range cm.State(cm.NumStates) {
		if *histories >= 10_000 && !t.Failed() && reached.Load()&(1<<s) == 0 {
			t.Errorf("no history reached %v", s)
		}
	}
}

// A step is only a seed, which means something in any world, so steps can be
// taken out of a history and the rest still runs.
func stepsOf(seed uint64) []uint64 {
	r := rand.New(rand.NewPCG(seed, 2))
	steps := make([]uint64, 40+r.IntN(120))
	for i := range steps {
		steps[i] = r.Uint64()
	}
	return steps
}

func shrink(seed uint64, steps []uint64, failure string) []uint64 {
	check, _, _ := strings.Cut(failure, ":")
	for size := len(steps); size > 0; size /= 2 {
		for at := len(steps) - size; at >= 0; at-- {
			fewer := slices.Delete(slices.Clone(steps), at, min(at+size, len(steps)))
			if strings.HasPrefix(replay(seed, fewer, false).failure, check) {
				steps = fewer
			}
		}
	}
	return steps
}

type world struct {
	*fabric
	dice      *rand.Rand
	consumers []*consumer
	claims    []*claim
	// removed holds the ports that can come back.
	removed map[*node][]Port
	reached uint32
	failure string
	ladder  *strings.Builder
}

func replay(seed uint64, steps []uint64, record bool) *world {
	source := rand.NewPCG(seed, 3)
	w := &world{fabric: newFabric(seed), dice: rand.New(source), removed: map[*node][]Port{}}
	if record {
		w.ladder = &strings.Builder{}
	}
	cfg := DefaultConfig()
	cfg.ResponseTimeout, cfg.REQRetries, cfg.SIDRTimeout = 16, 3, time.Second
	cfg.Window, cfg.RetryFloor = w.dice.IntN(3), time.Duration(w.dice.IntN(2))*50*time.Millisecond
	w.add(cfg, 0x8001, 0x8001)
	w.add(cfg, 0x8001, 0x0001)
	w.add(cfg, 0x0001, 0x8002)
	inquires := seed%2 == 0
	for _, n := range w.nodes {
		for i := range n.ports {
			n.ports[i].AgentsUseStandard = inquires
			_ = n.m.SetPort(n.ports[i])
		}
		w.call(w.create(n), callListen)
	}
	w.call(w.create(w.nodes[1]), callRegister)
	for _, step := range steps {
		source.Seed(step, 4)
		w.step()
		if w.check(); w.failure != "" {
			return w
		}
	}
	w.quiesce()
	return w
}

func (w *world) note(format string, args ...any) {
	if w.ladder != nil {
		fmt.Fprintf(w.ladder, "%8v  "+format+"\n", append([]any{time.Duration(w.now).Round(time.Millisecond)}, args...)...)
	}
}

func pick[T any](w *world, from []T) T { return from[w.dice.IntN(len(from))] }

func (w *world) step() {
	n := pick(w, w.nodes)
	switch roll := w.dice.IntN(200); {
	case roll < 90 && len(w.flight) > 0:
		w.network()
	case roll < 105:
		w.call(w.create(n), pick(w, []input{callConnect, callConnect, callConnect, callConnect, callQuery, callListen}))
	case roll < 175 && len(w.consumers) > 0:
		w.consume()
	case roll < 195:
		w.pass(time.Duration(w.dice.Int64N(int64(pick(w, []time.Duration{1, 1, 30, 60, 400, 2000}) * time.Millisecond))))
	case roll < 197:
		w.note("%s restarts", n.name)
		if err := w.boot(n); err != nil {
			w.fail("restart: %v", err)
		}
	case roll < 198:
		w.crash(n)
	default:
		w.togglePort(n)
	}
}

func (w *world) network() {
	i := w.dice.IntN(min(len(w.flight), 4))
	p, fate := w.flight[i], w.dice.IntN(20)
	if fate > 2 {
		w.flight = slices.Delete(w.flight, i, i+1)
	}
	switch fate {
	case 0:
		w.forge(p)
	case 3, 4:
		w.note("%s -x %v  %v", p.from.name, p.Path.RemoteGID, p.MAD.Attr())
	default:
		w.deliver(&p)
	}
}

func (w *world) deliver(p *packet) {
	if w.ladder != nil {
		w.note("%s -> %v  %v", p.from.name, p.Path.RemoteGID, describe(&p.MAD))
	}
	w.arrive(p)
}

// pass moves time on. Like the real fabric, this one bounds a packet's life.
func (w *world) pass(d time.Duration) {
	for until := w.now.add(d); w.now < until && w.failure == ""; {
		w.setTime(max(w.now, min(until, w.deadline())))
		w.flight = slices.DeleteFunc(w.flight, func(p packet) bool { return p.sent.add(testPacketLife.Duration()) < w.now })
		for _, n := range w.nodes {
			n.m.Expire(100)
		}
		w.check()
	}
}

// crash is a node that loses everything, QPs and consumers too.
func (w *world) crash(n *node) {
	w.note("%s reboots", n.name)
	clear(n.journal)
	_ = w.boot(n)
	w.consumers = slices.DeleteFunc(w.consumers, func(c *consumer) bool { return c.node == n })
	w.claims = slices.DeleteFunc(w.claims, func(c *claim) bool { return c.node == n })
	w.call(w.create(n), callListen)
}

func (w *world) togglePort(n *node) {
	if gone := w.removed[n]; len(gone) > 0 {
		w.note("%s gets port %d back", n.name, gone[0].ID)
		n.ports, w.removed[n] = append(n.ports, gone[0]), gone[1:]
		_ = n.m.SetPort(gone[0])
		return
	}
	i := w.dice.IntN(len(n.ports))
	p := n.ports[i]
	w.note("%s loses port %d", n.name, p.ID)
	w.claims = slices.DeleteFunc(w.claims, func(c *claim) bool { return c.node == n && c.port == p.ID })
	n.ports, w.removed[n] = slices.Delete(n.ports, i, i+1), []Port{p}
	switch w.dice.IntN(3) {
	case 0:
		_ = w.boot(n)
	case 1:
		n.m.ClosePort(p.ID)
		fallthrough
	default:
		n.m.RemovePort(p.ID)
	}
}

func (w *world) create(n *node) *consumer {
	h, _ := n.m.Create(1, cm.Options{TimeWaitEvent: true, NoFailover: w.dice.IntN(8) == 0})
	c := &consumer{node: n, handle: h}
	w.consumers = append(w.consumers, c)
	return c
}

// consume mostly does what the state invites, and sometimes anything at all.
func (w *world) consume() {
	c := w.consumers[len(w.consumers)-1-w.dice.IntN(min(len(w.consumers), pick(w, []int{2, 5, 100})))]
	info, _ := c.node.m.Info(c.handle)
	on := callListen + input(w.dice.IntN(int(callAbort-callListen+1)))
	likely := map[cm.State][]input{
		cm.Idle: {callConnect, callDestroy}, cm.REQRcvd: {callAccept, callAccept, callAccept, callMRA}, cm.MRAREQSent: {callAccept},
		cm.REPRcvd: {callAccept, callAccept, callAccept, callMRA}, cm.MRAREPSent: {callAccept},
		cm.Established: {callDisconnect, callLoadAlternate, callLoadAlternate, callMigrated}, cm.DREQRcvd: {callDisconnect},
		cm.LAPRcvd: {callAnswerAlternate, callMRA}, cm.MRALAPSent: {callAnswerAlternate}, cm.SIDRReqRcvd: {callRespond},
	}[info.State]
	if roll := w.dice.IntN(6); roll > 0 && likely != nil {
		on = pick(w, likely)
	} else if roll > 1 {
		return
	}
	w.call(c, on)
}

func (w *world) randomPath(n, to *node) cm.Path {
	path := n.pathTo(to, w.dice.IntN(4)/3, w.dice.IntN(4)/3)
	path.MTU = mad.MTU(1 + w.dice.IntN(5))
	return path
}

func (w *world) call(c *consumer, on input) {
	n, h, m := c.node, c.handle, c.node.m
	info, _ := m.Info(h)
	to := w.nodes[(int(n.number)+w.dice.IntN(5)/4+int(n.number+1)%2)%3]
	service := mad.ServiceID(1<<40 | w.dice.IntN(6)/5)
	offer := cm.Offer{QPN: mad.QPN(2 + w.dice.IntN(5)), InitiatorDepth: uint8(w.dice.IntN(17)),
		ResponderResources: uint8(w.dice.IntN(17)), PrivateData: []byte("x")[:w.dice.IntN(2)]}
	var err error
	switch on {
	case callListen, callRegister:
		err = m.Listen(h, cm.Listening{ServiceID: service, Backlog: 3, Datagram: on == callRegister, Notify: w.dice.IntN(3) > 0})
	case callConnect:
		r := cm.Request{Offer: offer, ServiceID: service, Path: w.randomPath(n, to), Transport: mad.Transport(w.dice.IntN(2))}
		if r.Peer = w.dice.IntN(6) == 0; r.Peer {
			r.ServiceID += 2
		}
		if w.dice.IntN(4) == 0 {
			r.Alternate = w.randomPath(n, to)
		}
		err = m.Connect(h, r, Terms{})
	case callQuery:
		err = m.Query(h, cm.Query{ServiceID: service, Path: w.randomPath(n, to)}, Terms{})
	case callAccept:
		err = m.Accept(h, offer, Terms{})
	case callReject:
		err = m.Reject(h, cm.Rejection{})
	case callMRA:
		err = m.MRA(h, mad.Timeout(14+w.dice.IntN(4)), nil)
	case callHandOff:
		err = m.HandOff(h, service^1)
	case callLoadAlternate:
		if peer, _ := w.owner(info.Primary.RemoteGID); peer != nil {
			to = peer
		}
		err = m.LoadAlternate(h, n.pathTo(to, w.dice.IntN(2), w.dice.IntN(2)), nil)
	case callAnswerAlternate:
		err = m.AnswerAlternate(h, pick(w, []mad.APStatus{mad.APLoaded, mad.APLoaded, mad.APRejected}), nil)
	case callDisconnect:
		err = m.Disconnect(h, offer.PrivateData)
	case callRespond:
		err = m.Respond(h, cm.Resolution{QPN: offer.QPN})
	case callAbort:
		err = m.Abort(h, ByPolicy)
	case callBreak:
		err = m.Break(h, ByOperator)
	case callEstablish:
		// Data can only come from a peer that has this very connection.
		peer, _ := w.owner(info.Primary.RemoteGID)
		if peer == nil {
			return
		} else if far, _ := peer.m.Lookup(info.RemoteID); far.Info.RemoteID != info.LocalID {
			return
		}
		err = m.Establish(h)
	case callCancel:
		err = m.Cancel(h)
	case callMigrated:
		err = m.Migrated(h)
	default:
		err = m.Destroy(h)
	}
	if err == nil {
		w.note("%s/%d in %v: %v (QP %d)", n.name, Slot(h), info.State, on, offer.QPN)
		w.called(c, on, info.State, offer.QPN)
	}
}
