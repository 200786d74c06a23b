package pod

import (
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// host is the pod as its sessions and package ucma see it.
type host struct{ pod *Pod }

func (h host) Store(kind journal.Kind, n uint64, record []byte) { h.pod.records.Store(kind, n, record) }

func (h host) Debug() *zap.Logger { return h.pod.debug }

func (h host) MarkDirty(owner cep.Owner) { h.pod.markDirty(owner) }

func (h host) Devices() ucma.Devices { return h.pod.devices }

func (h host) HasRoom() bool { return h.pod.cfg.Budget.HasMemory(h.pod.footprint()) }

func (h host) IsLocal(ip netip.Addr) bool { return h.pod.isLocal(ip) }

func (h host) Terms(path *cm.Path) cep.Terms { return h.pod.terms(path) }

func (h host) CheckReach(r *cm.Request) error { return h.pod.checkReach(r) }

func (h host) Signal(token podproto.Token) {
	h.pod.ready.Signals = append(h.pod.ready.Signals, token)
}

func (h host) Resolve(d resolver.Destination, timeout time.Duration, done func(resolver.Route, error)) error {
	return h.pod.resolve(d, timeout, done)
}

func (h host) AdapterOf(port cep.PortID) mad.GUID {
	if s := h.pod.linkedScope(port); s != nil {
		return s.link.Adapter
	}
	return 0
}

// ServiceLevel goes by what the look-up of the address has learnt.
func (h host) ServiceLevel(port cep.PortID, source netip.Addr, class uint8) uint8 {
	if s := h.pod.scope(port); s != nil {
		return s.classes[source.Unmap()].Level(class)
	}
	return 0
}
