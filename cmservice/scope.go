package cmservice

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

const (
	sweepInterval = 2 * time.Second
	// Every slowSweeps-th sweep is a slow one.
	slowSweeps = 5
	// How long ADD waits for the kernel to give an address its GID, and for the
	// subnet manager to grant a partition.
	gidWait, fabricWait = 3 * time.Second, 10 * time.Second
	// drainWait is how long DEL retries DREQs that nobody answers.
	drainWait = time.Second
)

// scope is one attachment: a pod's port in one partition.
type scope struct {
	pod *pod
	record.Attachment
	id cep.PortID
	// link is nil, and problem says why, while the scope is out of service.
	link    *gsi.Link
	problem string
	// awaitsFabric means that the problem is the subnet manager's to solve.
	awaitsFabric bool
	limits       gsi.Limits
	wires        []*wire
	sa           *gsi.SA
	peers        *discovery.Table
	// lost has addresses that have no GID just now, whose connections are to outlast
	// that. Nothing is sent or received for them: their index may be another pod's.
	lost []gsi.Address
	// noKernel says why the kernel's CM cannot be used, or is nil.
	noKernel error
	// classes has what the kernel's CM last said of each source address.
	classes map[netip.Addr]knownClasses

	refreshing, stale, leaving bool
}

func (a *agent) scopeFor(k record.Key) *scope {
	for _, p := range a.pods {
		for _, s := range p.scopes {
			if s.Key == k {
				return s
			}
		}
	}
	return nil
}

func (p *pod) scope(id cep.PortID) *scope {
	for _, s := range p.scopes {
		if s.id == id {
			return s
		}
	}
	return nil
}

// attach serves a new attachment. It blocks, and so must not run on the loop.
func (a *agent) attach(ctx context.Context, at *record.Attachment) (view nodeapi.Scope, err error) {
	ns, err := netns.Open(at.Netns)
	if err != nil {
		return view, err
	}
	found := a.takeSurvey(ns, at, nil)
	for began, pause := time.Now(), time.Millisecond; ctx.Err() == nil; pause = min(2*pause, time.Second/4) {
		if waited := time.Since(began); (!errors.Is(found.err, gsi.ErrNotReady) || waited > fabricWait) &&
			(found.err != nil || len(found.link.Missing) == 0 || waited > gidWait) {
			break
		}
		time.Sleep(pause)
		found = a.takeSurvey(ns, at, nil)
	}
	if err = cmp.Or(found.err, ctx.Err()); err == nil && a.cfg.OnAttach != nil && at.DeviceID != "" {
		err = a.cfg.OnAttach(at.DeviceID, found.link.VerbsNode)
	}
	if err != nil {
		ns.Close()
		return view, err
	}
	err = a.do(func() error {
		// A plugin that was killed meanwhile may have been followed by its DEL.
		if ctx.Err() != nil {
			ns.Close()
			return ctx.Err()
		}
		s, err := a.addScope(ns, at)
		if err != nil {
			return err
		}
		if err = cmp.Or(s.apply(found), s.pod.listen()); err != nil {
			s.remove()
			return err
		}
		s.pod.log.Info("attached", zap.String("interface", at.IfName), zap.Stringer("pkey", s.link.Granted),
			zap.String("transport", string(s.link.Transport)), zap.String("wireMode", s.wireMode()))
		s.warnOfFallback()
		// Nothing watched the link between the survey and now.
		a.after(50*time.Millisecond, s.refresh)
		view = s.view()
		return nil
	})
	return view, err
}

