package cep

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// job is a dialler and a listener on a wire with delays. Their consumers take one call after another.
type job struct {
	*fabric
	t                *testing.T
	dialler, server  *node
	agenda           []appointment
	callTakes        time.Duration
	busyUntil        map[*node]Time
	requests, closed int
	// copies says what becomes of a packet: the extra delay of each copy that arrives.
	copies func(*packet) []time.Duration
	// finished is when a consumer last heard anything.
	finished Time
}

type appointment struct {
	at Time
	do func()
}

const wireDelay = 50 * time.Microsecond

func arrivesOnce(*packet) []time.Duration { return []time.Duration{0} }

func newJob(t *testing.T, seed uint64, change func(*Port)) *job {
	j := &job{fabric: newFabric(seed), t: t, busyUntil: map[*node]Time{}, copies: arrivesOnce, callTakes: 100 * time.Microsecond}
	j.dialler, j.server = j.add(DefaultConfig(), mad.DefaultPKey), j.add(DefaultConfig(), mad.DefaultPKey)
	for _, n := range j.nodes {
		change(&n.ports[0])
		j.must(n.m.SetPort(n.ports[0]))
	}
	listener, _ := j.server.m.Create(1, cm.Options{})
	j.must(j.server.m.Listen(listener, cm.Listening{ServiceID: 1 << 40}))
	return j
}

func betweenAgents(p *Port) { p.Version = mad.VersionPrivate }
func withoutDevice(p *Port) { p.AgentsUseStandard = true }

func (j *job) must(err error) {
	if err != nil {
		j.t.Fatal(err)
	}
}

func (j *job) schedule(at Time, do func()) {
	i, _ := slices.BinarySearchFunc(j.agenda, at+1, func(a appointment, at Time) int { return cmp.Compare(a.at, at) })
	j.agenda = slices.Insert(j.agenda, i, appointment{at, do})
}

func (j *job) call(n *node, do func() error) {
	j.busyUntil[n] = max(j.busyUntil[n], j.now).add(j.callTakes)
	j.schedule(j.busyUntil[n], func() { j.must(do()) })
}

// consume has the server hang up as soon as a connection is up, so that every kind of message is needed.
func (j *job) consume(n *node, d *Delivery) {
	h := d.Endpoint
	j.finished = j.now
	switch d.Kind {
	case cm.EventRequest, cm.EventReply:
		if d.Kind == cm.EventRequest {
			j.requests++
		}
		j.call(n, func() error { return n.m.Accept(h, cm.Offer{}, Terms{}) })
	case cm.EventEstablished:
		if n == j.server {
			j.call(n, func() error { return n.m.Disconnect(h, nil) })
		}
	case cm.EventDisconnectRequest:
		j.call(n, func() error { return n.m.Disconnect(h, nil) })
	case cm.EventDisconnectReply:
		j.closed++
	case cm.EventMRA:
	default:
		j.t.Fatalf("%s got %v", n.name, d.Kind)
	}
}

// run makes and ends connections, and returns how long that took.
func (j *job) run(count int) time.Duration {
	for range count {
		m := j.dialler.m
		h, _ := m.Create(1, cm.Options{})
		request, _ := m.Prepare(j.dialler.pathTo(j.server, 0, 0), cm.Path{}, mad.RC)
		request.ServiceID = 1 << 40
		j.must(m.Connect(h, request, Terms{}))
	}
	for j.step() {
	}
	if j.requests != count || j.closed != count {
		j.t.Fatalf("of %d connections, %d were offered and %d closed", count, j.requests, j.closed)
	}
	return time.Duration(j.finished)
}

func (j *job) step() (more bool) {
	for _, n := range j.nodes {
		j.flush(n, func(d *Delivery) { j.consume(n, d) })
	}
	for _, p := range j.flight {
		for _, delay := range j.copies(&p) {
			j.schedule(j.now.add(wireDelay+delay), func() { j.arrive(&p) })
		}
	}
	j.flight = nil
	next := j.deadline()
	if len(j.agenda) > 0 && j.agenda[0].at <= next {
		first := j.agenda[0]
		j.agenda = j.agenda[1:]
		j.setTime(first.at)
		first.do()
		return true
	}
	if next == Never {
		return false
	}
	j.setTime(next)
	for _, n := range j.nodes {
		n.m.Expire(100)
	}
	return true
}

func (j *job) counters() (sum Counters) {
	for _, n := range j.nodes {
		sum.Add(n.m.Counters(1))
	}
	return sum
}

// loseFirst loses the first message of each of some kinds.
func (j *job) loseFirst(kinds ...Kind) {
	j.copies = func(p *packet) []time.Duration {
		i := slices.Index(kinds, KindOf(&p.MAD))
		if i < 0 {
			return arrivesOnce(p)
		}
		kinds = slices.Delete(kinds, i, i+1)
		return nil
	}
}

