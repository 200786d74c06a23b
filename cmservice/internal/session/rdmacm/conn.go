package rdmacm

import (
	"encoding/binary"
	"slices"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// processConn is one process's socket, which has one command at a time.
type processConn struct {
	session   *Session
	process   *process
	hasOutput func()
	out       []byte
	// invalidated means that the library has been told to forget its answers since its last reply.
	invalidated bool
}

func (c *processConn) Owner() cep.Owner { return c.session.owner }
func (c *processConn) Output() []byte   { return c.out }
func (c *processConn) Wrote(n int)      { c.out = c.out[:copy(c.out, c.out[n:])] }

func (c *processConn) Close() {
	s := c.session
	s.conns = slices.DeleteFunc(s.conns, func(other *processConn) bool { return other == c })
	if !slices.ContainsFunc(s.conns, func(other *processConn) bool { return other.process == c.process }) {
		s.dropProcess(c.process)
	}
}

// invalidate sends an empty frame.
func (c *processConn) invalidate() {
	if c.invalidated {
		return
	}
	w, at := podproto.Begin(c.out)
	c.out, c.invalidated = podproto.End(&w, at), true
	c.hasOutput()
}

// Handle runs one command, and replies.
func (c *processConn) Handle(frame []byte) error {
	var cmd podproto.Command
	r := codec.Reader(frame)
	cmd.Walk(&r)
	// A library reads each reply before it sends its next command.
	if r.Err() != nil || len(c.out) > podproto.MaxFrame {
		return podproto.ErrFrame
	}
	s, result, written := c.session, &c.session.server.result, r.Buf
	s.dropTaken(cmd.Taken)
	result.Reset()
	repeat := cmd.Seq == c.process.seq && c.process.reply != nil
	var refetch bool
	switch {
	case len(written) == 0:
		// The library has emptied the event socket, and holds no event.
		refetch = true
		s.signalled = false
		s.epoch++
	case repeat:
		result.Errno = unix.Errno(c.process.reply[0])
		result.Response = append(result.Response, c.process.reply[1:]...)
	default:
		refetch = c.execute(&cmd, written, result)
	}
	if log := s.server.host.Debug(); log != nil && len(written) >= 4 {
		log.Debug("command", zap.Uint32("client", uint32(s.owner)), zap.Stringer("command", ucmabi.Command(binary.LittleEndian.Uint32(written))),
			zap.Uint32("seq", cmd.Seq), zap.Bool("repeat", repeat), zap.String("errno", unix.ErrnoName(result.Errno)))
	}
	if refetch {
		s.setPrefetched(0)
	} else if cmd.Prefetch {
		s.setPrefetched(s.server.ids.Prefetch(s.owner, int(s.record.Prefetched), result))
	}
	c.reply(result, refetch)
	s.server.host.MarkDirty(s.owner)
	return nil
}

// execute reports whether the command may have removed an event that the library holds.
func (c *processConn) execute(cmd *podproto.Command, written []byte, result *ucma.Result) (refetch bool) {
	s, p := c.session, c.process
	queued := s.Unread()
	s.server.ids.Execute(s.owner, s.server.owners[cmd.From], written, result)
	p.seq = cmd.Seq
	p.reply = append(append(p.reply[:0], byte(result.Errno)), result.Response...)
	s.saveReply(p)
	if result.Changed != 0 {
		s.invalidate(c)
	}
	return s.record.Prefetched > 0 && s.Unread() < queued
}

func (c *processConn) reply(result *ucma.Result, refetch bool) {
	s := c.session
	removeSignal := s.signalled && s.unfetched() <= 0
	if removeSignal {
		s.signalled = false
	}
	w, at := podproto.Begin(c.out)
	w.Buf = append(w.Buf, byte(result.Errno), s.epoch)
	w.Bool(&removeSignal)
	w.Bool(&refetch)
	codec.Int(&w, &result.Changed)
	w.Bytes(&result.Response)
	w.Bytes(&result.Events)
	w.Array(result.Answers)
	c.out, c.invalidated = podproto.End(&w, at), false
	c.hasOutput()
}
