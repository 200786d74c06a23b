// Package frame finds out whether a full-size RoCE frame reaches a peer. A handshake's
// messages are small, so it succeeds on a path that then drops every large packet.
//
// It sends UDP datagrams of the same size and class to a closed port, as traceroute
// does, and takes ICMP's "port unreachable" for the answer. That needs no privilege, and
// nothing of ours at the peer.
package frame

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Verdict is what a check has found.
type Verdict uint8

// The verdicts.
const (
	// Unknown means that the peer answers no probe at all.
	Unknown Verdict = iota
	Passes
	// Dropped means that only small probes were answered.
	Dropped
	// TooLarge means that the pod's own kernel would not send it: the interface, or a router, has a smaller MTU.
	TooLarge
)

const (
	// closedPort is the first of traceroute's, which nothing should listen on.
	closedPort = 33434
	// headers are the most that RoCE puts in UDP beside the data: BTH, RETH, immediate data and ICRC.
	headers = 12 + 16 + 4 + 4
	// Linux answers a peer once a second when its burst is used up, so the rounds together outlast that.
	rounds, roundTime = 4, 400 * time.Millisecond
)

// Path is a RoCE connection's.
type Path struct {
	From, To     netip.Addr
	MTU          mad.MTU
	TrafficClass uint8
}

// PacketSize is that of the path's largest IP packet.
func (p Path) PacketSize() int {
	const udp, ipv4, ipv6 = 8, 20, 40
	if p.To.Is4() {
		return ipv4 + udp + headers + p.MTU.Bytes()
	}
	return ipv6 + udp + headers + p.MTU.Bytes()
}

// Check tests the way there. An answer is cut short, so it does not test the way back.
func Check(ctx context.Context, p Path) (Verdict, error) {
	large, err := p.open(ctx)
	if err != nil {
		return Unknown, err
	}
	defer large.Close()
	small, err := p.open(ctx)
	if err != nil {
		return Unknown, err
	}
	defer small.Close()
	verdict := Unknown
	for round := 0; round < rounds && ctx.Err() == nil; round++ {
		// The large one goes first, so that it gets the answer if the peer has only one to give.
		_, largeResult := large.Write(make([]byte, headers+p.MTU.Bytes()))
		_, smallResult := small.Write(make([]byte, headers))
		var waiting sync.WaitGroup
		waiting.Go(func() { smallResult = await(small, smallResult) })
		largeResult = await(large, largeResult)
		if isAnswer(largeResult) {
			return Passes, nil
		}
		waiting.Wait()
		if errors.Is(largeResult, unix.EMSGSIZE) {
			return TooLarge, nil
		}
		if isAnswer(smallResult) {
			verdict = Dropped
		}
	}
	return verdict, ctx.Err()
}

// await gives what became of a datagram. A late answer to an earlier one comes as the error of the next write.
func await(c net.Conn, sendError error) error {
	if sendError != nil {
		return sendError
	}
	_ = c.SetReadDeadline(time.Now().Add(roundTime)) // it fails only for a closed socket, as the read then does
	_, err := c.Read(make([]byte, 1))
	return err
}

func isAnswer(result error) bool { return result == nil || errors.Is(result, unix.ECONNREFUSED) }

// open makes a socket whose datagrams, like RoCE's, are never fragmented.
func (p Path) open(ctx context.Context) (net.Conn, error) {
	level, discover, class := unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_TCLASS
	if p.To.Is4() {
		level, discover, class = unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_TOS
	}
	dialer := net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(netip.AddrPortFrom(p.From, 0)), Control: func(_, _ string, raw syscall.RawConn) (err error) {
		closed := raw.Control(func(fd uintptr) {
			err = errors.Join(unix.SetsockoptInt(int(fd), level, discover, unix.IP_PMTUDISC_DO), unix.SetsockoptInt(int(fd), level, class, int(p.TrafficClass)))
		})
		return errors.Join(closed, err)
	}}
	return dialer.DialContext(ctx, "udp", netip.AddrPortFrom(p.To, closedPort).String())
}
