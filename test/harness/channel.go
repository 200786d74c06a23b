package harness

import (
	"bufio"
	"encoding/binary"
	"io"
	"math/bits"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
)

var le = binary.LittleEndian

// Channel is a librdmacm event channel, as the released preload library speaks for one. It
// sends many commands at a time, which no program could.
type Channel struct {
	// NoEvents gives new IDs no user ID, so that nothing is reported about them.
	NoEvents            bool
	eventSocket, socket net.Conn
	in                  *bufio.Reader
	seq                 uint32
}

// CommandResult is a command's errno and response.
type CommandResult struct {
	Errno    unix.Errno
	Response []byte
}

// OpenChannel fails with the agent's refusal.
func OpenChannel(t testing.TB, p *testnet.Pod) (*Channel, error) {
	c, token := &Channel{}, podproto.Token(rand.Uint64())
	OK(t, p.NS.Do(func() (err error) {
		c.eventSocket, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: token.EventSocket()})
		if err == nil {
			c.socket, err = net.Dial("unix", podproto.Socket)
		}
		return err
	}))
	t.Cleanup(c.Close)
	c.in = bufio.NewReader(c.socket)
	w, at := podproto.Begin(nil)
	(&podproto.Hello{Version: podproto.Version, Dialect: podproto.Commands, Token: token, Position: 1}).Walk(&w)
	_, _ = c.socket.Write(podproto.End(&w, at)) // a refusal can be there to read even if this fails
	var refusal podproto.Failure
	r := codec.Reader(c.frame(t))
	refusal.Walk(&r)
	return c, refusal.Err()
}

// Close is what a program's exit does.
func (c *Channel) Close() {
	_ = c.eventSocket.Close()
	_ = c.socket.Close()
}

func (c *Channel) frame(t testing.TB) []byte {
	var size uint16
	for size == 0 {
		OK(t, binary.Read(c.in, le, &size))
	}
	frame := make([]byte, size)
	Must(io.ReadFull(c.in, frame))(t)
	return frame
}

// Run runs commands, and returns their replies.
func (c *Channel) Run(t testing.TB, commands ...[]byte) (replies []CommandResult) {
	for part := range slices.Chunk(commands, 64) {
		var out []byte
		for _, written := range part {
			c.seq++
			w, at := podproto.Begin(out)
			(&podproto.Command{Seq: c.seq}).Walk(&w)
			w.Array(written)
			out = podproto.End(&w, at)
		}
		Must(c.socket.Write(out))(t)
		for range part {
			frame := c.frame(t)
			replies = append(replies, CommandResult{unix.Errno(frame[0]), frame[10 : 10+le.Uint16(frame[8:])]})
		}
	}
	return replies
}

// CreateIDs returns the IDs that the agent has granted, of those asked for.
func (c *Channel) CreateIDs(t testing.TB, count int) (ids []uint32) {
	create := CreateID()
	if c.NoEvents {
		const userIDAt = 8
		create[userIDAt] = 0
	}
	for _, r := range c.Run(t, slices.Repeat([][]byte{create}, count)...) {
		if r.Errno == 0 {
			ids = append(ids, le.Uint32(r.Response))
		}
	}
	return ids
}

// Command is a write of rdma_user_cm.h: a body of some size, with 32-bit fields at their offsets.
func Command(number uint32, size, room int, fields map[int]uint32) []byte {
	b := le.AppendUint16(le.AppendUint16(le.AppendUint32(nil, number), uint16(size)), uint16(room))
	body := make([]byte, size)
	for at, value := range fields {
		le.PutUint32(body[at:], value)
	}
	return append(b, body...)
}

// sockaddr is the first two fields of a struct sockaddr_in.
func sockaddr(a netip.AddrPort) (familyAndPort, ip uint32) {
	return unix.AF_INET | uint32(bits.ReverseBytes16(a.Port()))<<16, le.Uint32(a.Addr().AsSlice())
}

// CreateID is in the TCP port space.
func CreateID() []byte { return Command(0, 24, 4, map[int]uint32{0: 1, 16: uint32(mad.SpaceTCP)}) }

// DestroyID destroys an ID.
func DestroyID(id uint32) []byte { return Command(1, 16, 4, map[int]uint32{8: id}) }

// BindID binds to an IPv4 address and a port.
func BindID(id uint32, address netip.AddrPort) []byte {
	head, ip := sockaddr(address)
	return Command(2, 40, 0, map[int]uint32{8: head, 12: ip, 36: id})
}

// ResolveID resolves an IPv4 address, with a timeout of two seconds.
func ResolveID(id uint32, address netip.AddrPort) []byte {
	head, ip := sockaddr(address)
	return Command(3, 64, 0, map[int]uint32{28: head, 32: ip, 56: id, 60: 2000})
}

// ResolveRoute follows ResolveID.
func ResolveRoute(id uint32) []byte { return Command(4, 8, 0, map[int]uint32{0: id, 4: 2000}) }

// ConnectID makes up a QP number.
func ConnectID(id uint32) []byte {
	const qpnAt, validAt, idAt = 0, 268, 272
	return Command(6, 288, 0, map[int]uint32{qpnAt: id + 2, validAt: 1 << 24, idAt: id})
}

// GetEvent takes a channel's next event.
func GetEvent() []byte { return Command(12, 8, 336, nil) }
