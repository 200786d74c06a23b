package sim

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/tunnel"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

type linkState string

const (
	up   linkState = "up"
	down linkState = "down"
	// unreadable is up, but the agent fails to look at it.
	unreadable linkState = "unreadable"
	gone       linkState = "gone"
)

// simPod is a namespace, and the world that its core works on.
type simPod struct {
	agent  *agent
	number int
	ip     netip.Addr
	udp    bool
	// attachment is the plugin's record, which is nil after DEL. adds counts the ADDs.
	attachment *record.Attachment
	adds       int
	pkey       mad.PKey
	link       linkState
	gidIndex   uint8
	// journal outlives the agent.
	journal journal.Records
	// kernel outlives it too. It is nil where the pod has no use for the kernel's CM.
	kernel *podKernel

	// The rest is lost with the agent. core is nil while no worker runs.
	core    *pod.Pod
	account *budget.Account
	ids     *fabric.IDSet
	// open is the link that the ports were opened for, or nil.
	open    *gsi.Link
	sockets []*socket
	lookUps []resolver.LookUp
	// driver is nil until the first Op, and tunnels unless the pod has a RoCE port open.
	driver  *driver
	tunnels *tunnels
	// refusals has the requests whose REJ the core has been given.
	refusals map[mad.CommID]bool
	// approved counts what the gate has been told.
	approved map[access.RemoteQP]int
	// restoring means that the core has its scope and not yet its records.
	restoring bool
	// changed means that the core has had an input since the last check, which counted its endpoints.
	changed     bool
	endpoints   int
	policySince cep.Time
	lastConn    pod.ConnID
}

func newSimPod(a *agent, number int, udp bool) *simPod {
	p := &simPod{agent: a, number: number, ip: netip.AddrFrom4([4]byte{192, 0, 2, byte(number + 1)}), udp: udp, link: up, gidIndex: uint8(number),
		pkey: pick(a.world, []mad.PKey{a.world.pkey, a.world.pkey, a.world.pkey, 0x8002})}
	if a.hasKernelCM && !a.standard && !udp {
		p.kernel = newPodKernel(p)
	}
	p.record()
	return p
}

func (p *simPod) String() string { return fmt.Sprint("pod ", p.number) }

func (p *simPod) record() {
	p.adds++
	p.attachment = &record.Attachment{Key: record.Key{ContainerID: p.String(), IfName: "net1"}, Nonce: fmt.Sprint(p.adds), PKey: p.pkey}
}

func (p *simPod) port() cep.PortID {
	return pod.PortOf(record.Key{ContainerID: p.String(), IfName: "net1"})
}

func (p *simPod) gid() mad.GID {
	if p.agent.world.infiniBand {
		return gidOfLID(p.agent.lid)
	}
	return mad.GIDFromIP(p.ip)
}

// survey follows gsi.Refresh.
func (p *simPod) survey(known *gsi.Link) pod.Surveyed {
	infiniBand := p.agent.world.infiniBand
	found := pod.Surveyed{Port: p.port(), Survey: fabric.Survey{Limits: gsi.Limits{ResponderResources: 16, InitiatorDepth: 16, AckDelay: 10}}}
	if p.kernel == nil {
		found.NoKernel = errors.New("the node has none")
	}
	switch {
	case p.link == gone:
		found.Err = gsi.ErrGone
	case p.link == unreadable:
		found.Err = errors.New("too many open files")
	case p.link == down && infiniBand && known == nil:
		found.Err = gsi.ErrNotReady
	}
	if found.Err != nil {
		return found
	}
	l := &gsi.Link{Spec: gsi.Spec{IfName: "net1", PKey: p.pkey}, IfIndex: 2, Transport: gsi.Umad, Ethernet: !infiniBand, Up: p.link == up,
		Adapter: mad.GUID(p.agent.lid), PortNum: 1, MTU: mad.MTU1024, Granted: p.pkey, HopLimit4: 64}
	switch {
	case infiniBand:
		l.LID, l.PKeyIndex, l.Addresses = p.agent.lid, uint16(p.pkey.Partition()), []gsi.Address{{GID: p.gid(), IP: p.ip}}
	case l.Up || p.udp:
		l.Addresses = []gsi.Address{{GID: p.gid(), Index: p.gidIndex, IP: p.ip}}
	}
	if p.udp {
		l.Transport = gsi.UDP
	}
	found.Link = l
	return found
}

