package system

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/client/dat"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestDialAndListen(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t, quick...), Context(t)
	l := listen(t, p.cb, ":4420")
	for _, address := range []string{ipB + ":4420", "[2001:db8::2]:4420"} {
		accepted := make(chan *client.Conn, 1)
		go func() {
			r, _ := l.Next(ctx)
			c, _ := r.Accept(ctx, nil, append([]byte("re: "), r.PrivateData()[:5]...))
			accepted <- c
		}()
		near := Must((&client.Dialer{Client: p.ca, PrivateData: []byte("hello")}).Dial(ctx, address))(t)
		far := <-accepted
		Equal(t, "the reply", string(near.PrivateData()[:10]), "re: hello\x00")
		Equal(t, "the addresses", [2]string{far.LocalAddr().String(), far.RemoteAddr().String()}, [2]string{address, near.LocalAddr().String()})
		a, b := near.Info(), far.Info()
		Equal(t, "QPs and PSNs", fmt.Sprint(a.LocalQPN, a.RemoteQPN, a.SendPSN, a.ReceivePSN), fmt.Sprint(b.RemoteQPN, b.LocalQPN, b.ReceivePSN, b.SendPSN))
		OK(t, far.Disconnect(ctx))
		ended(t, near, client.ErrDisconnected)
	}

	go func() {
		r, _ := l.Next(ctx)
		_ = r.Reject(ctx, []byte("busy\x1b[2J"))
	}()
	err := Err(dial(t, p.ca, ipB+":4420"))
	Equal(t, "the reject's data", string(rejection(t, err).PrivateData[:4]), "busy")
	Fails(t, err, `"busy\x1b[2J"`)
	Equal(t, "the reason", rejection(t, Err(dial(t, p.ca, ipB+":1"))).Reason, mad.RejectInvalidServiceID)
	Is(t, Err((&client.Dialer{Client: p.ca, PrivateData: make([]byte, 57)}).Dial(ctx, ipB+":1")), cm.ErrPrivateData)
	Is(t, Err(dial(t, p.ca, "198.51.100.1:1")), cm.ErrNoPath)
	Is(t, Err(dial(t, p.ca, ipB)), cm.ErrInvalid)
	Is(t, Err((&client.ListenConfig{Client: p.cb}).Listen(ctx, ":4420")), cm.ErrServiceInUse)

	// A dial that is given up is withdrawn from the listener.
	impatient, cancel := context.WithCancel(ctx)
	gaveUp := make(chan error)
	go func() { gaveUp <- Err((&client.Dialer{Client: p.ca}).Dial(impatient, ipB+":4420")) }()
	request := Must(l.Next(ctx))(t)
	cancel()
	Is(t, <-gaveUp, context.Canceled)
	Equal(t, "the withdrawal", rejection(t, Err(request.Accept(ctx, nil, nil))).Reason != 0, true)
	OK(t, l.Close())
	Is(t, Err(l.Accept(ctx)), net.ErrClosed)
	Emptied(t, p.a.Node, p.b.Node)

	p.b.Node.Stop(syscall.SIGKILL)
	err = Err(dial(t, p.ca, ipB+":4420"))
	Equal(t, "no answer is typed", errors.As(err, new(*client.NoAnswerError)), true)
	Fails(t, err, "no answer to", "REQs")
	Is(t, Err(Must(p.b.Node.NewPod("unserved"))(t).Client()), client.ErrNoAgent)
}

func TestClientLeavesNoGoroutine(t *testing.T) {
	p := newPair(t)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	Is(t, Err(dial(t, p.ca, "198.51.100.1:1")), cm.ErrNoPath)
	c := Must(p.a.Client())(t)
	OK(t, dat.Open(c).Close())
	OK(t, c.Close())
	Is(t, Err(dial(t, c, ipB+":1")), net.ErrClosed)
}

// recordingQP notes what a connection does to its QP.
type recordingQP struct {
	number mad.QPN
	broken bool
	steps  chan string
}

