package cmservice

import (
	"cmp"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// session is one client: a Go program's Client, or one librdmacm event channel.
type session struct {
	pod     *pod
	owner   cep.Owner
	token   podproto.Token
	dialect podproto.Dialect
	process nodeapi.Process
	// conns has one socket for Verbs, and for Commands one for each process.
	conns []*conn

	// Verbs.
	lastSeq uint32
	frames  frameLog
	written int

	// Commands. keeper is zero for a library that has none.
	keeper podproto.Token
	lines  map[uint32]*line
	beacon []byte
	rung   bool
	// epoch tells a ring from one sent while the library was emptying the beacon.
	epoch uint8
	// lent counts the events that the library holds, and taken all that it has passed on.
	lent  uint8
	taken uint32

	isChanged, dirty, closed, probing bool
}

func (c *conn) hello(frame []byte) error {
	var h podproto.Hello
	r := codec.Reader(frame)
	if h.Walk(&r); h.Version != podproto.Version {
		c.greet(cm.ErrInvalid.With("the client speaks protocol version %d, and the agent %d", h.Version, podproto.Version))
		return nil
	}
	if r.Err() != nil || h.Dialect != podproto.Verbs && h.Dialect != podproto.Commands {
		return podproto.ErrFrame
	}
	s, err := c.pod.sessionFor(&h, c.process)
	if err == nil && h.Dialect == podproto.Verbs {
		err = s.resume(h.Position)
	} else if err == nil {
		c.line, err = s.openLine(h.Position)
	}
	if c.greet(err); err == nil {
		c.session, s.conns = s, append(s.conns, c)
	}
	return nil
}

func (p *pod) sessionFor(h *podproto.Hello, process nodeapi.Process) (*session, error) {
	switch s := p.byToken[h.Token]; {
	case s != nil && s.dialect == h.Dialect:
		return s, nil
	case h.Resume || s != nil:
		return nil, cmp.Or(p.dismissed[h.Token].Err(), cm.ErrStaleHandle.With("the agent has no record of this client; its journal was lost"))
	case len(p.scopes) == 0:
		return nil, cm.ErrNoPort.With("the pod has no RDMA attachment any more")
	case len(p.sessions) >= p.agent.cfg.podClients:
		return nil, p.tooManyClients()
	}
	for p.nextOwner++; p.nextOwner == 0 || p.sessions[p.nextOwner] != nil; {
		p.nextOwner++
	}
	s := &session{pod: p, owner: p.nextOwner, token: h.Token, dialect: h.Dialect, keeper: h.Keeper, process: process, dirty: true}
	p.addSession(s)
	s.touch()
	return s, nil
}

func (p *pod) addSession(s *session) {
	if len(p.sessions) == 0 {
		p.agent.podsWithClients++
	}
	p.sessions[s.owner], p.byToken[s.token], p.nextOwner = s, s, max(p.nextOwner, s.owner)
	p.kernel.sessionOpened(s)
}

func (s *session) touch() {
	if !s.isChanged {
		s.isChanged = true
		s.pod.changed = append(s.pod.changed, s)
	}
}

// settle stores the turn's changes, and has them sent.
func (s *session) settle() {
	if s.isChanged = false; s.closed {
		s.erase()
		return
	}
	if s.dirty {
		s.save()
	}
	if s.dialect == podproto.Commands {
		s.ring()
	} else if c, ok := s.frames.seal(); ok {
		s.pod.store(journal.Frames, s.subKey(c.first), s.frames.bytes[len(s.frames.bytes)-c.size:])
		for _, conn := range s.conns {
			conn.queue()
		}
	}
}

// lose follows the closing of a socket while the agent runs.
func (s *session) lose(c *conn) {
	s.conns = slices.DeleteFunc(s.conns, func(o *conn) bool { return o == c })
	if c.line != nil && !slices.ContainsFunc(s.conns, func(o *conn) bool { return o.line == c.line }) {
		s.dropLine(c.line)
	}
	if len(s.conns) == 0 && s.dialect == podproto.Verbs {
		s.close()
	} else {
		s.probe(time.Millisecond)
	}
}

// probe closes a session without a socket once its beacon is gone too. Until
// then someone may come back for it: a forked child, or after a restart the client.
func (s *session) probe(pause time.Duration) {
	if s.closed || s.probing || len(s.conns) > 0 {
		return
	}
	if errors.Is(unix.Connect(s.pod.bell, &unix.SockaddrUnix{Name: s.token.Beacon()}), unix.ECONNREFUSED) {
		s.pod.touch()
		s.close()
		return
	}
	s.probing = true
	s.pod.agent.after(pause, func() {
		s.probing = false
		s.probe(min(2*pause, time.Second))
	})
}

// close ends the session and all its connections.
func (s *session) close() {
	if s.closed {
		return
	}
	p := s.pod
	s.closed = true
	for _, c := range slices.Clone(s.conns) {
		c.close()
	}
	if s.dialect == podproto.Commands {
		p.ids.CloseChannel(s.owner, math.MaxInt)
	}
	p.cm.DestroyAll(s.owner)
	p.kernel.sessionClosed(s)
	p.unread -= s.frames.count()
	p.history.departed(s)
	if delete(p.sessions, s.owner); len(p.sessions) == 0 {
		p.agent.podsWithClients--
	}
	delete(p.byToken, s.token)
	s.touch()
}

func (s *session) unread() int { return s.frames.count() + s.pod.ids.Queued(s.owner) }

// dismissLaggard closes the session that is furthest behind, if the pod is over its quota.
func (p *pod) dismissLaggard() bool {
	limit := p.agent.cfg.podEvents
	if _, events := p.ids.Usage(); p.unread+events <= limit {
		return false
	}
	worst := slices.MaxFunc(slices.Collect(maps.Values(p.sessions)), func(a, b *session) int { return a.unread() - b.unread() })
	err := cm.ErrOverflow.With("the pod had over %d unread events (setting pod-events), so the client with most of them was closed", limit)
	const remembered = 64
	if len(p.dismissed) >= remembered {
		clear(p.dismissed)
	}
	p.dismissed[worst.token] = podproto.FailureOf(err)
	p.log.Warn("closed a client that does not read its events", zap.Int32("pid", worst.process.PID))
	p.noteFailure(nodeapi.Failure{Reason: err.Error()})
	worst.close()
	return true
}
