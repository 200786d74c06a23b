package cmservice

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos"
)

// classesKnownFor is short, since no notification says that default_roce_tos has changed.
const classesKnownFor = cep.Time(5 * time.Second)

// knownClasses is one question to the kernel's CM, which the first look-up to need it asks.
type knownClasses struct {
	ask   func() qos.Classes
	until cep.Time
	// last is the latest answer, of this question or an earlier one.
	last *atomic.Pointer[qos.Classes]
}

// marker gives the function that sets a RoCE path's traffic class and service
// level. That may block, and so must not run on the loop.
func (s *scope) marker(from netip.Addr) func(*cm.Path) {
	ask := s.classesOf(from)
	class, given := s.TrafficClass, s.TrafficClass != 0 || s.HasTrafficClass
	return func(path *cm.Path) {
		classes := ask()
		path.TrafficClass = classes.Default
		if given {
			path.TrafficClass = class
		}
		path.SL = classes.Level(path.TrafficClass)
	}
}

func (s *scope) classesOf(from netip.Addr) func() qos.Classes {
	p := s.pod
	if s.noKernel != nil || !s.link.Ethernet {
		return func() qos.Classes { return qos.Classes{} }
	}
	known := s.classes[from]
	if p.agent.now < known.until {
		return known.ask
	}
	last, ifIndex := known.last, s.link.InterfaceOf(from).IfIndex
	if last == nil {
		last = new(atomic.Pointer[qos.Classes])
		last.Store(&qos.Classes{})
	}
	ask := sync.OnceValue(func() qos.Classes {
		if classes, err := kernelcm.QueryClasses(p.ns, from, ifIndex); err == nil {
			last.Store(&classes)
		} else {
			p.log.Warn("cannot ask the kernel's CM for the default traffic class", zap.Stringer("address", from), zap.Error(err))
		}
		return *last.Load()
	})
	if s.classes == nil {
		s.classes = map[netip.Addr]knownClasses{}
	}
	s.classes[from] = knownClasses{ask, p.agent.now + classesKnownFor, last}
	return ask
}

// ServiceLevel goes by what the look-up of the address has learnt.
func (h commandHost) ServiceLevel(port cep.PortID, source netip.Addr, class uint8) uint8 {
	if s := h.scope(port); s != nil {
		if known := s.classes[source.Unmap()]; known.last != nil {
			return known.last.Load().Level(class)
		}
	}
	return 0
}