func newQP(number mad.QPN) *recordingQP {
	return &recordingQP{number: number, steps: make(chan string, 16)}
}

func (q *recordingQP) Offer(_ mad.GUID, o *cm.Offer) error {
	o.QPN, o.InitiatorDepth = q.number, 2
	return nil
}
func (q *recordingQP) Fail()  { q.steps <- "fail" }
func (q *recordingQP) Reset() { q.steps <- "reset" }

func (q *recordingQP) Ready(c *cm.Connection) error {
	if q.broken {
		return errors.New("no such transition")
	}
	q.steps <- fmt.Sprint("ready ", c.RTR().RemoteQPN, " ", c.RTS().InitiatorDepth)
	return nil
}

func (q *recordingQP) untilReset() (steps []string) {
	for len(steps) == 0 || steps[len(steps)-1] != "reset" {
		steps = append(steps, <-q.steps)
	}
	return steps
}

func TestConnDrivesItsQP(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t), Context(t)
	near, far := newQP(11), newQP(22)
	l := Must((&client.ListenConfig{Client: p.cb, NewQP: func() (client.QP, error) { return far, nil }}).Listen(ctx, ":1"))(t)
	go func() {
		for Err(l.Accept(ctx)) == nil {
			continue
		}
	}()
	dialer := client.Dialer{Client: p.ca, QP: near}
	conn := Must(dialer.Dial(ctx, ipB+":1"))(t)
	Is(t, Err(dialer.Dial(ctx, ipB+":1")), cm.ErrQPInUse)
	OK(t, conn.Disconnect(ctx))
	Equal(t, "the active QP", near.untilReset(), []string{"ready 22 2", "fail", "reset"})
	Equal(t, "the passive QP", far.untilReset(), []string{"ready 11 2", "fail", "reset"})

	near.broken = true
	Fails(t, Err(dialer.Dial(ctx, ipB+":1")), "no such transition")
	Equal(t, "the QP that failed", near.untilReset(), []string{"fail", "reset"})
	far.untilReset()
	Contains(t, cli(t, p.b.Node, "why"), "no QP available")
}

func (*recordingQP) Migrate() error { return nil }

