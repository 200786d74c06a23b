package bridge

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The lab runs the bridge against the kernel. These tests are of what it cannot
// bring about at will: an agent that dies at a chosen instant, and InfiniBand.

var local, remote = netip.MustParseAddrPort("192.0.2.1:7"), netip.MustParseAddrPort("192.0.2.2:9")

// pod is a manager and its bridge, with a journal, and one client.
type pod struct {
	*Bridge
	t        *testing.T
	ethernet bool
	records  journal.Records
	now      cep.Time
	// ops and events are since the last call of took.
	ops    []kernelcm.Op
	events []cm.Event
	// These are the host's answers, and keeperQuestions counts another.
	busy, expectsListener, hasLeft bool
	keeperQuestions                int
}

const owner cep.Owner = 1

func newPod(t *testing.T, ethernet bool) *pod {
	p := &pod{t: t, ethernet: ethernet, records: journal.Records{journal.Endpoint: {}, journal.KernelID: {}, journal.KernelFile: {}}}
	p.start()
	return p
}

func (p *pod) start() {
	random := rand.New(rand.NewPCG(1, uint64(len(p.records[journal.Endpoint]))))
	m := cep.New(cep.DefaultConfig(), random)
	OK(p.t, m.SetPort(cep.Port{ID: 1, PKey: mad.DefaultPKey, Ethernet: p.ethernet, MTU: mad.MTU1024, Version: cep.Delegated,
		Addresses: []cep.Address{{GID: mad.GIDFromIP(local.Addr()), IP: local.Addr()}}}))
	p.Bridge = New(m, p, random)
}

// restart loses the Ops that the driver has not had, as a kill would.
func (p *pod) restart() {
	p.start()
	var saved []cep.Saved
	for slot, record := range p.records[journal.Endpoint] {
		saved = append(saved, cep.Saved{Slot: cep.Slot(slot), Record: record})
	}
	OK(p.t, p.cm.Restore(saved))
	OK(p.t, p.Restore(&p.records, func(kernelcm.Keeper) (int32, bool) { return 1, true }))
	for slot := range p.cm.Slots() {
		p.Follow(slot + 1)
	}
	p.settle()
	p.ops, p.events = nil, nil
}

func (p *pod) PortOf(netip.Addr, mad.PKey) (Port, bool) {
	return Port{ID: 1, Ethernet: p.ethernet}, true
}

func (p *pod) ListenAddresses() []Address { return []Address{{}} }

func (p *pod) KeeperOf(o cep.Owner) kernelcm.Keeper {
	p.keeperQuestions++
	if p.hasLeft {
		return 0
	}
	return kernelcm.Keeper(o)
}

func (p *pod) HasLeft(cep.Owner) bool { return p.hasLeft }
func (p *pod) Busy() bool             { return p.busy }

func (p *pod) ExpectsListener(mad.ServiceID) bool { return p.expectsListener }

func (*pod) Screen(*cep.Datagram) bool { return true }

func (*pod) Listening(cep.Owner) {}

func (*pod) Joined(GroupID, cm.Route, mad.QKey, error) {}

func (*pod) Explain(netip.Addr, string) {}

func (p *pod) Store(kind journal.Kind, n uint64, record []byte) {
	p.records[kind][n] = bytes.Clone(record)
	if record == nil {
		delete(p.records[kind], n)
	}
}

func (p *pod) settle() {
	ready := &p.cm.Ready
	for i := 0; i < len(ready.Send); i++ {
		p.Send(&ready.Send[i])
	}
	for _, d := range ready.Events {
		p.events = append(p.events, d.Event)
	}
	for _, slot := range p.cm.Changed() {
		p.Follow(slot)
		record, _ := p.cm.Record(nil, slot)
		p.Store(journal.Endpoint, uint64(slot), record)
	}
	p.cm.Advance()
	p.ops = append(p.ops, p.TakeOps()...)
}