// addScope takes over ns. The scope is out of service until apply.
func (a *agent) addScope(ns *netns.NS, at *record.Attachment) (s *scope, err error) {
	if old := a.scopeFor(at.Key); old != nil && old.pod.ns.ID() == ns.ID() && !old.leaving && old.sameNetwork(at) {
		ns.Close()
		old.Attachment = *at
		return old, nil
	} else if old != nil {
		old.remove()
	}
	p := a.podFor(ns.ID())
	if p != nil {
		ns.Close()
		p.path = at.Netns
	} else if p, err = a.newPod(ns, at); err != nil {
		return nil, err
	}
	hash := at.Hash()
	s = &scope{pod: p, Attachment: *at, id: cep.PortID(binary.BigEndian.Uint32(hash[:])) | 1,
		peers: discovery.New(discovery.Config{FirstWait: a.cfg.agentProbe, RefusalWait: a.cfg.modeProbe})}
	p.scopes = append(p.scopes, s)
	return s, nil
}

// sameNetwork reports whether an attachment that is put again can keep its connections.
func (s *scope) sameNetwork(at *record.Attachment) bool {
	return (s.PKey == at.PKey || s.OwnPKey && at.OwnPKey) && s.RDMADevice == at.RDMADevice
}

// fallback says that a PCI function was asked for and RDMA cannot be had on it, or is empty.
func (s *scope) fallback() string {
	if _, err := sysfs.ParsePCI(s.DeviceID); err != nil || s.RDMADevice != "" {
		return ""
	}
	return fmt.Sprintf("%s (%s) has no RDMA device, so it uses the udp transport, which sets connections up but has no QPs", s.IfName, s.DeviceID)
}

func (s *scope) warnOfFallback() {
	if warning := s.fallback(); warning != "" {
		s.pod.log.Warn(warning)
		s.pod.noteFailure(nodeapi.Failure{PKey: s.PKey, Reason: warning})
	}
}

// deviceName follows a rename.
func (s *scope) deviceName() string {
	if s.link != nil {
		return s.link.Device
	}
	return s.RDMADevice
}

func (s *scope) port() cep.Port {
	l := s.link
	return cep.Port{ID: s.id, Adapter: l.Adapter, Num: l.PortNum, PKey: l.Granted, PKeyIndex: l.PKeyIndex, LID: l.LID,
		Ethernet: l.Ethernet, Addresses: s.addresses(), MTU: l.MTU, AckDelay: s.limits.AckDelay, Version: s.version(),
		MaxResponderResources: s.limits.ResponderResources, MaxInitiatorDepth: s.limits.InitiatorDepth}
}

// adapter is zero for a scope that is gone or out of service.
func (s *scope) adapter() mad.GUID {
	if s == nil || s.link == nil {
		return 0
	}
	return s.link.Adapter
}

func (s *scope) addresses() (all []cep.Address) {
	for _, a := range slices.Concat(s.link.Addresses, s.lost) {
		all = append(all, cep.Address(a))
	}
	return all
}

func (s *scope) remove() {
	s.leaving = true
	s.takeDown(nil)
	s.pod.touch()
	s.pod.scopes = slices.DeleteFunc(slices.Clone(s.pod.scopes), func(o *scope) bool { return o == s })
}

// detach disconnects an attachment's connections and lets go of its device. It
// blocks, and so must not run on the loop.
func (a *agent) detach(k record.Key) error {
	var s *scope
	var wires []*wire
	gone := false
	for deadline := time.Now().Add(drainWait); !gone; {
		err := a.do(func() error {
			if s = a.scopeFor(k); s == nil {
				gone = true
				return nil
			}
			if !s.leaving {
				s.leaving, wires = true, s.wires
				s.pod.touch()
				s.pod.followDevices()
				s.pod.cm.ClosePort(s.id)
			}
			if gone = !s.pod.cm.Draining(s.id) || time.Now().After(deadline); gone {
				s.remove()
				s.pod.log.Info("detached", zap.String("interface", k.IfName))
				wires = slices.DeleteFunc(slices.Clone(wires), func(w *wire) bool { return len(w.scopes) > 0 })
			}
			return nil
		})
		if err != nil {
			return err
		} else if !gone {
			time.Sleep(2 * time.Millisecond)
		}
	}
	if s != nil {
		for _, w := range wires {
			<-w.closed
		}
	}
	return nil
}