func (p *simPod) changeLink() {
	p.setLink(pick(p.agent.world, []linkState{up, up, up, up, up, up, down, down, unreadable, gone}))
}

func (p *simPod) setLink(state linkState) {
	p.agent.world.note("%v: the link is %s", p, state)
	// A link that comes back gets another entry of the GID table.
	if p.link == down && state != down {
		p.gidIndex = (p.gidIndex + 6) % 252
	}
	p.link = state
	if state == gone {
		p.expectLoss()
		// The device takes along all that was remembered of requests.
		for _, c := range p.agent.world.connections {
			c.wireMayRepeat = c.wireMayRepeat || c.to == p
		}
	}
	if p.core != nil {
		p.step(p.survey(p.core.Link(p.port())))
	}
}

func (p *simPod) expectLoss() {
	for _, c := range p.agent.world.connections {
		c.mayEnd = c.mayEnd || c.from == p || c.to == p
	}
}

func (p *simPod) deleteOrAdd() {
	if p.attachment != nil {
		p.delete()
		return
	}
	// The inode is reused only once the namespace is gone, with its programs.
	for _, program := range slices.Clone(p.agent.world.programs) {
		if program.pod == p {
			program.exit()
		}
	}
	if p.core == nil && !p.agent.stalled {
		p.agent.world.note("%v is added", p)
		p.record()
		p.agent.live(p.restore)
	}
}

func (p *simPod) delete() {
	p.agent.world.note("%v is deleted", p)
	p.attachment = nil
	p.expectLoss()
	p.step(pod.Detach(p.port()))
}

// restore follows worker.Restore.
func (p *simPod) restore() {
	w := p.agent.world
	if p.attachment == nil {
		p.journal = journal.Records{}
		return
	}
	stored := pod.FindScope(&p.journal, p.attachment)
	var known *gsi.Link
	if stored == nil {
		p.journal = journal.Records{}
	} else {
		known = stored.Link
	}
	if p.link == down && len(p.journal[journal.Endpoint]) > 0 {
		w.reached["restart with the link down"]++
	}
	p.account, p.ids, p.policySince = p.agent.budget.Open(), &fabric.IDSet{}, w.now
	p.core = pod.New(pod.Config{Settings: settings(p.agent.podEndpoints), Policies: pod.Policies{Agent: p.agent.judge()}, Routes: p,
		HasEventSocket: p.HasEventSocket, Budget: p.account, Rand: rand.NewPCG(w.dice.Uint64(), 0), Log: zap.NewNop()})
	p.refusals, p.approved = map[mad.CommID]bool{}, map[access.RemoteQP]int{}
	p.restoring = true
	p.core.Step(w.now, pod.Attach{Attachment: p.attachment, Stored: stored})
	p.core.Step(w.now, p.survey(known))
	worker.Flush(p.core, w.now, p)
	p.restoring = false
	if err := p.core.Restore(w.now, cloneRecords(&p.journal)); err != nil {
		fail("replay: %v cannot be restored: %v", p, err)
	}
	for _, program := range w.programs {
		if l := program.library; program.pod == p && l != nil && l.recoverable {
			p.core.Step(w.now, pod.Recovered{Queue: l.queueToken(), Shared: l.share()})
		}
	}
	for listing := (&pod.ListApprovals{Next: 1}); listing.Next != 0; {
		p.core.Step(w.now, listing)
	}
	p.changed = true
	worker.Flush(p.core, w.now, p)
}

func cloneRecords(from *journal.Records) *journal.Records {
	var batch journal.Batch
	var to journal.Records
	for kind, table := range from {
		for n, record := range table {
			batch.Store(journal.Kind(kind), n, append([]byte{}, record...))
		}
	}
	to.Apply(&batch)
	return &to
}

// forget is what the end of the worker does to the pod.
func (p *simPod) forget() {
	for _, s := range p.sockets {
		s.hungUp = true
	}
	p.core, p.open, p.sockets, p.lookUps = nil, nil, nil, nil
	p.driver, p.tunnels = nil, nil
	p.closeUnkept()
}

// closeUnkept follows the end of a driver or of a program, either of which may have been the last to hold a file.
func (p *simPod) closeUnkept() {
	if p.kernel != nil && (p.driver == nil || p.driver.isAdopting) {
		p.kernel.closeUnkept()
	}
}

