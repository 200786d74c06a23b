package ucma

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
)

// needs says what must hold before a command runs.
type needs struct {
	// idAt is where the command's structure has its ID, if hasID.
	hasID bool
	idAt  uintptr
	// device means that the ID must have one.
	device bool
	// room is the least for the response.
	room uintptr
}

const (
	questionID = unsafe.Offsetof(ucmabi.Question{}.ID)
	orderID    = unsafe.Offsetof(ucmabi.Order{}.ID)
	routeRoom  = unsafe.Sizeof(ucmabi.RouteResponse{}) - ucmabi.OptionalTail
)

var needsOf = [ucmabi.NumCommands]needs{
	ucmabi.CreateID:        {room: wordRoom},
	ucmabi.DestroyID:       {hasID: true, idAt: questionID, room: wordRoom},
	ucmabi.BindIP:          {hasID: true, idAt: unsafe.Offsetof(ucmabi.BindIPArgs{}.ID)},
	ucmabi.Bind:            {hasID: true, idAt: unsafe.Offsetof(ucmabi.BindArgs{}.ID)},
	ucmabi.ResolveIP:       {hasID: true, idAt: unsafe.Offsetof(ucmabi.ResolveIPArgs{}.ID)},
	ucmabi.ResolveAddr:     {hasID: true, idAt: unsafe.Offsetof(ucmabi.ResolveAddrArgs{}.ID)},
	ucmabi.ResolveRoute:    {hasID: true, idAt: orderID, device: true},
	ucmabi.QueryRoute:      {hasID: true, idAt: questionID, room: routeRoom},
	ucmabi.Query:           {hasID: true, idAt: questionID},
	ucmabi.InitQPAttr:      {hasID: true, idAt: questionID, device: true, room: unsafe.Sizeof(ucmabi.QPAttributes{})},
	ucmabi.Listen:          {hasID: true, idAt: orderID},
	ucmabi.Connect:         {hasID: true, idAt: unsafe.Offsetof(ucmabi.ConnectArgs{}.ID), device: true},
	ucmabi.Accept:          {hasID: true, idAt: unsafe.Offsetof(ucmabi.AcceptArgs{}.ID), device: true},
	ucmabi.Reject:          {hasID: true, idAt: unsafe.Offsetof(ucmabi.RejectArgs{}.ID), device: true},
	ucmabi.Disconnect:      {hasID: true, idAt: orderID, device: true},
	ucmabi.Notify:          {hasID: true, idAt: orderID, device: true},
	ucmabi.SetOption:       {hasID: true, idAt: unsafe.Offsetof(ucmabi.SetOptionArgs{}.ID)},
	ucmabi.JoinIPMulticast: {hasID: true, idAt: unsafe.Offsetof(ucmabi.JoinIPArgs{}.ID), device: true, room: wordRoom},
	ucmabi.JoinMulticast:   {hasID: true, idAt: unsafe.Offsetof(ucmabi.JoinArgs{}.ID), device: true, room: wordRoom},
	ucmabi.LeaveMulticast:  {room: wordRoom},
	ucmabi.WriteEvent:      {hasID: true, idAt: unsafe.Offsetof(ucmabi.WriteEventArgs{}.ID)},
}

// Execute runs what a program wrote to a channel. An option's value follows
// its command; from is the channel that MIGRATE_ID's descriptor stands for.
func (s *Space) Execute(channel, from cep.Owner, written []byte, r *Result) {
	s.execute(call{channel: channel, from: from, result: r}, written)
}

func (s *Space) execute(given call, written []byte) {
	c, r := &s.running, given.result
	*c = given
	r.Reset()
	cmd := CommandOf(written)
	if cmd >= ucmabi.NumCommands {
		r.Errno = unix.EINVAL
		return
	}
	header, rest := ucmabi.View[ucmabi.Header](written), written[headerSize:]
	c.size, c.room = int(header.Size), int(header.Room)
	if c.size > len(rest) {
		r.Errno = unix.EINVAL
		return
	}
	copy(c.in[:], rest[:c.size])
	c.option = rest[c.size:]
	r.Errno = s.check(cmd, c)
	if r.Errno == 0 {
		r.Errno = s.run(cmd, c)
	}
	if r.Errno != 0 {
		r.Response = r.Response[:0]
	}
	r.Response = r.Response[:min(len(r.Response), c.room)]
	// A command on the wrong channel has failed, and the right one keeps its answers.
	if c.id == nil || c.id.channel != c.channel {
		return
	}
	if s.ids.unpacked[c.id.number] == c.id {
		r.Subject = c.id.number
	}
	if cmd == ucmabi.Query || cmd == ucmabi.QueryRoute || cmd == ucmabi.InitQPAttr {
		return
	}
	// An option leaves the library its rules.
	if cmd != ucmabi.SetOption {
		c.id.hasAnswers = false
	}
	if r.Subject != 0 {
		s.ids.save(c.id)
	}
}

