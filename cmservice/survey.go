package cmservice

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// A scope follows its link: it looks at it when told of a change, and at intervals.

// survey is what blocking calls have found out about a link.
type survey struct {
	link     *gsi.Link
	limits   gsi.Limits
	noKernel error
	err      error
}

func (a *agent) takeSurvey(ns *netns.NS, at *record.Attachment, known *gsi.Link) (s survey) {
	spec := gsi.Spec{IfName: at.IfName, Device: at.RDMADevice, PCI: string(at.RDMAFunction), PKey: at.PKey, OwnPKey: at.OwnPKey}
	if known != nil {
		spec.Device, spec.Index, spec.HasIndex = known.Device, known.DeviceIndex, true
	} else if at.RDMAIndex != nil {
		spec.Index, spec.HasIndex = uint32(*at.RDMAIndex), true
	}
	s.link, s.err = gsi.Refresh(ns, spec, known)
	if s.err != nil {
		return s
	}
	// The way that the device was found is no part of its state.
	s.link.Index, s.link.HasIndex = 0, false
	s.noKernel = checkKernel(a.cfg, s.link)
	if !sameDevice(known, s.link) {
		s.limits = gsi.QueryLimits(ns, s.link)
	}
	return s
}

func sameDevice(a, b *gsi.Link) bool {
	return a != nil && a.IfIndex == b.IfIndex && a.DeviceIndex == b.DeviceIndex
}

// apply brings the scope into line with its link.
func (s *scope) apply(found survey) (err error) {
	p, link := s.pod, found.link
	p.touch()
	switch {
	case errors.Is(found.err, gsi.ErrGone) || errors.Is(found.err, gsi.ErrNotReady) || found.err != nil && s.link == nil:
		s.takeDown(found.err)
		return found.err
	case found.err != nil:
		return found.err // we failed to look, which is no reason to end connections
	case sameDevice(s.link, link):
		lost := s.lostWith(link)
		if reflect.DeepEqual(s.link, link) && slices.Equal(s.lost, lost) && fmt.Sprint(s.noKernel) == fmt.Sprint(found.noKernel) {
			s.PKey = link.PKey
			return nil
		}
		s.lost = lost
	default:
		s.takeDown(nil)
		s.limits = found.limits
	}
	s.link, s.problem, s.noKernel, s.PKey = link, "", found.noKernel, link.PKey
	maps.DeleteFunc(s.classes, func(ip netip.Addr, _ knownClasses) bool {
		return !slices.ContainsFunc(link.Addresses, func(a gsi.Address) bool { return a.IP == ip })
	})
	err = s.plugIn()
	if err == nil {
		p.followDevices()
		err = p.cm.SetPort(s.port())
	}
	if err != nil {
		s.takeDown(err)
		return err
	}
	p.deliver()
	p.ids.Relisten()
	if s.usesKernel() {
		p.kernel.activate()
	}
	return nil
}

// lostWith lists the addresses that a link has lost only for the time being: one
// that is down has no GIDs.
func (s *scope) lostWith(link *gsi.Link) []gsi.Address {
	return slices.DeleteFunc(slices.Concat(s.link.Addresses, s.lost), func(old gsi.Address) bool {
		removed := link.Up && !slices.Contains(link.Missing, old.IP)
		return removed || slices.ContainsFunc(link.Addresses, func(a gsi.Address) bool { return a.IP == old.IP })
	})
}

// followDevices tells librdmacm's side what the pod has now.
func (p *pod) followDevices() {
	p.devices = nil
	for _, s := range p.scopes {
		if l := s.link; l != nil && !s.leaving {
			p.devices = append(p.devices, ucma.Device{Port: s.id, Adapter: l.Adapter, Index: l.DeviceIndex, IfIndex: l.IfIndex,
				PortNum: l.PortNum, PKey: l.Granted, PKeyIndex: l.PKeyIndex, Ethernet: l.Ethernet, Addresses: s.addresses()})
		}
	}
	p.routes.forget()
	p.ids.Review()
}