func (p *simPod) hasKeeper(keeper kernelcm.Keeper) bool {
	return slices.ContainsFunc(p.agent.world.programs, func(other *program) bool { return other.pod == p && other.keeper() == keeper })
}

// whenRunning runs something of the agent's now, or once it has resumed.
func (p *simPod) whenRunning(f func()) {
	if p.agent.stalled {
		p.agent.waiting = append(p.agent.waiting, func() { p.agent.live(f) })
	} else {
		p.agent.live(f)
	}
}

// arrive follows the worker's reading of its inbox.
func (p *simPod) arrive(d gsi.Datagram) {
	if !tunnel.IsInvitation(&d.MAD) || p.tunnels == nil {
		p.step(&pod.Arrived{Port: p.port(), Datagram: d})
		return
	}
	p.whenRunning(func() {
		if p.tunnels != nil {
			p.tunnels.table.Invited(p.agent.world.wallClock(), &d)
		}
	})
}

// step is a turn of the pod's worker.
func (p *simPod) step(inputs ...pod.Input) {
	if p.core == nil {
		return
	}
	if p.agent.stalled {
		p.agent.waiting = append(p.agent.waiting, func() { p.step(inputs...) })
		return
	}
	p.agent.live(func() {
		for _, in := range inputs {
			if arrived, ok := in.(*pod.Arrived); ok && arrived.MAD.Attr() == mad.AttrREJ {
				_, request := arrived.MAD.IDs()
				p.refusals[request] = true
			}
			p.core.Step(p.agent.world.now, in)
		}
		p.changed = true
		worker.Flush(p.core, p.agent.world.now, p)
		if p.core.IsFinished() {
			if p.driver != nil {
				p.driver.close()
			}
			p.account.Close()
			p.journal = journal.Records{}
			p.forget()
		}
	})
}

func (p *simPod) deadline() cep.Time {
	if p.core == nil || p.agent.stalled {
		return cep.Never
	}
	return p.core.Deadline()
}

func (p *simPod) expire() {
	if p.deadline() <= p.agent.world.now {
		p.step(pod.Tick{})
	}
}

func (p *simPod) moves() (all []func()) {
	if p.agent.stalled {
		return nil
	}
	if p.core != nil && p.core.HasQueued() {
		all = append(all, func() { p.step(pod.ReadQueues{}) })
	}
	if p.driver != nil {
		all = append(all, p.driver.moves()...)
	}
	for i := range p.lookUps {
		all = append(all, func() { p.answerLookUp(i) })
	}
	for _, s := range p.sockets {
		switch {
		case len(s.toAgent) > 0:
			all = append(all, func() { p.read(s) })
		case s.closed:
			all = append(all, func() { p.step(pod.Disconnected(s.id)) })
		case s.full:
			all = append(all, func() {
				s.full = false
				p.step(pod.Writable(s.id))
			})
		}
	}
	return all
}

// read may end in the middle of a frame.
func (p *simPod) read(s *socket) {
	n := len(s.toAgent)
	if p.agent.world.oneIn(8) {
		n = 1 + p.agent.world.dice.IntN(n)
	}
	bytes := s.toAgent[:n]
	s.toAgent = s.toAgent[n:]
	p.step(&pod.Received{Conn: s.id, Bytes: bytes})
}

func (p *simPod) answerLookUp(i int) {
	w, l := p.agent.world, p.lookUps[i]
	p.lookUps = slices.Delete(p.lookUps, i, i+1)
	result := &resolver.Result{Key: l.Key, Route: l.Route}
	result.Route.Path.PacketLife = 12
	if w.infiniBand {
		lid := w.lidOf(l.To)
		result.Route.Path = cm.Path{LocalGID: l.From.GID, RemoteGID: gidOfLID(lid), LocalLID: p.agent.lid, RemoteLID: lid, PKey: p.pkey, MTU: mad.MTU1024, PacketLife: 12}
	}
	if !w.healthy && w.oneIn(20) {
		result.Err = errors.New("no answer")
	}
	p.step(pod.Resolved{Result: result})
}

// The pod as pod.Routes.

func (p *simPod) FindHop(_, to netip.Addr, _ int) (gsi.Hop, error) {
	return gsi.Hop{IfIndex: 2, Source: p.ip, Next: to, Local: to == p.ip}, nil
}

