package cmservice

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// maxKernelOps bounds a pod's calls that wait for the kernel's CM.
const maxKernelOps = 1 << 16

// kernelCM is a pod's use of the kernel's CM: a bridge, and once that has work, a driver.
type kernelCM struct {
	pod    *pod
	bridge *kernelcm.Bridge
	driver *kernelcm.Driver
	// active means that the bridge follows cep. It stays so once any scope has needed it.
	active bool
	// keepers counts the sessions of each keeper.
	keepers map[kernelcm.Keeper]int
}

func newKernelCM(p *pod) *kernelCM {
	k := &kernelCM{pod: p, keepers: map[kernelcm.Keeper]int{}}
	k.bridge = kernelcm.NewBridge(p.cm, k, p.agent.rand)
	return k
}

// checkKernel says why a link cannot use the kernel's CM, or is nil. It blocks.
func checkKernel(cfg *Config, link *gsi.Link) error {
	switch {
	case link.Transport != gsi.Umad:
		return errors.New("the interface has no RDMA device")
	case !link.Ethernet && link.InterfacePKey.Partition() != link.Granted.Partition():
		return fmt.Errorf("%s is in partition %v and the network in %v; give both the same pkey", link.IfName, link.InterfacePKey, link.Granted)
	}
	return cfg.checkNodeKernel()
}

// checkNodeKernel says why the node cannot use the kernel's CM, or is nil. It may
// load a module, and so blocks.
func (c *Config) checkNodeKernel() error {
	if !c.kernelCM {
		return errors.New("the setting kernel-cm is off")
	}
	// Where ib_cm is not loaded, loading it would take the standard class from later pods.
	if _, err := os.Stat(kernelcm.Device); err != nil && sysfs.Host.Loaded("ib_cm") {
		_ = rdmadev.LoadKernelCM() // the next look says whether it worked
	}
	if _, err := os.Stat(kernelcm.Device); err != nil {
		return fmt.Errorf("the agent sees no %s; run modprobe rdma_ucm on the node, and remove any rule that blocks it from /etc/modprobe.d", kernelcm.Device)
	}
	return nil
}

// whyAgentsOnly says why a new pod on an RDMA device would reach only peers that
// have an agent, or is empty. It blocks.
func (c *Config) whyAgentsOnly() string {
	if c.wireMode == "auto" && !sysfs.Host.Loaded("ib_cm") || !sysfs.Host.Loaded("ib_core") {
		return ""
	}
	if err := c.checkNodeKernel(); err != nil {
		return err.Error()
	}
	return ""
}

// usesKernel reports whether the kernel's CM carries the scope's connections with peers that have no agent.
func (s *scope) usesKernel() bool { return s.link != nil && s.noKernel == nil && !s.standard() }

// reach names the CM that serves the scope's peers without an agent.
func (s *scope) reach() nodeapi.CM {
	switch {
	case s.standard():
		return nodeapi.CEP
	case s.usesKernel():
		return nodeapi.Kernel
	}
	return nodeapi.NoCM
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
	for _, s := range k.pod.sessions {
		holders[s.keeperOrNone()] = s.process.PID
	}
	k.active = k.active || len(saved[journal.KernelID]) > 0
	return k.bridge.Restore(saved, func(keeper kernelcm.Keeper) (int32, bool) {
		pid, ok := holders[keeper]
		return pid, ok
	})
}

// submit gives the driver the turn's work, once the journal has it.
func (k *kernelCM) submit() {
	ops := k.bridge.TakeOps()
	if len(ops) == 0 {
		return
	}
	if k.driver == nil {
		var err error
		k.driver, err = kernelcm.NewDriver(k.pod.ns, kernelcm.DriverConfig{Report: k.report, PeerGID: k.peerGID})
		if err != nil {
			k.pod.log.Error("cannot use the kernel's CM", zap.Error(err))
			k.take(kernelcm.FailAll(ops, err))
			return
		}
	}
	k.driver.Submit(ops)
}

// report runs on the driver's thread.
func (k *kernelCM) report(reports []kernelcm.Report) {
	_ = k.pod.agent.do(func() error { // if the agent is stopping, the next one finds out for itself
		k.take(reports)
		return nil
	})
}

