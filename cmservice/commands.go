package cmservice

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// The Commands dialect carries librdmacm's writes, one at a time on each line.
// A channel's beacon is readable exactly while the channel has events. The agent
// keeps one ring in it for those that it has not lent to the library, and the
// reply that leaves none of those says to take the ring back.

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

// waiting counts the events that the library does not know of.
func (s *session) waiting() int { return s.pod.ids.Queued(s.owner) - int(s.lent) }

func (s *session) ring() {
	if s.rung || s.waiting() <= 0 {
		return
	}
	if s.rung = true; s.beacon == nil {
		s.beacon = abstractAddress(s.token.Beacon())
	}
	// If this fails the beacon is gone, or full of rings already.
	rawSendTo(s.pod.bell, []byte{s.epoch}, s.beacon)
}

func (s *session) setLent(count int) {
	s.dirty = s.dirty || count != int(s.lent)
	s.lent = uint8(count)
}

// collect drops the lent events that the program has had.
func (s *session) collect(taken uint32) {
	if count := int(min(taken-s.taken, uint32(s.lent))); taken != s.taken {
		s.pod.ids.Taken(s.owner, count)
		s.setLent(int(s.lent) - count)
		s.taken, s.dirty = taken, true
	}
}

// outdate tells a channel's processes, but for one, to forget their foreseen answers.
func (s *session) outdate(except *conn) {
	for _, c := range s.conns {
		if c != except && !c.outdated {
			w, at := podproto.Begin(c.out)
			c.out, c.outdated = podproto.End(&w, at), true
			c.queue()
		}
	}
}

// command runs one frame, and replies.
func (c *conn) command(frame []byte) error {
	var cmd podproto.Command
	r := codec.Reader(frame)
	if cmd.Walk(&r); r.Err() != nil || len(c.out) > podproto.MaxFrame {
		return podproto.ErrFrame
	}
	s, l, result := c.session, c.line, &c.pod.agent.result
	s.collect(cmd.Taken)
	result.Reset()
	recall := len(r.Buf) == 0
	switch {
	case recall:
		s.rung = false
		s.epoch++
	case cmd.Seq == l.seq && l.reply != nil:
		result.Errno, result.Response = unix.Errno(l.reply[0]), append(result.Response, l.reply[1:]...)
	default:
		recall = c.execute(&cmd, r.Buf, result)
	}
	if recall {
		s.setLent(0)
	} else if cmd.Borrow {
		// Each costs what fetching it would, or a pod could borrow the same ones for free.
		lent := c.pod.ids.Lend(s.owner, int(s.lent), result)
		c.pod.charge(lent - int(s.lent))
		s.setLent(lent)
	}
	takeBack := s.rung && s.waiting() <= 0
	s.rung = s.rung && !takeBack
	s.touch()

	w, at := podproto.Begin(c.out)
	w.Buf = append(w.Buf, byte(result.Errno), s.epoch)
	w.Bool(&takeBack)
	w.Bool(&recall)
	codec.Int(&w, &result.Changed)
	w.Bytes(&result.Response)
	w.Bytes(&result.Lent)
	w.Array(result.Foreseen)
	c.out, c.outdated = podproto.End(&w, at), false
	c.queue()
	return nil
}

// execute reports whether the command may have removed an event that is lent.
func (c *conn) execute(cmd *podproto.Command, written []byte, result *ucma.Result) (recall bool) {
	s, p, l := c.session, c.pod, c.line
	var from cep.Owner
	if other := p.byToken[cmd.From]; other != nil {
		from = other.owner
	}
	p.deliver()
	queued := p.ids.Queued(s.owner)
	p.ids.Execute(s.owner, from, written, result)
	recall = s.lent > 0 && p.ids.Queued(s.owner) < queued
	p.releaseEarly(false)
	p.deliver()
	l.seq, l.reply = cmd.Seq, append(append(l.reply[:0], byte(result.Errno)), result.Response...)
	if s.saveLine(l); result.Changed != 0 {
		s.outdate(c)
	}
	return recall
}

// commandHost is a pod as package ucma sees it.
type commandHost struct{ *pod }

func (h commandHost) Devices() []ucma.Device     { return h.devices }
func (h commandHost) Terms(p *cm.Path) cep.Terms { return h.terms(p) }

func (h commandHost) Store(kind journal.Kind, n uint64, record []byte) { h.store(kind, n, record) }

func (h commandHost) IsLocal(ip netip.Addr) bool {
	h.charge(routeLookUp)
	return h.isLocal(ip)
}

func (h commandHost) Resolve(d ucma.Destination, timeout time.Duration, done func(ucma.Route, error)) error {
	return h.resolve(d, timeout, done)
}

func (h commandHost) Pending(channel cep.Owner) {
	if s := h.sessions[channel]; s != nil {
		s.touch()
	}
}

func (h commandHost) Outdated(channel cep.Owner) {
	if s := h.sessions[channel]; s != nil {
		s.outdate(nil)
	}
}

func (commandHost) HasRoom() bool { return true }
