//go:build bench

package bench

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/roce"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/load"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The floors move the same bytes over the same links, with no logic.

const floorPort = 5000

func udpIn(t *testing.T, p *testnet.Pod) (c *net.UDPConn) {
	OK(t, p.NS.Do(func() (err error) {
		c, err = net.ListenUDP("udp4", &net.UDPAddr{Port: floorPort})
		return err
	}))
	OK(t, c.SetReadBuffer(4<<20))
	return c
}

// trade reads batches, and answers each datagram with those that its first byte calls for.
func trade(c *net.UDPConn, to string, opening int, answers func(step byte) []byte) {
	conn, peer := ipv4.NewPacketConn(c), &net.UDPAddr{IP: net.ParseIP(to), Port: floorPort}
	in, out, datagrams := make([]ipv4.Message, gsi.Batch), []ipv4.Message{}, [6][][]byte{}
	for i := range in {
		in[i].Buffers = [][]byte{make([]byte, roce.Size)}
	}
	for step := range datagrams {
		datagrams[step] = [][]byte{bytes.Repeat([]byte{byte(step)}, roce.Size)}
	}
	for range opening {
		out = append(out, ipv4.Message{Buffers: datagrams[1], Addr: peer})
	}
	for {
		for sent := 0; sent < len(out); {
			n, _ := conn.WriteBatch(out[sent:], 0)
			sent += max(n, 1)
		}
		n, err := conn.ReadBatch(in, 0)
		if out = out[:0]; err != nil {
			return
		}
		for _, m := range in[:n] {
			for _, step := range answers(m.Buffers[0][0]) {
				out = append(out, ipv4.Message{Buffers: datagrams[step], Addr: peer})
			}
		}
	}
}

// floorRate trades REQ, REP, RTU, DREQ and DREP as steps 1 to 5.
func floorRate(t *testing.T, p *pair, count int) float64 {
	const window = 128
	near, far, done := udpIn(t, p.a), udpIn(t, p.b), 0
	defer far.Close()
	next := [6][]byte{1: {2}, 2: {3, 4}, 4: {5}, 5: {1}}
	go trade(far, ipA, 0, func(step byte) []byte { return next[step] })
	began := time.Now()
	trade(near, ipB, window, func(step byte) []byte {
		if step == 5 {
			if done++; done == count {
				_ = near.Close()
			} else if done > count-window {
				return nil
			}
		}
		return next[step]
	})
	return float64(count) / time.Since(began).Seconds()
}

// relay is an agent without logic: a process that copies between its pod's socket
// and the wire. Like the agent, it confirms a message that starts with 3, the RTU.
func relay(to string) {
	const local, wire = 3, 4
	peer := &unix.SockaddrInet4{Port: floorPort, Addr: netip.MustParseAddr(to).As4()}
	buf, fds := make([]byte, roce.Size), []unix.PollFd{{Fd: local, Events: unix.POLLIN}, {Fd: wire, Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(fds, -1); err != nil {
			continue
		}
		if fds[0].Revents != 0 && Err(unix.Read(local, buf)) == nil && unix.Sendto(wire, buf, 0, peer) == nil && buf[0] == 3 {
			_, _ = unix.Write(local, buf)
		}
		if fds[1].Revents != 0 && Err(unix.Read(wire, buf)) == nil {
			_, _ = unix.Write(local, buf)
		}
	}
}

func startRelay(t *testing.T, p *testnet.Pod, to string) net.Conn {
	ends, wire := Must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))(t), udpIn(t, p)
	defer wire.Close()
	cmd := exec.Command(Must(os.Executable())(t))
	cmd.Env, cmd.ExtraFiles = []string{"RELAY_TO=" + to}, []*os.File{os.NewFile(uintptr(ends[0]), "local"), Must(wire.File())(t)}
	Start(t, p.NS, cmd)
	c := Must(net.FileConn(os.NewFile(uintptr(ends[1]), "pod")))(t)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// floorLatency returns a function that times handshakes through two relays.
func floorLatency(t *testing.T, p *pair) func(count int) load.Result {
	near, far := startRelay(t, p.a, ipB), startRelay(t, p.b, ipA)
	go func() {
		for buf := make([]byte, roce.Size); Err(io.ReadFull(far, buf)) == nil; {
			if buf[0]++; buf[0] == 2 {
				_, _ = far.Write(buf)
			}
		}
	}()
	return func(count int) (r load.Result) {
		buf := make([]byte, roce.Size)
		for range count {
			began := time.Now()
			for _, buf[0] = range []byte{1, 3} {
				Must(near.Write(buf))(t)
				Must(io.ReadFull(near, buf))(t)
			}
			r.Connects = append(r.Connects, time.Since(began))
		}
		slices.Sort(r.Connects)
		return r
	}
}
