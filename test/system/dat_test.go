package system

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/client/dat"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

type datSide struct {
	*dat.Adapter
	t      *testing.T
	events *dat.Dispatcher
}

func newDATSide(t *testing.T, c *client.Client) *datSide {
	a := dat.Open(c)
	t.Cleanup(func() { _ = a.Close() })
	return &datSide{a, t, a.NewDispatcher(16)}
}

func (s *datSide) endpoint() *dat.Endpoint {
	return Must(s.NewEndpoint(dat.EndpointConfig{Connection: s.events}))(s.t)
}

func (s *datSide) next(kind dat.EventKind) dat.Event {
	s.t.Helper()
	ev := Must(s.events.Wait(Context(s.t)))(s.t)
	Equal(s.t, "the event", ev.Kind, kind)
	return ev
}

func (s *datSide) connect(q dat.Qualifier, timeout time.Duration) *dat.Endpoint {
	e := s.endpoint()
	OK(s.t, e.Connect(Context(s.t), netip.MustParseAddr(ipB), q, timeout, []byte("hi")))
	return e
}

func TestDATPublicServicePoint(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t), Context(t)
	a, b := newDATSide(t, p.ca), newDATSide(t, p.cb)
	point := Must(b.NewPublicServicePoint(ctx, 1, b.events, nil))(t)
	Must(b.NewPublicServicePoint(ctx, 2, b.events, &dat.EndpointConfig{Connection: b.events}))(t)

	near := a.endpoint()
	Is(t, near.Connect(ctx, netip.MustParseAddr(ipB), 1, 0, nil), cm.ErrInvalid)
	Is(t, near.Connect(ctx, netip.MustParseAddr(ipB), 1, dat.Infinite, make([]byte, 57)), cm.ErrPrivateData)
	Equal(t, "after failing at once", near.State(), dat.Unconnected)
	OK(t, near.Connect(ctx, netip.MustParseAddr(ipB), 1, dat.Infinite, []byte("hi")))
	Is(t, near.Connect(ctx, netip.MustParseAddr(ipB), 1, dat.Infinite, nil), cm.ErrState)
	near.Complete(7)
	OK(t, b.next(dat.ConnectionRequested).Request.HandOff(ctx, 2))
	r := b.next(dat.ConnectionRequested).Request
	Equal(t, "the request", fmt.Sprint(r.Remote.Addr(), r.Qualifier, " ", string(r.PrivateData[:2]), " ", r.Endpoint.State()), ipA+" 2 hi tentative connection pending")
	OK(t, r.Accept(ctx, nil, []byte("yo")))
	Is(t, r.Reject(ctx, nil), cm.ErrStaleHandle)
	Equal(t, "the reply", string(a.next(dat.Established).PrivateData[:2]), "yo")
	Equal(t, "the completion that was held", a.next(dat.Completion).Cookie, 7)
	b.next(dat.Established)

	// Freed while it disconnects, an endpoint is silent, and its peer still hears.
	OK(t, near.Disconnect(ctx))
	if OK(t, near.Free()); near.State() != dat.Freed {
		t.Fatal("it is not freed")
	}
	b.next(dat.Disconnected)

	a = newDATSide(t, p.ca)
	near = a.connect(1, dat.Infinite)
	r = b.next(dat.ConnectionRequested).Request
	OK(t, point.Close())
	a.connect(1, dat.Infinite)
	a.next(dat.NonPeerRejected)
	select {
	case <-point.Freed():
		t.Fatal("freed before its last request was gone")
	default:
	}
	OK(t, r.Reject(ctx, []byte("no")))
	Equal(t, "the reject's data", string(a.next(dat.PeerRejected).PrivateData[:2]), "no")
	<-point.Freed()

	OK(t, near.Reset())
	OK(t, near.Connect(ctx, netip.MustParseAddr("198.51.100.1"), 1, dat.Infinite, nil))
	a.next(dat.Unreachable)
	a.connect(2, 300*time.Millisecond)
	r = b.next(dat.ConnectionRequested).Request
	a.next(dat.TimedOut)
	OK(t, r.Accept(ctx, nil, nil))
	b.next(dat.AcceptCompletionError)
}

func TestDATReservedServicePointAndOverflow(t *testing.T) {
	t.Parallel()
	p, ctx := newPair(t), Context(t)
	a, b := newDATSide(t, p.ca), newDATSide(t, p.cb)
	far := Must(b.NewEndpoint(dat.EndpointConfig{Connection: b.events, NewQP: func() (client.QP, error) { return newQP(9), nil }}))(t)
	point := Must(b.NewReservedServicePoint(ctx, 1, b.events, far))(t)
	Is(t, far.Free(), cm.ErrState)
	a.connect(1, dat.Infinite)
	r := b.next(dat.ConnectionRequested).Request
	a.connect(1, dat.Infinite)
	a.next(dat.NonPeerRejected)
	Equal(t, "no QP before it is needed", far.QP(), nil)
	OK(t, r.Accept(ctx, nil, nil))
	a.next(dat.Established)
	b.next(dat.Established)
	<-point.Freed()
	cli(t, p.b.Node, "disconnect", EstablishedConns(t, p.b.Node)[0].ID)
	b.next(dat.Broken)
	a.next(dat.Disconnected)

	small := b.NewDispatcher(1)
	Must(b.NewPublicServicePoint(ctx, 2, small, nil))(t)
	a.connect(2, dat.Infinite)
	a.connect(2, dat.Infinite)
	a.next(dat.NonPeerRejected)
	Equal(t, "the overflow names the dispatcher", Must(b.Async().Wait(ctx))(t).Full == small, true)
}
