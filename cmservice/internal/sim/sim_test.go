package sim

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

var (
	histories = flag.Int("histories", 100, "how many histories to simulate")
	firstSeed = flag.Uint64("seed", 1, "the first history's seed")
	steps     = flag.Int("steps", 80, "how many of its last steps a failure shows")
)

const stepsPerHistory = 500

func TestSimulation(t *testing.T) {
	t.Parallel()
	reached := map[string]int{}
	for seed := *firstSeed; seed < *firstSeed+uint64(*histories); seed++ {
		w := newWorld(seed, reached)
		if failure := w.run(); failure != "" {
			t.Fatalf("%s\n\n%s\nrepeat it with -seed %d -histories 1", strings.Join(w.trace[max(len(w.trace)-*steps, 0):], "\n"), failure, seed)
		}
	}
	t.Log(reached)
	// A simulation that no longer gets anywhere would pass every check.
	for _, what := range []string{"native up", "queued up", "queued without an agent", "event withdrawn", "ID made by the library",
		"up on InfiniBand", "up after a kernel's refusal", "up with a kernel", "killed in a flush",
		"restart with the link down", "request repeated", "command repeated", "ended by policy", "told by DEL", "away for long",
		"dialled through the kernel", "accepted through the kernel", "kernel IDs taken back", "request through a tunnel"} {
		if reached[what] == 0 && *histories >= 100 {
			t.Errorf("no history reached %q", what)
		}
	}
}

func TestHistoriesRepeat(t *testing.T) {
	t.Parallel()
	for seed := range uint64(10) {
		first, second := newWorld(seed, map[string]int{}), newWorld(seed, map[string]int{})
		first.run()
		second.run()
		if !slices.Equal(first.trace, second.trace) {
			t.Fatalf("seed %d gave two histories", seed)
		}
	}
}

// world is two nodes with three pods each, and a peer that has only a kernel's CM.
type world struct {
	dice    *rand.Rand
	now     cep.Time
	trace   []string
	reached map[string]int

	infiniBand bool
	// pkey is most pods' partition.
	pkey     mad.PKey
	agents   []*agent
	pods     []*simPod
	kernel   *kernelPeer
	programs []*program
	// connections has each attempt, by its tag less one.
	connections []*connection
	lastEnd     int
	wire        []packet
	tunnelled   []udpPacket
	// healthy means that nothing is lost any more, and that programs do at once what they owe.
	healthy bool
}

func newWorld(seed uint64, reached map[string]int) *world {
	w := &world{dice: rand.New(rand.NewPCG(seed, 0)), now: 1, reached: reached}
	w.infiniBand = w.oneIn(3)
	// On RoCE a kernel has only the default partition.
	w.pkey = 0x8001
	if !w.infiniBand && !w.oneIn(3) {
		w.pkey = mad.DefaultPKey
	}
	for node := range 2 {
		a := &agent{world: w, lid: mad.LID(node + 1), standard: w.oneIn(3), hasKernelCM: !w.oneIn(4), podEndpoints: pick(w, []int{24, 4096})}
		w.agents = append(w.agents, a)
		for i := range 3 {
			p := newSimPod(a, len(w.pods), i == 2 && !w.infiniBand)
			a.pods, w.pods = append(a.pods, p), append(w.pods, p)
		}
	}
	w.kernel = newKernelPeer(w)
	return w
}

func (w *world) oneIn(n int) bool { return w.dice.IntN(n) == 0 }

func pick[T any](w *world, from []T) T { return from[w.dice.IntN(len(from))] }

func (w *world) note(format string, args ...any) {
	w.trace = append(w.trace, fmt.Sprintf("%10v  ", time.Duration(w.now).Round(time.Millisecond))+fmt.Sprintf(format, args...))
}

// failure ends a history.
type failure string

func fail(format string, args ...any) { panic(failure(fmt.Sprintf(format, args...))) }

