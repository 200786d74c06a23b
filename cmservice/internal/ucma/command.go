package ucma

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// call is one command being run.
type call struct {
	channel cep.Owner
	// in is the command's structure, of size bytes and padded with zeros; out is the room for the response.
	in        [maxCommand]byte
	size, out int
	// option is what SET_OPTION points at; from is MIGRATE_ID's old channel.
	option []byte
	from   cep.Owner
	// number is what the library has called a new ID, or zero.
	number IDNumber
	id     *id
	result *Result
}

func (c *call) u32(offset int) uint32 { return le.Uint32(c.in[offset:]) }

// respond makes a zeroed response of the given size.
func (c *call) respond(size int) []byte {
	c.result.Response = append(c.result.Response[:0], make([]byte, size)...)
	return c.result.Response
}

// Result is a command's outcome. Its slices are reused by the next Execute.
type Result struct {
	Errno    unix.Errno
	Response []byte
	// Subject is the ID, if any, that the command was about and that still exists.
	Subject IDNumber
	// Rule is empty, or lets any ID of its class queue the same command.
	Rule []byte
}

// Reset empties the result, and keeps its buffers.
func (r *Result) Reset() {
	*r = Result{Response: r.Response[:0], Rule: r.Rule[:0]}
}

const noID = -1

// commands gives, for each command, where its ID is, whether that must have a
// device, the least room for its response, and what it does.
var commands = [ucmabi.NumCommands]struct {
	idAt        int
	needsDevice bool
	minOut      int
	run         func(*Space, *call) unix.Errno
}{
	ucmabi.CreateID:        {noID, false, 4, (*Space).createID},
	ucmabi.DestroyID:       {8, false, 4, (*Space).destroyID},
	ucmabi.BindIP:          {36, false, 0, (*Space).bindIP},
	ucmabi.Bind:            {0, false, 0, (*Space).bindAny},
	ucmabi.ResolveIP:       {56, false, 0, (*Space).resolveIP},
	ucmabi.ResolveAddr:     {0, false, 0, (*Space).resolveAny},
	ucmabi.ResolveRoute:    {0, true, 0, (*Space).resolveRoute},
	ucmabi.QueryRoute:      {8, false, routeRespSize - optionalTail, (*Space).queryRoute},
	ucmabi.Query:           {8, false, 0, (*Space).query},
	ucmabi.InitQPAttr:      {8, true, qpAttrSize, (*Space).initQPAttr},
	ucmabi.Listen:          {0, false, 0, (*Space).listen},
	ucmabi.Connect:         {connParamSize, true, 0, (*Space).connect},
	ucmabi.Accept:          {8 + connParamSize, true, 0, (*Space).accept},
	ucmabi.Reject:          {0, true, 0, (*Space).reject},
	ucmabi.Disconnect:      {0, true, 0, (*Space).disconnect},
	ucmabi.Notify:          {0, true, 0, (*Space).notify},
	ucmabi.SetOption:       {8, false, 0, (*Space).setOption},
	ucmabi.MigrateID:       {noID, false, 0, (*Space).migrateID},
	ucmabi.GetOption:       {noID, false, 0, fails(unix.ENOSYS)},
	ucmabi.JoinIPMulticast: {44, true, 4, (*Space).joinIP},
	ucmabi.JoinMulticast:   {16, true, 4, (*Space).joinAny},
	ucmabi.LeaveMulticast:  {noID, false, 4, (*Space).leave},
	ucmabi.WriteEvent:      {0, false, 0, (*Space).writeEvent},
	// Events go to the library as datagrams, so it never asks for one.
	ucmabi.GetEvent: {noID, false, 0, fails(unix.EINVAL)},
	// As on a kernel from before this command.
	ucmabi.ResolveIBService: {noID, false, 0, fails(unix.EINVAL)},
}

func fails(errno unix.Errno) func(*Space, *call) unix.Errno {
	return func(*Space, *call) unix.Errno { return errno }
}

// Execute runs what a program wrote to a channel. An option's value follows
// its command; from is the channel that MIGRATE_ID's descriptor stands for.
func (s *Space) Execute(channel, from cep.Owner, written []byte, r *Result) {
	s.execute(call{channel: channel, from: from, result: r}, written)
}

// header is the size of what precedes each command.
const header = 8

func (s *Space) execute(given call, written []byte) {
	c, r := &s.running, given.result
	*c = given
	r.Reset()
	if len(written) < header || ucmabi.Command(le.Uint32(written)) >= ucmabi.NumCommands || header+int(le.Uint16(written[4:])) > len(written) {
		r.Errno = unix.EINVAL
		return
	}
	cmd, end := ucmabi.Command(le.Uint32(written)), header+int(le.Uint16(written[4:]))
	c.size, c.out, c.option = end-header, int(le.Uint16(written[6:])), written[end:]
	copy(c.in[:], written[header:end])
	r.Errno = s.run(cmd, c)
	if r.Errno != 0 {
		r.Response = r.Response[:0]
	}
	r.Response = r.Response[:min(len(r.Response), c.out)]
	// A command on the wrong channel has failed, and the right one keeps its answers.
	if c.id == nil || c.id.channel != c.channel {
		return
	}
	if s.ids[c.id.number] == c.id {
		r.Subject = c.id.number
	}
	if cmd == ucmabi.Query || cmd == ucmabi.QueryRoute || cmd == ucmabi.InitQPAttr {
		return
	}
	// An option leaves the library its rules.
	if cmd != ucmabi.SetOption {
		c.id.hasPrefetched = false
	}
	if r.Subject != 0 {
		s.save(c.id)
	}
}