// TestEveryVerb takes each verb and event through the Go API, the pod protocol and the wire.
func TestEveryVerb(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t), Context(t)
	qa, qb := p.ca.NewQueue(), p.cb.NewQueue()
	create := func(q *client.Queue) *client.Endpoint { return Must(q.Create(ctx, cm.Options{TimeWaitEvent: true}))(t) }
	next := func(q *client.Queue, kind cm.EventKind, data string) client.Event {
		t.Helper()
		ev := Must(q.Wait(ctx))(t)
		for ev.Kind == cm.EventMRA && kind != cm.EventMRA { // on a busy machine, an early retry brings one
			ev = Must(q.Wait(ctx))(t)
		}
		Equal(t, "the event", fmt.Sprint(ev.Kind, " ", string(bytes.TrimRight(ev.PrivateData(), "\x00"))), fmt.Sprint(kind, " ", data))
		return ev
	}
	path := func(c *client.Client, to string) cm.Path {
		return Must(c.Resolve(ctx, netip.Addr{}, netip.MustParseAddr(to)))(t).Defaults.Path
	}
	primary, alternate := path(p.ca, ipB), path(p.ca, "2001:db8::2")
	Equal(t, "the path by GID", Must(p.ca.ResolveGID(ctx, primary.LocalGID, primary.RemoteGID))(t).Defaults.Path, primary)

	front, back, active := create(qb), create(qb), create(qa)
	OK(t, front.Listen(ctx, cm.Listening{ServiceID: 1, Filter: cm.Filter{Discriminator: []byte("x"), Offset: 1}}))
	OK(t, back.Listen(ctx, cm.Listening{ServiceID: 2}))
	r := Must(p.ca.Prepare(ctx, primary, alternate, mad.RC))(t)
	r.ServiceID, r.PrivateData = 1, []byte("ax")
	OK(t, active.Connect(ctx, r))
	Is(t, active.Disconnect(ctx, nil), cm.ErrState)
	OK(t, next(qb, cm.EventRequest, "ax").Endpoint.HandOff(ctx, 2))
	ev := next(qb, cm.EventRequest, "ax")
	passive := ev.Endpoint
	Equal(t, "the listener", ev.Listener == back, true)
	OK(t, passive.MRA(ctx, time.Minute, []byte("wait")))
	for ev.Kind != cm.EventMRA || !bytes.HasPrefix(ev.PrivateData(), []byte("wait")) {
		ev = Must(qa.Wait(ctx))(t)
	}
	Is(t, passive.Accept(ctx, cm.Offer{PrivateData: make([]byte, 197)}), cm.ErrPrivateData)
	go func() {
		next(qa, cm.EventReply, "yes")
		_ = active.Accept(ctx, cm.Offer{PrivateData: []byte("go")})
	}()
	done := Must(passive.AcceptAndWait(ctx, cm.Offer{PrivateData: []byte("yes")}))(t)
	Equal(t, "the RTU's data", string(done.PrivateData()[:2]), "go")
	next(qa, cm.EventEstablished, "")

	former := Must(active.ForceMigration(ctx, newQP(0)))(t)
	Must(passive.Migrated(ctx))(t)
	Is(t, passive.LoadAlternate(ctx, former, nil), cm.ErrRole)
	OK(t, active.LoadAlternate(ctx, former, []byte("lap")))
	Equal(t, "the path on offer", next(qb, cm.EventAltPathRequest, "lap").Info.Alternate.RemoteGID, primary.LocalGID)
	OK(t, passive.AnswerAlternate(ctx, mad.APLoaded, []byte("apr")))
	ev = next(qa, cm.EventAltPathReply, "apr")
	Equal(t, "the status", ev.AltPathStatus(), mad.APLoaded)
	Equal(t, "the primary now", Must(active.Info(ctx))(t).Primary.RemoteGID, alternate.RemoteGID)

	OK(t, passive.Disconnect(ctx, []byte("bye")))
	next(qa, cm.EventDisconnectRequest, "bye")
	OK(t, active.Disconnect(ctx, []byte("ok")))
	next(qb, cm.EventDisconnectReply, "ok")
	next(qa, cm.EventTimeWaitOver, "")
	next(qb, cm.EventTimeWaitOver, "")

	// The same two endpoints, now peer to peer, and established before the RTU.
	for e, path := range map[*client.Endpoint]cm.Path{active: primary, passive: path(p.cb, ipA)} {
		OK(t, e.SetOptions(ctx, cm.Options{}))
		OK(t, e.Connect(ctx, cm.Request{ServiceID: 3, Path: path, Peer: true, Transport: mad.UC}))
	}
	loser, queue := active, qa
	if Must(active.Info(ctx))(t).LocalGUID > Must(passive.Info(ctx))(t).LocalGUID {
		loser, queue = passive, qb
	}
	next(queue, cm.EventRequest, "")
	OK(t, loser.Accept(ctx, cm.Offer{}))
	OK(t, loser.Establish(ctx))
	next(queue, cm.EventEstablished, "")
	active.Destroy()
	passive.Destroy()
	Is(t, active.Cancel(ctx), cm.ErrStaleHandle)

	OK(t, back.Cancel(ctx))
	next(qb, cm.EventCancelled, "")
	OK(t, back.Listen(ctx, cm.Listening{ServiceID: 2, Datagram: true, Notify: true}))
	OK(t, create(qa).Query(ctx, cm.Query{ServiceID: 2, Path: primary, PrivateData: []byte("who")}))
	OK(t, next(qb, cm.EventSIDRRequest, "who").Endpoint.Respond(ctx, cm.Resolution{QPN: 5, QKey: 6, PrivateData: []byte("me")}))
	ev = next(qa, cm.EventSIDRReply, "me")
	Equal(t, "the QP and its key", fmt.Sprint(ev.Resolution().QPN, ev.Resolution().QKey), "5 6")
}