func TestOneLossIsRepairedSoon(t *testing.T) {
	for _, kind := range []Kind{KindREQ, KindREP, KindRTU, KindDREQ, KindDREP} {
		for name, ports := range map[string]func(*Port){"private": betweenAgents, "standard": withoutDevice} {
			j := newJob(t, 1, ports)
			j.loseFirst(kind)
			// Either end can notice the loss of a REP.
			if took, retries := j.run(1), j.counters().Retries; took > 50*time.Millisecond || retries == 0 || retries > 2 {
				t.Errorf("%s, with a %v lost: %v and %d retries", name, kind, took, retries)
			}
		}
	}
}

func TestLostInquiryIsRepeated(t *testing.T) {
	j := newJob(t, 1, betweenAgents)
	j.loseFirst(KindREQ, KindInquiry, KindReceipt)
	if took, retries := j.run(1), j.counters().Retries; took > 110*time.Millisecond || retries != 1 {
		t.Errorf("%v and %d retries", took, retries)
	}
}

// The consumers are slow enough for several early retries, and the wire reorders and duplicates.
func TestNoRetryWithoutLoss(t *testing.T) {
	for seed := range uint64(20) {
		j := newJob(t, seed, []func(*Port){betweenAgents, withoutDevice}[seed%2])
		count := []int{1, 300}[seed/2%2]
		j.callTakes = 3 * time.Second / time.Duration(3*count)
		j.copies = func(*packet) []time.Duration {
			jitter := func() time.Duration { return time.Duration(j.rand.Int64N(int64(2 * time.Millisecond))) }
			if j.rand.IntN(10) == 0 {
				return []time.Duration{jitter(), jitter()}
			}
			return []time.Duration{jitter()}
		}
		j.run(count)
		if c := j.counters(); c.Retries != 0 || c.Sent[KindReceipt] == 0 {
			t.Errorf("seed %d: %d retries and %d receipts", seed, c.Retries, c.Sent[KindReceipt])
		}
	}
}

func TestPromptAnswersNeedNoInquiry(t *testing.T) {
	j := newJob(t, 1, betweenAgents)
	j.run(50)
	if c := j.counters(); c.Sent[KindInquiry] != 0 {
		t.Errorf("%d inquiries", c.Sent[KindInquiry])
	}
}

func TestStormOnABadWire(t *testing.T) {
	const count = 500
	storm := func(seed uint64, ports func(*Port), lossPercent int) (took time.Duration, lost int, retries uint64) {
		j := newJob(t, seed, ports)
		j.copies = func(*packet) (delays []time.Duration) {
			if j.rand.IntN(100) < lossPercent {
				lost++
				return nil
			}
			for len(delays) == 0 || j.rand.IntN(20) == 0 {
				delays = append(delays, time.Duration(j.rand.Int64N(int64(time.Millisecond))))
			}
			return delays
		}
		took = j.run(count)
		return took, lost, j.counters().Retries
	}
	for seed := range uint64(20) {
		clean, _, _ := storm(seed, betweenAgents, 0)
		guessing, _, _ := storm(seed, func(*Port) {}, 1)
		took, lost, retries := storm(seed, betweenAgents, 1)
		if took > clean+150*time.Millisecond || took >= guessing || retries > uint64(2*lost) {
			t.Errorf("seed %d: %v, against %v without loss and %v with timers alone; %d retries for %d losses", seed, took, clean, guessing, retries, lost)
		}
	}
}

func TestPeersWithoutReceiptsGetEarlyRetries(t *testing.T) {
	asKernel := func(*packet) []time.Duration { return nil }
	// An earlier agent sees a plain probe.
	asEarlierAgent := func(p *packet) []time.Duration {
		clear(p.MAD.PrivateData())
		return arrivesOnce(p)
	}
	for _, peer := range []struct {
		name          string
		ports         func(*Port)
		takeInquiry   func(*packet) []time.Duration
		wantInquiries uint64
	}{{"a kernel", func(*Port) {}, asKernel, 0}, {"a kernel, without a device", withoutDevice, asKernel, maxIgnored},
		{"an earlier agent", betweenAgents, asEarlierAgent, 1}} {
		j := newJob(t, 1, peer.ports)
		var sent []time.Duration
		j.copies = func(p *packet) []time.Duration {
			if p.MAD.IsInquiry() {
				return peer.takeInquiry(p)
			}
			if p.MAD.Attr() == mad.AttrREQ {
				sent = append(sent, time.Duration(j.now))
			}
			if p.MAD.Attr() == mad.AttrREQ && len(sent) < 4 {
				return nil
			}
			return arrivesOnce(p)
		}
		j.run(1)
		if inquiries := j.counters().Sent[KindInquiry]; fmt.Sprint(sent) != "[0s 200ms 600ms 1.4s]" || inquiries != peer.wantInquiries {
			t.Errorf("%s got REQs at %v, and %d inquiries", peer.name, sent, inquiries)
		}
	}
}

