package carrier

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Client is what keeps an owner's kernel IDs alive while no agent runs.
type Client struct {
	// Keeper is zero if a later agent could not take the IDs back.
	Keeper kernelcm.Keeper
	PID    int32
}

// AddClient comes before the owner has an endpoint.
func (c *Carrier) AddClient(owner cep.Owner, client Client) {
	c.clients[owner] = client
	c.keepers[client.Keeper]++
}

// RemoveClient comes before the owner's endpoints are destroyed.
func (c *Carrier) RemoveClient(owner cep.Owner) {
	keeper := c.clients[owner].Keeper
	delete(c.clients, owner)
	c.keepers[keeper]--
	if c.keepers[keeper] == 0 {
		delete(c.keepers, keeper)
		c.bridge.KeeperGone(keeper)
	}
}

// ReviewListeners ends those that the kernel has for a program which is no longer expected to listen.
func (c *Carrier) ReviewListeners() { c.bridge.Listeners.ClientClosed() }

// Follow takes a slot of cep that has changed, after that turn's Dispatch.
func (c *Carrier) Follow(slot cep.Slot) {
	if c.hasKernel {
		c.bridge.Follow(slot)
	}
}

// FollowAll is Follow for every slot. It ends a restore.
func (c *Carrier) FollowAll() {
	for slot := cep.Slot(1); c.hasKernel && slot <= c.cm.Slots(); slot++ {
		c.bridge.Follow(slot)
	}
}

// TakeOps returns the work for the kernel's CM, which may be done once the journal has the turn's records.
func (c *Carrier) TakeOps() []kernelcm.Op { return c.bridge.TakeOps() }

// TakeReport acts on news from the kernel's CM.
func (c *Carrier) TakeReport(r *kernelcm.Report) { c.bridge.Take(r) }

// SetKernelBusy says whether the driver is too far behind to be given a new ID.
func (c *Carrier) SetKernelBusy(busy bool) { c.kernelBusy = busy }

// KernelConnections counts the endpoints that the kernel's CM carries.
func (c *Carrier) KernelConnections() int { return c.bridge.Connections() }

// KernelFiles is the most files that the driver needs: one for each keeper.
func (c *Carrier) KernelFiles() int {
	if !c.hasKernel {
		return 0
	}
	return len(c.keepers)
}

// KernelListens reports whether the kernel's CM listens on a service for the pod.
func (c *Carrier) KernelListens(service mad.ServiceID) bool { return c.bridge.Listeners.Hears(service) }

// KernelHears is for cep.Config. On RoCE, a request through the kernel's CM is in the default partition.
// isGranted means that the port takes the peer's requests there, whatever its own partition.
func (c *Carrier) KernelHears(id cep.PortID, service mad.ServiceID, isGranted bool) bool {
	p := c.ports.find(id)
	if p == nil || !p.usesKernel() {
		return false
	}
	isAdmitted := !p.Link.Ethernet || p.Link.Granted.Admits(mad.DefaultPKey) || isGranted
	return isAdmitted && c.KernelListens(service)
}

// IsStarting reports a client with a listener that the kernel does not have yet.
// Its program must not hear of it until then, or it might call a peer too soon.
func (c *Carrier) IsStarting(owner cep.Owner) bool { return c.bridge.Listeners.Starting(owner) }

// StartExpecting has the kernel's CM listen ahead of the program, as it would refuse an early request itself.
// It does not for a burst of binds, which are taken to be a dialler's.
func (c *Carrier) StartExpecting(owner cep.Owner, service mad.ServiceID) (isBurst bool) {
	isBurst = c.bridge.Listeners.CountBind()
	if c.hasKernel && !isBurst {
		c.bridge.Listeners.ListenAhead(owner, service)
	}
	return isBurst
}

// StopExpecting says that the program now listens, or will not.
func (c *Carrier) StopExpecting(service mad.ServiceID) { c.bridge.Listeners.Review(service) }

// These describe a multicast join, which only the kernel's CM can make.
type (
	// GroupID is the caller's name for it.
	GroupID = bridge.GroupID
	// Membership is what it asks for.
	Membership = bridge.Membership
)

// Join starts a join, whose outcome comes in Ready.
func (c *Carrier) Join(id GroupID, m Membership) error { return c.bridge.Join(id, m) }

// Leave ends a join, if there is one.
func (c *Carrier) Leave(id GroupID) { c.bridge.Leave(id) }

// Transfer says that a join now belongs to another client.
func (c *Carrier) Transfer(id GroupID, to cep.Owner) { c.bridge.Transfer(id, to) }

// Restore loads the kernel IDs, once cep and the clients are back.
func (c *Carrier) Restore(saved *journal.Records) error {
	holders := map[kernelcm.Keeper]int32{}
	for _, client := range c.clients {
		holders[client.Keeper] = client.PID
	}
	c.hasKernel = c.hasKernel || len(saved[journal.KernelID]) > 0
	return c.bridge.Restore(saved, func(keeper kernelcm.Keeper) (int32, bool) {
		pid, ok := holders[keeper]
		return pid, ok
	})
}

// SaveAll stores every record again. The carrier may change while pause runs; if that returns false, so does SaveAll.
func (c *Carrier) SaveAll(pause func() bool) bool { return c.bridge.SaveAll(pause) }

// bridgeHost is the carrier as bridge.Host.
type bridgeHost struct{ c *Carrier }

func (h bridgeHost) PortOf(local netip.Addr, pkey mad.PKey) (bridge.Port, bool) {
	p := h.c.ports.kernelsFor(local, pkey)
	if p == nil {
		return bridge.Port{}, false
	}
	return bridge.Port{ID: p.ID, Ethernet: p.Link.Ethernet, IfIndex: p.Link.InterfaceOf(local).IfIndex}, true
}

func (h bridgeHost) ListenAddresses() []bridge.Address { return h.c.listenAddresses }

func (h bridgeHost) KeeperOf(owner cep.Owner) kernelcm.Keeper { return h.c.clients[owner].Keeper }

func (h bridgeHost) HasLeft(owner cep.Owner) bool {
	_, known := h.c.clients[owner]
	return !known
}

func (h bridgeHost) Busy() bool { return h.c.kernelBusy }

func (h bridgeHost) ExpectsListener(id mad.ServiceID) bool { return h.c.cfg.ExpectsListener(id) }

func (h bridgeHost) Store(kind journal.Kind, n uint64, record []byte) { h.c.cfg.Store(kind, n, record) }

func (h bridgeHost) Screen(d *cep.Datagram) bool {
	p := h.c.ports.linked(d.Port)
	if p == nil {
		return true
	}
	h.c.logWay(d, "taken from the kernel's CM")
	h.c.learnFrom(p, d)
	held := h.c.holdRefusal(p, d)
	return !held
}

func (h bridgeHost) Listening(owner cep.Owner) {
	h.c.Ready.Listening = append(h.c.Ready.Listening, owner)
}

func (h bridgeHost) Joined(group GroupID, route cm.Route, qkey mad.QKey, err error) {
	if err != nil {
		h.Explain(netip.Addr{}, "the kernel's CM failed for a multicast group, while "+err.Error())
	}
	h.c.Ready.Joins = append(h.c.Ready.Joins, JoinOutcome{group, route, qkey, err})
}

func (h bridgeHost) Explain(peer netip.Addr, reason string) {
	f := nodeapi.Failure{Cause: nodeapi.CauseKernelCM, Reason: reason, CM: nodeapi.Kernel}
	if peer.IsValid() {
		f.Peer = peer.String()
	}
	h.c.Ready.Failures = append(h.c.Ready.Failures, f)
}