func (p *pod) do(err error) {
	OK(p.t, err)
	p.settle()
}

func (p *pod) report(r kernelcm.Report) {
	p.Take(&r)
	p.settle()
}

func (p *pod) wait(d time.Duration) {
	p.now += cep.Time(d)
	p.SetTime(p.now)
	p.Expire()
	p.settle()
}

// took sums up the Ops and the events.
func (p *pod) took() string {
	names := map[kernelcm.OpKind]string{kernelcm.OpDial: "dial", kernelcm.OpListen: "listen", kernelcm.OpAccept: "accept", kernelcm.OpConfirm: "confirm", kernelcm.OpEstablish: "establish",
		kernelcm.OpReject: "reject", kernelcm.OpDisconnect: "disconnect", kernelcm.OpMove: "move", kernelcm.OpDestroy: "destroy"}
	var all []string
	for _, op := range p.ops {
		all = append(all, names[op.Kind]+map[bool]string{true: " again"}[op.Again])
	}
	for _, ev := range p.events {
		all = append(all, "<"+ev.Kind.String()+">")
	}
	p.ops, p.events = nil, nil
	return strings.Join(all, ", ")
}

func (p *pod) agreed() cep.Agreed {
	route := cm.Route{GIDIndex: 3, AckTimeout: 14, Path: cm.Path{LocalGID: mad.GIDFromIP(local.Addr()), RemoteGID: mad.GIDFromIP(remote.Addr()),
		PKey: mad.DefaultPKey, MTU: mad.MTU1024, HopLimit: 64}}
	if !p.ethernet {
		route.RemoteLID, route.HopLimit = 2, 0
	}
	return cep.Agreed{Route: route, ReceivePSN: 77}
}

// reach takes a connection to a state, and returns its key.
func (p *pod) reach(state cm.State, active bool) (kernelcm.Key, cm.Handle) {
	h := Must(p.cm.Create(owner, cm.Options{}))(p.t)
	var key kernelcm.Key
	var steps []func()
	if active {
		header := mad.IPHeader{Source: local, Destination: remote.Addr()}
		p.do(p.cm.Connect(h, cm.Request{ServiceID: mad.SpaceTCP.Service(9), Path: p.agreed().Route.Path, Offer: cm.Offer{PrivateData: header.Append(nil)}}, cep.Terms{}))
		key = p.ops[0].Key
		p.report(kernelcm.Report{Kind: kernelcm.Created, Key: key, ID: 5})
		steps = []func(){func() {
			p.report(kernelcm.Report{Kind: kernelcm.Replied, Key: key, Offer: cm.Offer{QPN: 6}, Agreed: p.agreed()})
		},
			func() { p.do(p.cm.Accept(h, cm.Offer{}, cep.Terms{})) }}
	} else {
		p.do(p.cm.Listen(h, cm.Listening{ServiceID: mad.SpaceTCP.Service(7)}))
		p.report(kernelcm.Report{Kind: kernelcm.Created, Key: p.ops[0].Key, ID: 4})
		key, h = 3, p.request(3)
		steps = []func(){func() { p.do(p.cm.Accept(h, cm.Offer{}, cep.Terms{})) }, func() { p.report(kernelcm.Report{Kind: kernelcm.Established, Key: key}) }}
	}
	for _, step := range append(steps, func() { p.do(p.cm.Disconnect(h, nil)) }) {
		if Must(p.cm.Info(h))(p.t).State != state {
			step()
		}
	}
	Equal(p.t, "the state", Must(p.cm.Info(h))(p.t).State, state)
	p.took()
	return key, h
}

func (p *pod) requestReport(key kernelcm.Key) kernelcm.Report {
	return kernelcm.Report{Kind: kernelcm.Requested, Key: key, ID: 5, Keeper: kernelcm.Keeper(owner), Local: local, Remote: remote, Service: mad.SpaceTCP.Service(7),
		Offer: cm.Offer{QPN: mad.QPN(key)}, Agreed: p.agreed()}
}