func TestSpecTimerRemainsWhenNoReceiptComes(t *testing.T) {
	j := newJob(t, 1, betweenAgents)
	j.loseFirst(append(slices.Repeat([]Kind{KindReceipt}, 100), KindREQ)...)
	const interval = 4429185024 // the spec's, on this fabric
	if took := j.run(1); took < interval || took > interval+time.Millisecond {
		t.Errorf("it took %v", took)
	}
}

func TestRestartKeepsLookingForLosses(t *testing.T) {
	j := newJob(t, 1, betweenAgents)
	j.loseFirst(KindRTU)
	// The early timers have passed by then.
	j.callTakes = time.Second
	j.schedule(Time(1500*time.Millisecond), func() { j.must(j.boot(j.server)) })
	if took := j.run(1); took > 4500*time.Millisecond {
		t.Errorf("four calls of a second each took %v", took)
	}
}

// The peer may have refused the first copy and forgotten it, so the second must be marked.
func TestReceiptAfterOurStallLeavesTheRetryToTheTimer(t *testing.T) {
	j := newJob(t, 1, betweenAgents)
	m := j.dialler.m
	h, _ := m.Create(1, cm.Options{})
	request, _ := m.Prepare(j.dialler.pathTo(j.server, 0, 0), cm.Path{}, mad.RC)
	request.ServiceID = 1 << 40
	j.must(m.Connect(h, request, Terms{}))
	j.loseFirst(KindREQ)
	for m.Counters(1).Received[KindReceipt] == 0 {
		j.step()
	}
	j.setTime(j.now.add(time.Minute))
	m.Expire(0)
	if m.Counters(1).Retries != 0 {
		t.Fatal("it has sent the REQ before its timer")
	}
	m.Advance()
	m.Expire(1)
	if sent := m.Ready.Send; len(sent) != 1 || marksOf(&sent[0].MAD)&late == 0 {
		t.Errorf("it has sent %+v", sent)
	}
}

func TestReceiptTellsOnlyOfTheAskersConnections(t *testing.T) {
	j := newJob(t, 1, betweenAgents)
	stranger := j.add(DefaultConfig(), mad.DefaultPKey)
	m := j.dialler.m
	h, _ := m.Create(1, cm.Options{})
	request, _ := m.Prepare(j.dialler.pathTo(j.server, 0, 0), cm.Path{}, mad.RC)
	request.ServiceID = 1 << 40
	j.must(m.Connect(h, request, Terms{}))
	j.arrive(&packet{Datagram: m.Ready.Send[0]})
	info, _ := m.Info(h)
	for asker, want := range map[*node]mad.Positions{j.dialler: 0b10, stranger: 0} {
		inquiry := packet{Datagram: Datagram{Path: asker.pathTo(j.server, 0, 0)}}
		(&mad.Inquiry{ID: 1, Senders: []mad.CommID{info.LocalID + 1, info.LocalID}}).Encode(&inquiry.MAD, 1)
		j.server.m.Advance()
		j.arrive(&inquiry)
		j.server.m.Expire(0)
		if got := j.server.m.Ready.Send[0].MAD.Receipt(); got != (mad.Receipt{Inquiry: 1, Waiting: want}) {
			t.Errorf("%s got %+v", asker.name, got)
		}
	}
}

// Two pods share the peer's InfiniBand port, and each knows only of its own requests.
func TestInquiriesGoToOnePodOfAPort(t *testing.T) {
	j := newJob(t, 1, func(p *Port) { p.Version, p.Ethernet, p.LID = mad.VersionPrivate, false, 1 })
	m, pods := j.dialler.m, []netip.Addr{netip.MustParseAddr("192.0.2.7"), netip.MustParseAddr("192.0.2.8")}
	path := j.dialler.pathTo(j.server, 0, 0)
	path.RemoteLID, path.HopLimit = 2, 0
	for _, to := range []netip.Addr{pods[0], pods[1], pods[0], {}} {
		h, _ := m.Create(1, cm.Options{})
		request, _ := m.Prepare(path, cm.Path{}, mad.RC)
		request.ServiceID = 1 << 40
		if to.IsValid() {
			request.ServiceID = mad.SpaceTCP.Service(1)
			request.PrivateData = mad.IPHeader{Source: netip.AddrPortFrom(j.dialler.ip(0), 1), Destination: to}.Append(nil)
		}
		j.must(m.Connect(h, request, Terms{}))
	}
	asked := map[netip.Addr]int{}
	for m.Deadline() < Time(150*time.Millisecond) {
		m.Advance()
		j.setTime(m.Deadline())
		m.Expire(1)
		for _, d := range m.Ready.Send {
			inquiry := d.MAD.Inquiry()
			asked[inquiry.To] = len(inquiry.Senders)
			(&mad.Receipt{Inquiry: inquiry.ID, Waiting: 0b11}).Encode(&d.MAD, 0)
			m.Receive(&d)
		}
	}
	if fmt.Sprint(asked) != "map[192.0.2.7:2 192.0.2.8:1]" {
		t.Errorf("it has asked %v", asked)
	}
}
