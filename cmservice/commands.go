package cmservice

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/ucma"
)

// The Commands dialect carries librdmacm's writes, one at a time on each line.
// A channel's beacon holds a datagram exactly while the channel has events: the
// agent rings it, and the reply that empties the queue says to take the ring back.

// maxLines bounds the processes that share one channel.
const maxLines = 256

// line is one process's connection to a channel. It keeps its last reply, for
// a command that is sent again after a restart.
type line struct {
	number, seq uint32
	reply       []byte
}

func (s *session) openLine(number uint32) (*line, error) {
	if s.lines == nil {
		s.lines = map[uint32]*line{}
	}
	if s.lines[number] == nil {
		if len(s.lines) >= maxLines {
			return nil, cm.ErrLimit.With("%d processes share the event channel", maxLines)
		}
		s.lines[number] = &line{number: number}
	}
	return s.lines[number], nil
}

func (s *session) dropLine(l *line) {
	delete(s.lines, l.number)
	s.pod.store(journal.Line, s.subKey(l.number), nil)
}

func (s *session) ring() {
	if !s.rung && s.pod.ids.Queued(s.owner) > 0 {
		s.rung = true
		// If this fails the beacon is gone, or full of rings already.
		_ = unix.Sendto(s.pod.bell, []byte{0}, unix.MSG_DONTWAIT, &unix.SockaddrUnix{Name: s.token.Beacon()})
	}
}

// command runs a frame: a sequence number, the token of the channel that
// MIGRATE_ID names, and what the program wrote. If it wrote nothing, the library
// has emptied the beacon and wants it rung again if events wait.
func (c *conn) command(frame []byte) error {
	s, p, l := c.session, c.pod, c.line
	var seq uint32
	var from podproto.Token
	r := codec.Reader(frame)
	codec.Int(&r, &seq)
	if codec.Int(&r, &from); r.Err() != nil || len(c.out) > podproto.MaxFrame {
		return podproto.ErrFrame
	}
	result := &p.agent.result
	result.Errno, result.Response, result.Foreseen = 0, result.Response[:0], result.Foreseen[:0]
	switch {
	case len(r.Buf) == 0:
		s.rung = false
	case seq == l.seq && l.reply != nil:
		result.Errno, result.Response = unix.Errno(l.reply[0]), append(result.Response, l.reply[1:]...)
	default:
		var old cep.Owner
		if other := p.byToken[from]; other != nil {
			old = other.owner
		}
		p.deliver()
		p.ids.Execute(s.owner, old, r.Buf, result)
		p.releaseEarly(false)
		p.deliver()
		l.seq, l.reply = seq, append(append(l.reply[:0], byte(result.Errno)), result.Response...)
		s.saveLine(l)
	}
	takeBack := s.rung && p.ids.Queued(s.owner) == 0
	s.rung = s.rung && !takeBack
	s.touch()

	w, at := podproto.Begin(c.out)
	w.Buf = append(w.Buf, byte(result.Errno))
	w.Bool(&takeBack)
	w.Bytes(&result.Response)
	w.Array(result.Foreseen)
	c.out = podproto.End(&w, at)
	c.queue()
	return nil
}

// commandHost is a pod as package ucma sees it.
type commandHost struct{ *pod }

func (h commandHost) Devices() []ucma.Device     { return h.devices }
func (h commandHost) Terms(p *cm.Path) cep.Terms { return h.terms(p) }

func (h commandHost) Store(kind journal.Kind, n uint64, record []byte) { h.store(kind, n, record) }

func (h commandHost) IsLocal(ip netip.Addr) bool {
	h.charge(routeLookUp)
	hop, err := gsi.FindHop(h.routes.netlink, netip.Addr{}, ip, 0)
	return err == nil && hop.Local
}

func (h commandHost) Resolve(d ucma.Destination, timeout time.Duration, done func(ucma.Route, error)) error {
	return h.resolve(d, timeout, done)
}

func (h commandHost) Pending(channel cep.Owner) {
	if s := h.sessions[channel]; s != nil {
		s.touch()
	}
}
