package pod

import (
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// host is what the sessions and package ucma may ask of the pod. It passes each call to the part that knows.
type host struct {
	*turn
	cfg        *Config
	carrier    *carrier.Carrier
	scopes     *scopeTable
	clients    *clientTable
	quotas     *quotas
	router     *router
	admissions *admissions
	sessions   *sessions
}

func (h *host) Debug() *zap.Logger { return h.cfg.debug }

func (h *host) Devices() ucma.Devices { return h.scopes.devices }

func (h *host) AdapterOf(port cep.PortID) mad.GUID {
	if s := h.scopes.linked(port); s != nil {
		return s.link.Adapter
	}
	return 0
}

// ServiceLevel goes by what the look-up of the address has learnt.
func (h *host) ServiceLevel(port cep.PortID, source netip.Addr, class uint8) uint8 {
	if s := h.scopes.find(port); s != nil {
		return s.classes[source.Unmap()].Level(class)
	}
	return 0
}

func (h *host) MarkDirty(owner cep.Owner) { h.clients.markDirty(owner) }

func (h *host) AddClient(record session.Record) error { return h.sessions.openChannel(record) }

func (h *host) Unused(owner cep.Owner) { h.sessions.markAbsent(h.clients.byOwner[owner]) }

func (h *host) Ran() { h.sessions.followRequest() }

func (h *host) FreePort(service mad.ServiceID) { h.sessions.freePort(service) }

func (h *host) HasRoom() bool { return h.quotas.hasMemory() }

func (h *host) HasPlenty() bool { return h.quotas.hasPlenty }

func (h *host) WouldConnect(a *cep.Admission) bool {
	return h.quotas.hasPlenty && h.admissions.wouldConnect(a)
}

func (h *host) Join(m *ucma.Membership) error { return h.admissions.join(m) }

func (h *host) IsLocal(ip netip.Addr) bool { return h.router.isLocal(ip) }

func (h *host) Resolve(d resolver.Destination, timeout time.Duration, done func(resolver.Route, error)) error {
	return h.router.resolve(d, timeout, done)
}

func (h *host) Terms(path *cm.Path) cep.Terms { return h.carrier.Terms(path) }

func (h *host) CheckReach(r *cm.Request) error { return h.carrier.CheckReach(r) }

func (h *host) StartExpecting(owner cep.Owner, service mad.ServiceID) (isBurst bool) {
	return h.carrier.StartExpecting(owner, service)
}

func (h *host) StopExpecting(service mad.ServiceID) { h.carrier.StopExpecting(service) }

func (h *host) Leave(group ucma.GroupNumber) { h.carrier.Leave(carrier.GroupID(group)) }

func (h *host) Transfer(group ucma.GroupNumber, to cep.Owner) {
	h.carrier.Transfer(carrier.GroupID(group), to)
}