// check finds the command's ID, and fails as Linux would before it looks at anything else.
func (s *Space) check(cmd ucmabi.Command, c *call) unix.Errno {
	needs := &needsOf[cmd]
	if c.room < int(needs.room) {
		return unix.ENOSPC
	}
	if !needs.hasID {
		return 0
	}
	c.id = s.ids.find(*ucmabi.View[IDNumber](c.in[needs.idAt:]))
	switch {
	case c.id == nil:
		return unix.ENOENT
	case c.id.channel != c.channel:
		return unix.EINVAL
	case c.id.state == removed && cmd != ucmabi.DestroyID:
		return unix.ENXIO
	case needs.device && s.host.Devices().at(c.id.port) == nil:
		return unix.EINVAL
	}
	return 0
}

func (s *Space) run(cmd ucmabi.Command, c *call) unix.Errno {
	switch cmd {
	case ucmabi.CreateID:
		return s.createID(c)
	case ucmabi.DestroyID:
		return s.destroyID(c)
	case ucmabi.MigrateID:
		return s.migrateID(c)
	case ucmabi.SetOption:
		return s.setOption(c)
	case ucmabi.WriteEvent:
		return s.writeEvent(c)
	case ucmabi.BindIP:
		return s.binder.bindIP(c)
	case ucmabi.Bind:
		return s.binder.bindAny(c)
	case ucmabi.Listen:
		return s.listen(c)
	case ucmabi.ResolveIP:
		return s.finder.resolveIP(c)
	case ucmabi.ResolveAddr:
		return s.finder.resolveAny(c)
	case ucmabi.ResolveRoute:
		return s.finder.resolveRoute(c)
	case ucmabi.Query:
		return s.queries.query(c)
	case ucmabi.QueryRoute:
		return s.queries.queryRoute(c)
	case ucmabi.InitQPAttr:
		return s.queries.initQPAttr(c)
	case ucmabi.Connect:
		return s.connector.connect(c)
	case ucmabi.Accept:
		return s.connector.accept(c)
	case ucmabi.Reject:
		return s.connector.reject(c)
	case ucmabi.Disconnect:
		return s.connector.disconnect(c)
	case ucmabi.Notify:
		return s.connector.notify(c)
	case ucmabi.JoinIPMulticast:
		return s.joinIP(c)
	case ucmabi.JoinMulticast:
		return s.joinAny(c)
	case ucmabi.LeaveMulticast:
		return s.leave(c)
	case ucmabi.GetOption:
		return unix.ENOSYS
	default:
		// Events go to the library as datagrams, so it never sends GetEvent.
		// ResolveIBService fails as on a kernel from before that command.
		return unix.EINVAL
	}
}

func (s *Space) setOption(c *call) unix.Errno {
	args := argsOf[ucmabi.SetOptionArgs](c)
	i, level, name, value := c.id, args.Level, args.Name, c.option
	if level == ucmabi.LevelIB && name == ucmabi.OptionPath {
		return s.finder.setPath(i, value)
	}
	if level != ucmabi.LevelID || name > ucmabi.OptionAckTimeout {
		return unix.ENOSYS
	}
	sizes := [...]int{ucmabi.OptionTOS: 1, ucmabi.OptionReuseAddr: 4, ucmabi.OptionAFOnly: 4, ucmabi.OptionAckTimeout: 1}
	if len(value) != sizes[name] {
		return unix.EINVAL
	}
	switch on := slices.Max(value) != 0; {
	case name == ucmabi.OptionTOS:
		i.tos, i.tosSet = value[0], true
	case name == ucmabi.OptionReuseAddr && ((on && i.state != listening) || i.state == idle):
		s.binder.rebind(i, func() { i.reuseAddr = on })
	case name == ucmabi.OptionAFOnly && (i.state == idle || i.state == addrBound):
		s.binder.rebind(i, func() { i.afOnly, i.afOnlySet = on, true })
	case name == ucmabi.OptionAckTimeout && (i.qpType == ucmabi.QPRC || i.qpType == ucmabi.QPXRCInitiator):
		i.ackTimeout, i.ackTimeoutSet = value[0], true
	default:
		return unix.EINVAL
	}
	return 0
}

// writeEvent queues an event of the program's own. librdmacm reports with one, too,
// that rdma_resolve_addrinfo has finished.
func (s *Space) writeEvent(c *call) unix.Errno {
	args := argsOf[ucmabi.WriteEventArgs](c)
	kind := args.Kind
	switch {
	case kind != ucmabi.User && kind != ucmabi.Internal, c.id.uid == 0:
		return unix.EINVAL
	case s.channels.events >= s.cfg.MaxOwnEvents:
		return unix.ENOMEM
	}
	s.channels.report(c.id, kind, args.Status, func(e *ucmabi.EventResponse) { copy(ucmabi.Bytes(&e.Datagram), args.Argument[:]) })
	return 0
}
