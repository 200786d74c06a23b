package client

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Dialer has the options of Dial. Its zero value works.
type Dialer struct {
	// Client is the session to use; nil is the process's own.
	Client *Client
	// QP is the queue pair to connect. Without one, only the handshake is made.
	QP QP
	// PrivateData goes with the request; it holds 56 bytes.
	PrivateData []byte
	// Source picks the pod's address, where the routes would not.
	Source netip.Addr
	// Transport is RC unless set.
	Transport mad.Transport
}

// Dial connects to "host:port" in librdmacm's TCP port space, without a QP.
func Dial(ctx context.Context, address string) (*Conn, error) { return new(Dialer).Dial(ctx, address) }

// Dial connects to "host:port" in librdmacm's TCP port space. If the peer
// refuses, the error is a *RejectError, and if it is silent a *NoAnswerError.
func (d *Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	to, err := parseAddress(ctx, address)
	var conn *Conn
	if err == nil {
		conn, err = d.dial(ctx, to)
	}
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", address, err)
	}
	return conn, nil
}

// parseAddress leaves the address invalid if the host is empty.
func parseAddress(ctx context.Context, address string) (netip.AddrPort, error) {
	if a, err := netip.ParseAddrPort(address); err == nil {
		return a, nil
	}
	host, digits, err := net.SplitHostPort(address)
	port, bad := strconv.ParseUint(digits, 10, 16)
	if err != nil || bad != nil {
		return netip.AddrPort{}, cm.ErrInvalid.With("write an address as host:port, with a port up to 65535")
	}
	ips := []netip.Addr{{}}
	if host != "" {
		ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return netip.AddrPort{}, err
		}
	}
	return netip.AddrPortFrom(ips[0].Unmap(), uint16(port)), nil
}

func (d *Dialer) dial(ctx context.Context, to netip.AddrPort) (*Conn, error) {
	client, err := orShared(ctx, d.Client)
	if err != nil {
		return nil, err
	}
	route, err := client.resolveService(ctx, d.Source, to.Addr(), mad.SpaceTCP.Service(to.Port()))
	if err != nil {
		return nil, err
	}
	r := podproto.Request{Op: podproto.OpConnect, Options: cm.Options{TimeWaitEvent: d.QP != nil}}
	r.Request, err = route.Request(mad.SpaceTCP, to.Port(), d.PrivateData)
	if err != nil {
		return nil, err
	}
	r.Transport, r.FlowControl = d.Transport, d.Transport.Reliable()
	if d.QP != nil {
		offer := r.Offer
		if err := d.QP.Offer(route.Adapter, &offer); err != nil {
			return nil, err
		}
		r.Offer = offer
	}
	c := newConn(&Endpoint{client: client}, d.QP)
	if err := client.do(ctx, &r, c.endpoint, nil); err != nil {
		return nil, err
	}
	if d.QP != nil {
		if err := c.await(ctx, cm.EventReply); err != nil {
			return nil, err
		}
		if err := c.ready(c.Info().Connection); err != nil {
			return nil, err
		}
		c.endpoint.tell(podproto.OpAccept, podproto.Request{})
	}
	return c, c.await(ctx, cm.EventEstablished)
}