func (*simPod) InterfaceName(int) string { return "net1" }

// The pod as worker.World.

func (p *simPod) Store(batch *journal.Batch) {
	if !batch.Empty() && !p.restoring {
		p.agent.effect()
		p.journal.Apply(batch)
	}
}

func (p *simPod) Publish(changes []pod.IDChange) {
	for _, c := range changes {
		p.ids.Set(c.ID, c.Taken)
	}
}

func (p *simPod) Send(packets []pod.Packet) []pod.Input {
	for i := range packets {
		p.agent.effect()
		if d := &packets[i].Datagram; p.tunnels == nil || !p.tunnels.send(d) {
			p.transmit(d)
		}
	}
	if p.tunnels != nil {
		p.tunnels.table.Flush()
	}
	return nil
}

func (p *simPod) Submit(ops []kernelcm.Op) []pod.Input {
	if len(ops) == 0 {
		return nil
	}
	if p.kernel == nil {
		fail("wire modes: %v uses the kernel's CM, which its link does not have: %+v", p, ops[0])
	}
	p.agent.effect()
	if p.driver == nil {
		p.driver = &driver{kernel: p.kernel, isAdopting: ops[0].Kind == kernelcm.OpAdopt}
	}
	p.driver.ops = append(p.driver.ops, ops...)
	return nil
}

func (p *simPod) ChangeLink(change pod.LinkChange) []pod.Input {
	p.open = change.Link
	if change.Link == nil {
		p.tunnels = nil
		return nil
	}
	if p.tunnels == nil && !p.udp && !p.agent.world.infiniBand {
		p.tunnels = newTunnels(p)
	}
	return []pod.Input{pod.PortsOpened{Port: change.Port, Standard: p.udp || p.agent.standard}}
}

func (p *simPod) socket(id pod.ConnID) *socket {
	return p.sockets[slices.IndexFunc(p.sockets, func(s *socket) bool { return s.id == id })]
}

func (p *simPod) Write(id pod.ConnID, b []byte) int {
	p.agent.effect()
	s, n := p.socket(id), len(b)
	if s.full {
		return 0
	}
	// A new socket always has room for the greeting.
	if s.greeted && p.agent.world.oneIn(10) {
		n, s.full = p.agent.world.dice.IntN(n), true
	}
	s.toClient, s.greeted = append(s.toClient, b[:n]...), true
	return n
}

func (p *simPod) Close(id pod.ConnID) {
	s := p.socket(id)
	s.hungUp = true
	p.sockets = slices.DeleteFunc(p.sockets, func(other *socket) bool { return other == s })
}

func (p *simPod) programWith(token podproto.Token) *program {
	programs := p.agent.world.programs
	if i := slices.IndexFunc(programs, func(other *program) bool { return other.pod == p && other.token == token }); i >= 0 {
		return programs[i]
	}
	return nil
}

// Signal needs no model: here a library comes back by itself.
func (p *simPod) Signal(podproto.Token) { p.agent.effect() }

func (p *simPod) Deliver(d *podqueue.Delivery) (sent int, gone bool) {
	program := p.programWith(d.To)
	if program == nil {
		return 0, true
	}
	for _, event := range d.Events {
		p.agent.effect()
		if !p.agent.world.healthy && p.agent.world.oneIn(30) {
			break // the sender is full
		}
		program.library.datagrams = append(program.library.datagrams, slices.Clone(event))
		sent++
	}
	p.agent.effect()
	return sent, false
}

func (*simPod) Release(*podqueue.Shared) {}

func (p *simPod) HasEventSocket(token podproto.Token) bool { return p.programWith(token) != nil }

func (p *simPod) LookUp(l *resolver.LookUp) { p.lookUps = append(p.lookUps, *l) }

func (p *simPod) Approve(approvals []access.Approval, _ []access.DatagramApproval) {
	for _, a := range approvals {
		switch {
		case !a.IsWithdrawn:
			p.approved[a.RemoteQP]++
		case p.approved[a.RemoteQP] == 0:
			fail("gate: %v withdraws an approval of %v that it has not given", p, a.RemoteQP)
		default:
			p.approved[a.RemoteQP]--
		}
	}
}

func (*simPod) Stop(stops []pod.Stop) []pod.Input { return []pod.Input{pod.Stopped{Stops: stops}} }

func (*simPod) Observe(*pod.Ready) {}