func (k *kernelCM) take(reports []kernelcm.Report) {
	p := k.pod
	if p.retired {
		return
	}
	p.touch()
	for i := range reports {
		r := &reports[i]
		if r.Kind == kernelcm.Unkept {
			p.log.Warn("a client's connections through the kernel's CM will not outlive this agent", zap.Error(r.Err))
		}
		k.bridge.Take(r)
		p.deliver()
	}
}

// peerGID runs on the driver's thread. The peer has just resolved our address, so
// the neighbour table usually has it.
func (k *kernelCM) peerGID(local, remote netip.Addr) (mad.GID, error) {
	ctx, cancel := context.WithTimeout(k.pod.agent.ctx, time.Second)
	defer cancel()
	return gsi.FindIPoIBPeer(ctx, k.pod.ns, local, remote)
}

// close lets go of the driver, and then of what the driver needs.
func (k *kernelCM) close(then func()) {
	driver := k.driver
	if driver == nil {
		then()
		return
	}
	k.driver = nil
	k.pod.agent.background.Go(func() {
		driver.Close()
		then()
	})
}

// keeperOrNone is zero if a later agent could not borrow the keeper.
func (s *session) keeperOrNone() kernelcm.Keeper {
	switch {
	case s.process.PID == 0:
		return 0
	case s.dialect == podproto.Verbs:
		return s.token // a Go client never reads its beacon
	}
	return s.keeper
}

func (k *kernelCM) sessionOpened(s *session) { k.keepers[s.keeperOrNone()]++ }

func (k *kernelCM) sessionClosed(s *session) {
	k.bridge.ClientClosed()
	keeper := s.keeperOrNone()
	k.keepers[keeper]--
	if k.keepers[keeper] == 0 {
		delete(k.keepers, keeper)
		k.bridge.KeeperGone(keeper)
	}
}

// The rest is the pod as the bridge sees it.

func (k *kernelCM) PortOf(local netip.Addr, pkey mad.PKey) (kernelcm.Port, bool) {
	s, _ := k.pod.source(func(s *scope, a gsi.Address) bool {
		return s.usesKernel() && a.IP == local && (s.link.Ethernet || s.link.Granted.Partition() == pkey.Partition())
	})
	if s == nil {
		return kernelcm.Port{}, false
	}
	return kernelcm.Port{ID: s.id, Ethernet: s.link.Ethernet, IfIndex: s.link.InterfaceOf(local).IfIndex}, true
}

func (k *kernelCM) KeeperOf(owner cep.Owner) kernelcm.Keeper {
	if s := k.pod.sessions[owner]; s != nil {
		return s.keeperOrNone()
	}
	return 0
}

func (k *kernelCM) Busy() bool { return k.driver != nil && k.driver.Queued() >= maxKernelOps }

func (k *kernelCM) MayListenAgain(id mad.ServiceID) bool { return k.pod.ids.MayListenAgain(id) }

func (k *kernelCM) Screen(d *cep.Datagram) bool {
	s := k.pod.scope(d.Port)
	if s == nil || s.link == nil {
		return true
	}
	s.learnFrom(d)
	return !s.holdRefusal(d)
}

func (k *kernelCM) Listening(owner cep.Owner) {
	if s := k.pod.sessions[owner]; s != nil {
		for _, c := range s.conns {
			c.queue()
		}
	}
}

func (k *kernelCM) Joined(group kernelcm.GroupID, route cm.Route, qkey mad.QKey, err error) {
	if err != nil {
		k.Explain(netip.Addr{}, "the kernel's CM failed for a multicast group, while "+err.Error())
	}
	k.pod.ids.Joined(ucma.GroupNumber(group), &route, qkey, err)
}

func (k *kernelCM) Explain(peer netip.Addr, reason string) {
	f := nodeapi.Failure{Reason: reason, CM: nodeapi.Kernel}
	if peer.IsValid() {
		f.Peer = peer.String()
	}
	k.pod.noteFailure(f)
}

func (k *kernelCM) Store(kind journal.Kind, n uint64, record []byte) { k.pod.store(kind, n, record) }
