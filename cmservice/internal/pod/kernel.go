package pod

import (
	"net/netip"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// kernelCM is a pod's use of the kernel's CM, and the pod as the bridge sees it.
type kernelCM struct {
	pod    *Pod
	bridge *bridge.Bridge
	// active means that the bridge follows cep. It stays so once any scope has needed it.
	active bool
	// keepers counts the clients of each keeper.
	keepers map[kernelcm.Keeper]int
	// busy is the last KernelBusy.
	busy bool
}

func newKernelCM(p *Pod) *kernelCM {
	k := &kernelCM{pod: p, keepers: map[kernelcm.Keeper]int{}}
	k.bridge = bridge.New(p.cm, k, p.cfg.Rand)
	return k
}

// KernelBusy says whether the driver is too far behind to be given a new ID.
type KernelBusy bool

func (in KernelBusy) apply(p *Pod) { p.kernel.busy = bool(in) }

// KernelReports is news from the driver.
type KernelReports []kernelcm.Report

func (in KernelReports) apply(p *Pod) {
	for i := range in {
		if in[i].Kind == kernelcm.Unkept {
			p.cfg.Log.Warn("a client's connections through the kernel's CM will not outlive this agent", zap.Error(in[i].Err))
		}
		if p.debug != nil && in[i].Err != nil {
			p.debug.Debug("the kernel's CM failed", zap.Error(in[i].Err))
		}
		p.kernel.bridge.Take(&in[i])
		p.deliverEvents()
	}
}

// activate shows the bridge what cep already has.
func (k *kernelCM) activate() {
	if !k.active {
		k.active = true
		k.followAll()
	}
}

func (k *kernelCM) followAll() {
	for slot := cep.Slot(1); slot <= k.pod.cm.Slots(); slot++ {
		k.bridge.Follow(slot)
	}
}

func (k *kernelCM) restore(saved *journal.Records) error {
	holders := map[kernelcm.Keeper]int32{}
	for _, c := range k.pod.clients {
		holders[c.keeper] = c.process.PID
	}
	k.active = k.active || len(saved[journal.KernelID]) > 0
	return k.bridge.Restore(saved, func(keeper kernelcm.Keeper) (int32, bool) {
		pid, ok := holders[keeper]
		return pid, ok
	})
}

func (k *kernelCM) releaseKeeper(keeper kernelcm.Keeper) {
	k.keepers[keeper]--
	if k.keepers[keeper] == 0 {
		delete(k.keepers, keeper)
		k.bridge.KeeperGone(keeper)
	}
}

func (k *kernelCM) PortOf(local netip.Addr, pkey mad.PKey) (bridge.Port, bool) {
	s, _ := k.pod.findAddress(func(s *scope, a gsi.Address) bool {
		return s.usesKernel() && a.IP == local && (s.link.Ethernet || s.link.Granted.Partition() == pkey.Partition())
	})
	if s == nil {
		return bridge.Port{}, false
	}
	return bridge.Port{ID: s.id, Ethernet: s.link.Ethernet, IfIndex: s.link.InterfaceOf(local).IfIndex}, true
}

func (k *kernelCM) KeeperOf(owner cep.Owner) kernelcm.Keeper {
	if c := k.pod.clients[owner]; c != nil {
		return c.keeper
	}
	return 0
}

func (k *kernelCM) Busy() bool { return k.busy }

func (k *kernelCM) ExpectsListener(id mad.ServiceID) bool { return k.pod.ids.ExpectsListener(id) }

func (k *kernelCM) Screen(d *cep.Datagram) bool {
	s := k.pod.linkedScope(d.Port)
	if s == nil {
		return true
	}
	k.pod.logWay(d, "taken from the kernel's CM")
	k.pod.learnFrom(s, d)
	held := k.pod.holdRefusal(s, d)
	return !held
}

func (k *kernelCM) Listening(owner cep.Owner) { k.pod.retryHeldBack(owner) }

func (k *kernelCM) Joined(group bridge.GroupID, route cm.Route, qkey mad.QKey, err error) {
	if err != nil {
		k.Explain(netip.Addr{}, "the kernel's CM failed for a multicast group, while "+err.Error())
	}
	k.pod.ids.Joined(ucma.GroupNumber(group), &route, qkey, err)
}

func (k *kernelCM) Explain(peer netip.Addr, reason string) {
	f := nodeapi.Failure{Cause: nodeapi.CauseKernelCM, Reason: reason, CM: nodeapi.Kernel}
	if peer.IsValid() {
		f.Peer = peer.String()
	}
	k.pod.noteFailure(f)
}

func (k *kernelCM) Store(kind journal.Kind, n uint64, record []byte) {
	k.pod.records.Store(kind, n, record)
}
