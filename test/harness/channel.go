package harness

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
)

// Channel is a librdmacm event channel of a process that has the preload library: test/testdata/relay.c.
type Channel struct {
	// NoEvents gives new IDs no user ID, so that nothing is reported about them.
	NoEvents bool

	process *exec.Cmd
	in      io.WriteCloser
	out     *bufio.Reader
	// complaints has what the library has printed. It may be read once the process has ended.
	complaints bytes.Buffer
}

// CommandResult is a command's errno and response.
type CommandResult struct {
	Errno    unix.Errno
	Response []byte
}

// OpenChannel starts a process in a pod. It fails with the agent's refusal.
func OpenChannel(t testing.TB, p *testnet.Pod) (*Channel, error) {
	c := &Channel{process: exec.Command(Bin("relay"))}
	c.process.Env = append(os.Environ(), "LD_PRELOAD="+Preload())
	c.process.Stderr = &c.complaints
	c.in = Must(c.process.StdinPipe())(t)
	c.out = bufio.NewReader(Must(c.process.StdoutPipe())(t))
	OK(t, testnet.Start(p.NS, c.process))
	t.Cleanup(c.Close)
	if errno := c.Run(t, nil)[0].Errno; errno != 0 {
		c.Close()
		return nil, fmt.Errorf("%w: %s", errno, &c.complaints)
	}
	return c, nil
}

// OpenMore has the process open further channels. Commands then go to the last.
func (c *Channel) OpenMore(t testing.TB, count int) {
	for _, result := range c.Run(t, make([][]byte, count)...) {
		Equal(t, "the errno of an open", result.Errno, 0)
	}
}

// Close has the process exit.
func (c *Channel) Close() {
	_ = c.in.Close()
	_ = c.process.Wait() // Run has reported any failure
}

// Run runs commands, and returns their results. An empty one opens a channel.
func (c *Channel) Run(t testing.TB, commands ...[]byte) (results []CommandResult) {
	// A part's requests and its answers each fit a pipe.
	const partSize, flush = 64, 0xffff
	for part := range slices.Chunk(commands, partSize) {
		var requests []byte
		for _, written := range part {
			requests = append(le.AppendUint16(requests, uint16(len(written))), written...)
		}
		Must(c.in.Write(le.AppendUint16(requests, flush)))(t)
		for range part {
			results = append(results, c.readResult(t))
		}
	}
	return results
}

func (c *Channel) readResult(t testing.TB) CommandResult {
	var head struct {
		Errno uint8
		Size  uint16
	}
	OK(t, binary.Read(c.out, le, &head))
	response := make([]byte, head.Size)
	Must(io.ReadFull(c.out, response))(t)
	return CommandResult{unix.Errno(head.Errno), response}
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