func (p *pod) request(key kernelcm.Key) cm.Handle {
	p.report(p.requestReport(key))
	return p.events[len(p.events)-1].Endpoint
}

func TestWhatDiedWithTheLastAgent(t *testing.T) {
	const active, passive, notKept = true, false, kernelcm.Progress(0)
	for _, c := range []struct {
		state    cm.State
		active   bool
		progress kernelcm.Progress
		want     string
	}{
		{cm.REQSent, active, kernelcm.NotAsked, "destroy, dial"},
		{cm.REQSent, active, notKept, "destroy, <timed out>"},
		{cm.REQSent, active, kernelcm.Asking, ""},
		{cm.REQSent, active, kernelcm.Agreeing, "destroy, <timed out>"},
		{cm.REQSent, active, kernelcm.Over, "destroy, <timed out>"},
		{cm.REPRcvd, active, kernelcm.Agreeing, ""},
		{cm.REPRcvd, active, kernelcm.Over, "destroy, <rejected>"},
		{cm.Established, active, kernelcm.Agreeing, "confirm again"},
		{cm.Established, active, kernelcm.Over, "<disconnect request>"},
		{cm.Established, active, notKept, "disconnect, destroy, <broken>"},
		{cm.DREQSent, active, kernelcm.Agreeing, "disconnect"},
		{cm.DREQSent, active, kernelcm.Over, "destroy, <disconnect reply>"},
		{cm.DREQSent, active, notKept, "destroy, <timed out>"},
		{cm.REQRcvd, passive, kernelcm.Agreeing, ""},
		{cm.REQRcvd, passive, kernelcm.Over, "destroy, <rejected>"},
		{cm.REQRcvd, passive, notKept, "destroy, <rejected>"},
		{cm.REPSent, passive, kernelcm.Agreeing, "accept again"},
		{cm.REPSent, passive, kernelcm.Over, "<disconnect request>"},
		{cm.Established, passive, kernelcm.Agreeing, ""},
	} {
		for _, ethernet := range []bool{true, false} {
			p := newPod(t, ethernet)
			key, _ := p.reach(c.state, c.active)
			p.restart()
			if c.progress == notKept {
				p.report(kernelcm.Report{Kind: kernelcm.Failed, Key: key, Err: kernelcm.ErrNotKept})
			} else {
				p.report(kernelcm.Report{Kind: kernelcm.Adopted, Key: key, Progress: c.progress})
			}
			p.wait(rtuWait)
			Equal(t, fmt.Sprintf("%+v, Ethernet %t", c, ethernet), p.took(), c.want)
		}
	}
}

// The kernel answers a second accept by rejecting the connection. Only one that is marked "again" asks first.
func TestAnAnswerThatMeetsTheAdoptionIsGivenOnce(t *testing.T) {
	for state, want := range map[cm.State]string{cm.REPRcvd: "confirm, <established>", cm.REQRcvd: "accept again"} {
		p := newPod(t, true)
		key, h := p.reach(state, state == cm.REPRcvd)
		p.restart()
		OK(t, p.cm.Accept(h, cm.Offer{}, cep.Terms{}))
		p.report(kernelcm.Report{Kind: kernelcm.Adopted, Key: key, Progress: kernelcm.Agreeing})
		Equal(t, fmt.Sprint("what was done in ", state), p.took(), want)
	}
}

func TestTheKernelsChoicesReachTheQP(t *testing.T) {
	for _, active := range []bool{true, false} {
		p := newPod(t, true)
		_, h := p.reach(cm.Established, active)
		p.restart()
		info := Must(p.cm.Info(h))(t)
		Equal(t, "the PSN, GID index and ACK timeout", fmt.Sprint(info.ReceivePSN, info.Primary.GIDIndex, info.Primary.AckTimeout), "77 3 14")
	}
}