func (s *Space) run(cmd ucmabi.Command, c *call) unix.Errno {
	how := &commands[cmd]
	if c.out < how.minOut {
		return unix.ENOSPC
	}
	if how.idAt != noID {
		c.id = s.find(IDNumber(c.u32(how.idAt)))
		switch {
		case c.id == nil:
			return unix.ENOENT
		case c.id.channel != c.channel:
			return unix.EINVAL
		case c.id.state == removed && cmd != ucmabi.DestroyID:
			return unix.ENXIO
		case how.needsDevice && s.device(c.id) == nil:
			return unix.EINVAL
		}
	}
	return how.run(s, c)
}

func (s *Space) createID(c *call) unix.Errno {
	space, t := mad.PortSpace(le.Uint16(c.in[16:])), ucmabi.QPType(c.in[18])
	switch space {
	case mad.SpaceTCP:
		t = ucmabi.QPRC
	case mad.SpaceUDP, mad.SpaceIPoIB:
		t = ucmabi.QPUD
	case mad.SpaceIB:
	default:
		return unix.EINVAL
	}
	switch {
	case c.number == 0:
		c.id = s.newID(c.channel, space, t)
	case !s.exists(c.number):
		c.id = s.newNumberedID(c.number, c.channel, space, t)
	}
	if c.id == nil {
		return unix.ENOMEM
	}
	c.id.uid = le.Uint64(c.in[:])
	le.PutUint32(c.respond(4), uint32(c.id.number))
	return 0
}

func (s *Space) destroyID(c *call) unix.Errno {
	s.destroy(c.id)
	le.PutUint32(c.respond(4), c.id.reported)
	return 0
}

func (s *Space) migrateID(c *call) unix.Errno {
	i := s.find(IDNumber(c.u32(8)))
	switch {
	case i == nil:
		return unix.ENOENT
	case i.channel != c.from:
		return unix.EINVAL
	}
	s.migrate(i, c.channel)
	c.result.Subject = i.number
	le.PutUint32(c.respond(4), i.reported)
	return 0
}

// migrate moves an ID to a channel, with its events and the requests that they announce.
func (s *Space) migrate(i *id, channel cep.Owner) {
	events := s.extract(i, everyEvent)
	s.leaveChannel(i)
	i.channel = channel
	s.joinChannel(i)
	s.cm.Transfer(i.handle, channel)
	for _, g := range s.groupsOf[i] {
		s.host.Transfer(g.number, channel)
	}
	s.save(i)
	for _, e := range events {
		s.enqueue(e)
		if request := s.requestOf(e); request != nil {
			s.migrate(request, channel)
		}
	}
}

func (s *Space) setOption(c *call) unix.Errno {
	i, level, name, value := c.id, c.u32(12), c.u32(16), c.option
	if level == ucmabi.LevelIB && name == ucmabi.OptionPath {
		return s.setPath(i, value)
	}
	if level != ucmabi.LevelID || name > ucmabi.OptionAckTimeout {
		return unix.ENOSYS
	}
	if len(value) != [...]int{1, 4, 4, 1}[name] {
		return unix.EINVAL
	}
	switch on := slices.Max(value) != 0; {
	case name == ucmabi.OptionTOS:
		i.tos, i.tosSet = value[0], true
	case name == ucmabi.OptionReuseAddr && (on && i.state != listening || i.state == idle):
		s.rebind(i, func() { i.reuseAddr = on })
	case name == ucmabi.OptionAFOnly && (i.state == idle || i.state == addrBound):
		s.rebind(i, func() { i.afOnly, i.afOnlySet = on, true })
	case name == ucmabi.OptionAckTimeout && (i.qpType == ucmabi.QPRC || i.qpType == ucmabi.QPXRCInitiator):
		i.ackTimeout, i.ackTimeoutSet = value[0], true
	default:
		return unix.EINVAL
	}
	return 0
}

// errnoOf translates an error of cep or of the host.
func errnoOf(err error) unix.Errno {
	errno, isErrno := errors.AsType[unix.Errno](err)
	switch {
	case err == nil || isErrno:
		return errno
	case errors.Is(err, cm.ErrLimit):
		return unix.ENOMEM
	case errors.Is(err, cm.ErrDenied):
		return unix.EACCES
	case errors.Is(err, cm.ErrServiceInUse):
		return unix.EADDRINUSE
	case errors.Is(err, cm.ErrNoPort):
		return unix.ENODEV
	}
	return unix.EINVAL
}
