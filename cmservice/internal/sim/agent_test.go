package sim

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// agent is one node: an RDMA device with one port, and the agent's process.
type agent struct {
	world *world
	lid   mad.LID
	// standard means that the kernel has left the standard CM class to the agent.
	standard bool
	// hasKernelCM means that the agent may use the kernel's CM where that has the class.
	hasKernelCM bool
	pods        []*simPod
	// podEndpoints is either soon reached, or so far off that the library is promised room.
	podEndpoints int
	// deniedPort is what the policy denies, in both directions and at once; zero is nothing.
	deniedPort uint16

	running bool
	// stalled means that the process does not run, though it lives. Its sockets fill meanwhile, and waiting has what is in them.
	stalled bool
	waiting []func()
	budget  *budget.Budget
	// effectsLeft, unless zero, counts the effects down to the one that the process does not live to have.
	effectsLeft int
}

func settings(podEndpoints int) pod.Settings {
	cm := cep.DefaultConfig()
	cm.MaxEndpoints, cm.Window, cm.ResponseTimeout = podEndpoints, 2, 17
	// The slices are small, so that kills fall into long jobs.
	return pod.Settings{CM: cm, MaxClients: 4, MaxUnread: 1024, Slice: 2,
		Discovery: discovery.Config{FirstWait: 30 * time.Millisecond, RefusalWait: 400 * time.Millisecond}}
}

func (a *agent) judge() *policy.Judge {
	return policy.NewJudge(&policy.Policy{Disconnect: true, Rules: []policy.Rule{{Action: policy.Deny, Ports: []policy.PortRange{{From: a.deniedPort, To: a.deniedPort}}}}})
}

func (a *agent) changePolicy() {
	w := a.world
	a.deniedPort = pick(w, []uint16{0, 0, 1, 2})
	w.note("node %d denies port %d", a.lid, a.deniedPort)
	for _, c := range w.connections {
		c.mayEnd = c.mayEnd || c.isDenied()
	}
	for _, p := range a.pods {
		p.policySince = w.now
		p.step(pod.NewPolicy{Judge: a.judge()})
	}
}

func (a *agent) stallOrResume() {
	if a.stalled {
		a.resume()
	} else if a.running {
		a.world.note("node %d stalls", a.lid)
		a.stalled = true
	}
}

// resume may fire the timers before it reads, as a worker does when more waits than one turn takes.
func (a *agent) resume() {
	a.world.note("node %d resumes", a.lid)
	a.stalled = false
	if a.world.oneIn(2) {
		for _, p := range a.pods {
			p.expire()
		}
	}
	for len(a.waiting) > 0 {
		first := a.waiting[0]
		a.waiting = a.waiting[1:]
		first()
	}
	for _, p := range a.pods {
		p.policySince = a.world.now
	}
}

// goAway has the agent stall or die for longer than anything is remembered, while the wire and the other node work.
func (a *agent) goAway() {
	w := a.world
	if !a.running || a.stalled {
		return
	}
	back := a.start
	if w.oneIn(2) {
		a.die()
	} else {
		a.stallOrResume()
		back = a.resume
	}
	for range pick(w, []int{3, 8, 30}) {
		w.settle(500 * time.Millisecond)
	}
	w.reached["away for long"]++
	back()
}

func (a *agent) killOrStart() {
	switch {
	case !a.running:
		a.start()
	case a.world.oneIn(4):
		a.die()
	default:
		a.effectsLeft = 1 + a.world.dice.IntN(12)
	}
}

// killed unwinds the flush that the process dies in.
type killed struct{}

// effect comes before each thing that the agent does to the world.
func (a *agent) effect() {
	if a.effectsLeft == 0 {
		return
	}
	a.effectsLeft--
	if a.effectsLeft == 0 {
		a.world.reached["killed in a flush"]++
		panic(killed{})
	}
}

// live runs something of the agent's, unless the process is dead. It may die meanwhile.
func (a *agent) live(f func()) {
	if !a.running {
		return
	}
	defer func() {
		switch r := recover(); r {
		case nil:
		case killed{}:
			a.die()
		default:
			panic(r)
		}
	}()
	f()
}

func (a *agent) die() {
	a.world.note("node %d is killed", a.lid)
	a.running, a.effectsLeft = false, 0
	a.stalled, a.waiting = false, nil
	for _, p := range a.pods {
		p.forget()
	}
}

func (a *agent) start() {
	a.world.note("node %d starts", a.lid)
	a.running = true
	a.budget = budget.New(budget.Limits{Pods: 3, Endpoints: 2 * a.podEndpoints, Memory: 1 << 30, Descriptors: 1 << 20})
	if !a.world.healthy && a.world.oneIn(6) {
		a.effectsLeft = 1 + a.world.dice.IntN(6)
	}
	for _, p := range a.pods {
		a.live(p.restore)
	}
}