func TestADisconnectIsAnsweredBeforeItsIDIsDestroyed(t *testing.T) {
	p := newPod(t, true)
	key, h := p.reach(cm.Established, false)
	p.report(kernelcm.Report{Kind: kernelcm.Disconnected, Key: key})
	Equal(t, "Ops before the program answers", len(p.ops), 0)
	p.took()
	p.do(p.cm.Disconnect(h, nil))
	Equal(t, "what was done", p.took(), "disconnect, destroy")
}

// A request can get the slot of one that has just been rejected, in the same turn.
func TestRejectSurvivesItsSlot(t *testing.T) {
	p := newPod(t, true)
	_, h := p.reach(cm.REQRcvd, false)
	OK(t, p.cm.Reject(h, cm.Rejection{PrivateData: []byte("busy")}))
	OK(t, p.cm.Destroy(h))
	Equal(t, "the slot", cep.Slot(p.request(9)), cep.Slot(h))
	Equal(t, "the private data", string(p.ops[0].Offer.PrivateData[:4]), "busy")
	Equal(t, "what was done", p.took(), "reject, destroy, <request>")
}

func TestForgedHeaderIsRefused(t *testing.T) {
	p := newPod(t, true)
	p.reach(cm.REQRcvd, false)
	r := p.requestReport(9)
	r.Remote = netip.MustParseAddrPort("192.0.2.3:9")
	p.report(r)
	Equal(t, "what was done", p.took(), "destroy")
}

func TestAnIDFollowsItsOwner(t *testing.T) {
	p := newPod(t, true)
	_, h := p.reach(cm.Established, true)
	p.cm.Transfer(h, 2)
	p.settle()
	Equal(t, "the keeper", p.ops[0].Keeper, 2)
	Equal(t, "what was done", p.took(), "move")
}

// A large client's endpoints outlast it by some turns. A file made for them then would never be closed.
func TestAClientThatHasLeftGetsNoNewFile(t *testing.T) {
	p := newPod(t, true)
	key, _ := p.reach(cm.REPSent, false)
	p.hasLeft = true
	p.KeeperGone(kernelcm.Keeper(owner))
	p.report(kernelcm.Report{Kind: kernelcm.Established, Key: key})
	p.Listeners.Review(mad.SpaceTCP.Service(7))
	p.settle()
	Equal(t, "the files", len(p.records[journal.KernelFile]), 0)
}

// This is a listener's ID as journal version 2 stores it, and must never be edited.
const version2ID = "02" + "0100000000000000" + "04000000" + "0700060100000000"

func TestVersion2RecordOpensWhole(t *testing.T) {
	p := newPod(t, true)
	p.records[journal.KernelID][9] = Must(hex.DecodeString(version2ID))(t)
	OK(t, p.Restore(&p.records, func(kernelcm.Keeper) (int32, bool) { return 8, true }))
	Equal(t, "what is to be taken back", p.TakeOps()[0].Kept,
		[]kernelcm.KeptFile{{Keeper: 1, PID: 8, IDs: []kernelcm.KeptID{{Key: 9, ID: 4, Role: kernelcm.Listener, Service: mad.SpaceTCP.Service(7)}}}})
	p.SaveAll(func() bool { return true })
	Equal(t, "the record, stored again", hex.EncodeToString(p.records[journal.KernelID][9]), version2ID)
}

func FuzzRestore(f *testing.F) {
	record, _ := hex.DecodeString(version2ID)
	f.Add(record)
	f.Fuzz(func(t *testing.T, record []byte) {
		p := newPod(t, true)
		p.records[journal.KernelID][9] = record
		if p.Restore(&p.records, func(kernelcm.Keeper) (int32, bool) { return 0, false }) != nil {
			return
		}
		p.report(kernelcm.Report{Kind: kernelcm.Failed, Key: 9, Err: kernelcm.ErrNotKept})
		p.wait(time.Hour)
		Equal(t, "the IDs left", len(p.links.all)+len(p.records[journal.KernelID]), 0)
	})
}
