package ucma

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
)

// The sizes of a command's header, and of the largest structure that follows one.
const (
	headerSize = int(unsafe.Sizeof(ucmabi.Header{}))
	maxCommand = unsafe.Sizeof(ucmabi.AcceptArgs{})
)

// wordRoom is for a response of one number.
const wordRoom = unsafe.Sizeof(uint32(0))

// call is one command being run.
type call struct {
	// in is the command's structure, padded with zeros. It comes first, so that it is aligned.
	in [maxCommand]byte
	// size is how much of that was written, and room how long the response may be.
	size, room int
	channel    cep.Owner
	// option is what SET_OPTION points at; from is MIGRATE_ID's old channel.
	option []byte
	from   cep.Owner
	// number is what the library has called a new ID, or zero.
	number IDNumber
	// port is the reserved one that the library has given a bind, or zero.
	port uint16
	// isQueued means that the command has met a rule, and that nobody waits for its result.
	isQueued bool
	// id is the one that the command names, if it names one.
	id     *id
	result *Result
}

// argsOf is a command's structure.
func argsOf[T any](c *call) *T { return ucmabi.View[T](c.in[:]) }

// respond adds a structure of zeros to the response. It is valid until the next is added.
func respond[T any](c *call) *T {
	start := len(c.result.Response)
	c.result.Response = append(c.result.Response, make([]byte, ucmabi.Size[T]())...)
	return ucmabi.View[T](c.result.Response[start:])
}

// Result is a command's outcome. Its slices are reused by the next Execute.
type Result struct {
	Errno    unix.Errno
	Response []byte
	// Subject is the ID, if any, that the command was about and that still exists.
	Subject IDNumber
	// Rule is empty, or lets any ID of its class queue the same command.
	Rule []byte
	// MayReserve means that the command was one of a burst of binds to port 0. See Space.Reserve.
	MayReserve bool
}

// Reset empties the result, and keeps its buffers.
func (r *Result) Reset() {
	*r = Result{Response: r.Response[:0], Rule: r.Rule[:0]}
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

// CommandOf is NumCommands for a write that is too short to have one.
func CommandOf(written []byte) ucmabi.Command {
	if len(written) < headerSize {
		return ucmabi.NumCommands
	}
	return ucmabi.View[ucmabi.Header](written).Command
}

// IsBind reports either form of BIND.
func IsBind(written []byte) bool {
	cmd := CommandOf(written)
	return cmd == ucmabi.Bind || cmd == ucmabi.BindIP
}

// Destroys is the ID that a write would destroy, or zero.
func Destroys(written []byte) IDNumber {
	if CommandOf(written) != ucmabi.DestroyID {
		return 0
	}
	var args ucmabi.Question
	copy(ucmabi.Bytes(&args), written[headerSize:])
	return args.ID
}