// takeDown puts the scope out of service; its consumers hear "port gone".
func (s *scope) takeDown(why error) {
	p := s.pod
	if why != nil && s.problem != why.Error() {
		s.problem, s.awaitsFabric = why.Error(), errors.Is(why, gsi.ErrNotReady)
		p.log.Warn("scope out of service", zap.String("interface", s.IfName), zap.Error(why))
	}
	if s.link == nil {
		return
	}
	leaving := s.leaving
	s.leaving = true
	p.followDevices()
	p.agent.retired.Add(p.touch().Counters(s.id))
	p.cm.RemovePort(s.id)
	// The last DREQs must leave while the wires are still there.
	p.agent.commit()
	s.unplug(func(*wire) bool { return true })
	s.link, s.lost, s.leaving = nil, nil, leaving
}

// onChange hears that a link, address or route of the pod has changed.
func (p *pod) onChange() {
	if p.mustWait(&p.changes, func() { p.agent.interest(p.changes, unix.EPOLLIN) }) {
		return
	}
	for range gsi.Batch {
		if _, err := unix.Read(p.changes, p.agent.input[:]); errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	p.charge(socketAccept)
	p.routes.forget()
	for _, s := range p.scopes {
		s.refresh()
	}
}

// refresh surveys the link again, one survey at a time.
func (s *scope) refresh() {
	s.stale = s.refreshing
	if s.refreshing || s.leaving {
		return
	}
	s.refreshing = true
	at, known, a := s.Attachment, s.link, s.pod.agent
	a.offload(func() func() {
		found := a.takeSurvey(s.pod.ns, &at, known)
		return func() {
			// The link was taken down meanwhile, so the survey lacks its limits.
			s.stale = s.stale || known != s.link
			if !s.leaving && known == s.link {
				_ = s.apply(found) // the scope keeps the reason as its problem
			}
			// GIDs follow their addresses after a moment.
			s.stale = s.stale || found.err == nil && len(found.link.Missing) > 0 && known != nil && len(known.Missing) == 0
			a.after(10*time.Millisecond, func() {
				s.refreshing = false
				if s.stale {
					s.refresh()
				}
			})
		}
	})
}

// needsSurvey reports whether something may have changed without a notification.
// What is dear to read, or seldom changes, is looked at only in a slow sweep.
func (s *scope) needsSurvey(slow bool) bool {
	switch l := s.link; {
	case l == nil:
		return slow || !s.awaitsFabric
	case l.Transport != gsi.Umad:
		return false
	default:
		return slow || !l.Ethernet || len(l.Missing) > 0
	}
}

// sweep finds what no notification announces: a namespace deleted without DEL,
// which our own sockets keep alive, and changes on an RDMA device.
func (a *agent) sweep() {
	a.sweeps++
	pods := slices.Clone(a.pods)
	paths := make([]string, len(pods))
	for i, p := range pods {
		paths[i] = p.path
		if len(p.scopes) > 0 && p.listen() != nil {
			p.log.Warn("a program in the pod holds the agent's socket name", zap.String("name", podproto.Socket))
		}
		for _, s := range p.scopes {
			if s.needsSurvey(a.sweeps%slowSweeps == 0) {
				s.refresh()
			}
		}
	}
	a.offload(func() func() {
		var vanished []record.Key
		var lost []*pod
		for i, p := range pods {
			if !p.ns.IsAt(paths[i]) {
				lost = append(lost, p)
			}
		}
		if len(lost) > 0 && a.do(func() error {
			for _, p := range lost {
				for _, s := range p.scopes {
					p.log.Warn("the network namespace is gone without a DEL", zap.String("interface", s.IfName))
					vanished = append(vanished, s.Key)
				}
			}
			return nil
		}) == nil {
			for _, k := range vanished {
				_ = a.detach(k) // it fails only when the agent stops
			}
		}
		return a.retryJournal
	})
}
