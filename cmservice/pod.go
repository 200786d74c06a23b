package cmservice

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// pod is one network namespace. It lasts while it has a scope or a client.
type pod struct {
	agent    *agent
	ns       *netns.NS
	path     string
	identity nodeapi.Identity
	log      *zap.Logger

	cm      *cep.Manager
	ids     *ucma.Space
	kernel  *kernelCM
	scopes  []*scope
	devices []ucma.Device
	routes  routes
	history history
	early   []cep.Datagram

	// The sockets in the pod: its two listeners, the one that rings beacons, and
	// the one that hears of link, address and route changes.
	listener, apiListener, bell, changes int

	conns     map[*conn]struct{}
	apiConns  int
	sessions  map[cep.Owner]*session
	byToken   map[podproto.Token]*session
	dismissed map[podproto.Token]podproto.Failure
	nextOwner cep.Owner
	// unread counts the frames that clients have not acknowledged.
	unread int
	meter  meter

	// retired means that the agent has let go of the pod.
	retired   bool
	isTouched bool
	delivered int
	changed   []*session
	writable  []*conn
	captures  []*capture
}

func (a *agent) podFor(id netns.ID) *pod {
	for _, p := range a.pods {
		if p.ns.ID() == id {
			return p
		}
	}
	return nil
}

// newPod takes over ns.
func (a *agent) newPod(ns *netns.NS, at *record.Attachment) (*pod, error) {
	if len(a.pods) >= a.cfg.maxPods {
		ns.Close()
		return nil, fmt.Errorf("the node has its %d pods (setting max-pods)", a.cfg.maxPods)
	}
	p := &pod{agent: a, ns: ns, path: at.Netns, listener: -1, apiListener: -1, bell: -1, changes: -1,
		identity: nodeapi.Identity{Pod: cmp.Or(at.Pod.Name, at.ContainerID), Namespace: at.Pod.Namespace, UID: at.Pod.UID},
		conns:    map[*conn]struct{}{}, sessions: map[cep.Owner]*session{}, byToken: map[podproto.Token]*session{},
		dismissed: map[podproto.Token]podproto.Failure{}}
	p.log = a.log.WithLazy(zap.String("pod", p.identity.String()))
	cfg := a.cfg.cm
	cfg.Node, cfg.Admit = &a.budget, p.admit
	p.cm = cep.New(cfg, a.rand)
	p.kernel = newKernelCM(p)
	limits := ucma.Config{MaxIDs: cfg.MaxEndpoints}
	err := ns.Do(func() (err error) {
		setting, _ := os.ReadFile("/proc/sys/net/ipv6/bindv6only")
		limits.V6Only = bytes.HasPrefix(setting, []byte("1"))
		return p.openFiles()
	})
	if err == nil {
		err = a.watch(p.changes, p.onChange)
	}
	if err != nil {
		p.closeFiles()
		return nil, err
	}
	p.ids = ucma.New(limits, p.cm, &ports.Table{}, commandHost{p}, a.rand)
	a.pods = append(a.pods, p)
	p.touch()
	return p, nil
}

const socketFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

func (p *pod) openFiles() (err error) {
	if p.routes.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return err
	}
	if p.bell, err = unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|socketFlags, 0); err != nil {
		return err
	}
	// A ring counts against the sender until it is read, and each client can have one.
	_ = unix.SetsockoptInt(p.bell, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, max(p.agent.cfg.podClients, 256)<<10)
	if p.changes, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|socketFlags, unix.NETLINK_ROUTE); err != nil {
		return err
	}
	return unix.Bind(p.changes, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK |
		unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE | unix.RTMGRP_IPV4_RULE})
}

func (p *pod) closeFiles() {
	for c := range p.conns {
		p.agent.discard(&c.fd)
	}
	for _, fd := range []*int{&p.listener, &p.apiListener, &p.bell, &p.changes} {
		p.agent.discard(fd)
	}
	for _, s := range p.scopes {
		if s.sa != nil {
			s.sa.Close()
		}
	}
	if p.routes.netlink != nil {
		p.routes.netlink.Close()
	}
	p.retired = true
	p.kernel.close(p.ns.Close)
}

// touch must come before anything is done to the pod: it sets its clock, and
// has flush look at it.
func (p *pod) touch() *cep.Manager {
	if !p.isTouched {
		p.isTouched = true
		p.agent.touched = append(p.agent.touched, p)
		p.cm.SetTime(p.agent.now)
		p.kernel.bridge.SetTime(p.agent.now)
	}
	return p.cm
}

// deliver passes on the events that cep has made since the last call.
func (p *pod) deliver() {
	for ready := &p.cm.Ready; p.delivered < len(ready.Events); {
		d := &ready.Events[p.delivered]
		p.delivered++
		switch s := p.sessions[d.Owner]; {
		case s == nil:
		case s.dialect == podproto.Commands:
			p.ids.Deliver(&d.Event)
		default:
			s.sendEvent(&d.Event)
		}
	}
}

// deadline is when expire next has work.
func (p *pod) deadline() cep.Time {
	next := min(p.cm.Deadline(), p.kernel.bridge.Deadline())
	for _, s := range p.scopes {
		next = min(next, s.peers.Deadline())
	}
	return next
}

func (p *pod) expire() {
	const timersPerTurn = 256
	now := p.agent.now
	p.touch().Expire(timersPerTurn)
	if p.kernel.bridge.Deadline() <= now {
		p.kernel.bridge.Expire()
	}
	for _, s := range p.scopes {
		if s.peers.Deadline() <= now {
			s.peers.Expire(now)
		}
	}
}

// dispatchAll passes on cep's events and datagrams, each of which can cause more of both.
func (p *pod) dispatchAll() {
	ready := &p.cm.Ready
	for sent, again := 0, true; again; {
		p.deliver()
		for p.dismissLaggard() {
			p.deliver()
		}
		for ; sent < len(ready.Send); sent++ {
			p.dispatch(&ready.Send[sent])
		}
		for _, s := range p.scopes {
			s.followSearches()
		}
		again = sent < len(ready.Send) || p.delivered < len(ready.Events)
	}
}

// settle takes the turn's work from cep and the sessions, and stores it.
func (p *pod) settle() {
	p.dispatchAll()
	ready := &p.cm.Ready
	for i := range ready.Ended {
		p.remember(&ready.Ended[i])
	}
	for _, d := range ready.Setups {
		p.history.setups.observe(d)
	}
	p.history.kernelSetups += uint64(ready.DelegatedSetups)
	for _, slot := range p.cm.Changed() {
		if p.kernel.active {
			p.kernel.bridge.Follow(slot)
		}
		p.saveEndpoint(slot)
		p.notifyWatchers(slot)
	}
	p.cm.Advance()
	p.delivered = 0
	for _, s := range p.changed {
		s.settle()
	}
	p.changed = p.changed[:0]
}

// retireIfEmpty waits for the clients, who still have "port gone" to read.
func (p *pod) retireIfEmpty() {
	if len(p.scopes) > 0 || len(p.sessions) > 0 || p.isTouched || p.retired {
		return
	}
	for _, c := range p.captures {
		close(c.ended)
	}
	p.captures = nil
	p.closeFiles()
	p.agent.pods = slices.DeleteFunc(slices.Clone(p.agent.pods), func(o *pod) bool { return o == p })
}
