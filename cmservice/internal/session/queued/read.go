package queued

import (
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// readRing skips what is not a call. That can hurt only the pod which wrote it.
func (q *queue) readRing() {
	s := q.server
	q.markDirty()
	calls, tail := q.shared.Memory.AppendQueued(s.calls[:0], q.record.head)
	s.calls = calls
	if tail != q.record.head {
		q.record.head, q.saved = tail, false
	}
	// Only now does the memory show every event that was taken before those calls.
	q.collectTaken()
	for _, c := range q.active {
		if c.isGone && !c.record.Released {
			c.release()
		}
	}
	for frame, rest, _ := podproto.Next(calls); frame != nil; frame, rest, _ = podproto.Next(rest) {
		call, written, err := parseCall(frame)
		if err != nil {
			return
		}
		q.runQueued(&call, written)
	}
}

func (q *queue) collectTaken() {
	if q.shared == nil {
		return
	}
	for _, c := range q.active {
		c.collectTaken()
	}
}

func (q *queue) runQueued(call *podproto.Call, written []byte) {
	s, c := q.server, q.channel(call.Channel)
	q.record.seq, q.record.reply = call.Seq, q.record.reply[:0]
	switch {
	case c == nil:
	case call.Kind == podproto.CloseChannel:
		c.release()
	case call.Kind == podproto.Run:
		command := ucma.Queued{Channel: c.owner, Written: written}
		if ucma.IsBind(written) {
			command.Port = uint16(call.Argument)
		} else {
			command.Number = ucma.IDNumber(call.Argument)
		}
		if command.Number != 0 && q.credit > 0 {
			q.setCredit(q.credit - 1)
			command.Promised = true
		}
		s.ids.ExecuteQueued(&command, &s.result)
		s.logCommand(c, call, written, true)
	}
	s.host.Ran()
}

func parseCall(frame []byte) (call podproto.Call, written []byte, err error) {
	r := codec.Reader(frame)
	call.Walk(&r)
	if r.Err() != nil || call.Kind < podproto.Run || call.Kind > podproto.Sync {
		return call, nil, podproto.ErrFrame
	}
	return call, r.Buf, nil
}

// channel is nil for another queue's, and for one that the agent has closed.
func (q *queue) channel(token podproto.Token) *Channel {
	if c := q.server.byToken[token]; c != nil && c.queue == q {
		return c
	}
	return nil
}

func (s *Server) logCommand(c *Channel, call *podproto.Call, written []byte, queued bool) {
	if log := s.host.Debug(); log != nil {
		log.Debug("command", zap.Uint32("client", uint32(c.owner)), zap.Stringer("command", ucma.CommandOf(written)),
			zap.Uint32("seq", call.Seq), zap.Bool("queued", queued), zap.String("errno", unix.ErrnoName(s.result.Errno)))
	}
}