// run returns the check that failed, if one did.
func (w *world) run() (failed failure) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case failure:
			failed = r
		default:
			failed = failure(fmt.Sprintf("panic: %v\n%s", r, debug.Stack()))
		}
	}()
	for _, a := range w.agents {
		a.start()
	}
	for range stepsPerHistory {
		w.step()
		w.check()
	}
	w.finish()
	return ""
}

func (w *world) step() {
	switch roll := w.dice.IntN(100); {
	case roll < 45:
		w.moveSome()
	case roll < 75:
		w.useProgram()
	case roll < 76:
		pick(w, w.agents).goAway()
	case roll < 78:
		pick(w, w.agents).stallOrResume()
	case roll < 90:
		w.advance(cep.Time(pick(w, []time.Duration{time.Millisecond, 20 * time.Millisecond, 300 * time.Millisecond})))
	case roll < 94:
		pick(w, w.agents).killOrStart()
	case roll < 97:
		pick(w, w.pods).changeLink()
	case roll < 98:
		pick(w, w.agents).changePolicy()
	case roll < 99:
		pick(w, w.pods).deleteOrAdd()
	default:
		w.settle(0)
	}
}

// moves lists what is on its way, and could arrive now.
func (w *world) moves() (all []func()) {
	for i := range w.wire {
		all = append(all, func() { w.deliver(i) })
	}
	for i := range w.tunnelled {
		all = append(all, func() { w.deliverTunnelled(i) })
	}
	for _, p := range w.pods {
		all = append(all, p.moves()...)
	}
	for _, p := range w.programs {
		all = append(all, p.moves()...)
	}
	return all
}

func (w *world) moveSome() {
	for range 6 {
		if moves := w.moves(); len(moves) > 0 {
			pick(w, moves)()
			w.check()
		}
	}
}

// advance fires the timers on the way.
func (w *world) advance(by cep.Time) {
	end := w.now + by
	for w.now < end {
		next := min(end, w.kernel.cm.Deadline())
		for _, p := range w.pods {
			next = min(next, p.deadline())
			if p.kernel != nil {
				next = min(next, p.kernel.cm.Deadline())
			}
		}
		w.now = max(w.now, next)
		w.kernel.expire()
		for _, p := range w.pods {
			if p.kernel != nil {
				p.kernel.expire()
			}
			p.expire()
		}
		if w.healthy {
			w.settle(0)
		}
	}
}

// settle moves things until nothing is on its way, and then lets some time pass likewise.
func (w *world) settle(then time.Duration) {
	const endless = 100_000
	for count := 0; ; count++ {
		moves := w.moves()
		if len(moves) == 0 {
			break
		}
		if count > endless {
			fail("quiet: messages go round for ever")
		}
		pick(w, moves)()
		w.check()
	}
	w.advance(cep.Time(then))
}

// finish heals everything, and then takes it all down.
func (w *world) finish() {
	const longerThanAnyTimeout = 2 * time.Minute
	w.note("healing")
	w.healthy = true
	for _, a := range w.agents {
		a.effectsLeft = 0
		if a.stalled {
			a.resume()
		}
		if !a.running {
			a.start()
		}
	}
	for _, p := range w.pods {
		p.setLink(up)
	}
	w.settle(longerThanAnyTimeout)
	w.checkAgreement()

	var standing []*connection
	for _, c := range w.connections {
		if c.isProtected() && (c.from.agent == w.agents[0] || c.to != nil && c.to.agent == w.agents[0]) {
			standing = append(standing, c)
		}
	}
	for _, p := range w.agents[0].pods {
		p.delete()
	}
	// Peers must be told even if the first messages are lost.
	w.wire, w.tunnelled = nil, nil
	w.settle(5 * time.Second)
	w.checkTold(standing)

	for _, p := range slices.Clone(w.programs) {
		p.exit()
	}
	w.settle(longerThanAnyTimeout)
	w.checkEmpty()
}
