package gate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/stop"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qpowner"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// lister finds the flows that the programs do not count: those of the kernel's clients, and those of QPs
// that are older than the pod's gate. It has a goroutine only while it has work. It is safe for concurrent use.
type lister struct {
	ctx     context.Context
	host    Host
	node    *Node
	layout  *atomic.Pointer[layout]
	running sync.WaitGroup

	mu sync.Mutex
	// isWanted means that there is to be another listing, and wantsQPs that it is to have programs' QPs too.
	isRunning, isWanted, wantsQPs bool

	// known has the kernel's clients of the last listing. It is nil before the first, and is the goroutine's.
	known map[kernelClient]bool
}

type kernelClient struct {
	device rdmadev.Index
	rdmadev.KernelClient
}

func (ls *lister) init(ctx context.Context, p *Pod) {
	ls.ctx, ls.host, ls.node, ls.layout = ctx, p.host, p.node, &p.layout
}

// listSoon does not wait.
func (ls *lister) listSoon(withQPs bool) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.isWanted, ls.wantsQPs = true, ls.wantsQPs || withQPs
	if !ls.isRunning && ls.ctx.Err() == nil {
		ls.isRunning = true
		ls.running.Go(ls.run)
	}
}

// wait follows the end of ctx. No listing begins after it.
func (ls *lister) wait() {
	ls.mu.Lock()
	ls.isRunning = true
	ls.mu.Unlock()
	ls.running.Wait()
}

func (ls *lister) takeWork() (isWanted, withQPs bool) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	isWanted, withQPs = ls.isWanted, ls.wantsQPs
	ls.isRunning, ls.isWanted, ls.wantsQPs = isWanted, false, false
	return isWanted, withQPs
}

func (ls *lister) run() {
	for {
		isWanted, withQPs := ls.takeWork()
		if !isWanted {
			return
		}
		began, current := time.Now(), *ls.layout.Load()
		err := ls.listKernelClients(current)
		took := time.Since(began)
		if withQPs {
			err = errors.Join(err, ls.listQPs(current))
		}
		if err != nil && ls.ctx.Err() == nil {
			ls.host.Log().Warn("the pod's flows may lack some QPs", zap.Error(err))
		}
		if !retry.Sleep(ls.ctx, restFactor*took) {
			return
		}
	}
}

func (ls *lister) listKernelClients(current layout) error {
	if len(current) == 0 {
		return nil
	}
	clients, err := ls.findKernelClients(current)
	if err != nil {
		return fmt.Errorf("listing the kernel's clients: %w", err)
	}
	var flows []nodeapi.Flow
	present := map[kernelClient]bool{}
	for _, c := range clients {
		present[c] = true
		for _, n := range current.on(c.device) {
			if !ls.known[c] && n.Link.HasIP(c.Local.Addr()) {
				flows = append(flows, n.flowOfKernel(&c.KernelClient))
			}
		}
	}
	if ls.known == nil && len(flows) > 0 {
		ls.host.AddExistingFlows(flows)
	} else {
		ls.host.AddFlows(flows)
	}
	ls.known = present
	return nil
}

func (ls *lister) findKernelClients(current layout) (all []kernelClient, err error) {
	err = ls.host.NS().Do(func() error {
		for _, d := range current.devices() {
			clients, err := rdmadev.KernelClients(d.Index)
			if err != nil {
				return err
			}
			for _, c := range clients {
				all = append(all, kernelClient{d.Index, c})
			}
		}
		return nil
	})
	return all, err
}

func (n *nic) flowOfKernel(c *rdmadev.KernelClient) nodeapi.Flow {
	peer := c.Remote.Addr()
	f := n.FlowOf(cep.Admission{Inbound: c.IsInbound, Port: n.Port, ServiceID: c.Service(), PeerGID: mad.GIDFromIP(peer), PeerIP: peer, PKey: n.PKey})
	if f.Verdict == nodeapi.WouldDeny {
		f.Rule += "; but no policy holds for a client in the kernel"
	}
	f.Process, f.QPs = nodeapi.Process{Command: c.Module, Kernel: true}, 1
	f.First = time.Now()
	f.Last = f.First
	return f
}

// listQPs leaves out datagram QPs, whose address handles cannot be read.
func (ls *lister) listQPs(current layout) error {
	pod := &stop.Pod{NS: ls.host.NS()}
	for _, d := range current.devices() {
		pod.Devices = append(pod.Devices, stop.Device{Index: d.Index, InfiniBandPorts: d.InfiniBandPorts})
	}
	qps, listing := stop.List(pod)
	if len(qps) == 0 {
		return listing
	}
	connected, err := ls.host.RemoteQPs(ls.ctx)
	if err != nil {
		return err
	}

	hasNoOwnFlow := func(qp stop.QP) bool {
		return qp.IsDatagram() || connected[access.RemoteQP{Destination: qp.Primary, QPN: qp.RemoteQPN}]
	}
	var flows []nodeapi.Flow
	now := time.Now()
	for _, qp := range slices.DeleteFunc(slices.Clone(qps), hasNoOwnFlow) {
		c := bpf.Count{Target: namedOf(&qp, qp.Primary).Target, Want: bpf.WantConnection, Calls: 1, Process: qp.Holders[0], First: now, Last: now}
		flows = append(flows, current.flowOf(&c, current.carrying(c.Target).peerAt(c.Destination)))
	}
	ls.host.AddExistingFlows(flows)
	return errors.Join(listing, ls.host.NS().Do(func() error { return ls.notePeers(current, qps) }))
}

// notePeers is for qps. A verbs file gives a QP's peer and not its number, and netlink its number and not its peer.
// So the two are matched by process and remote QP, wherever that leaves no doubt. It runs inside the pod.
func (ls *lister) notePeers(current layout, qps []stop.QP) error {
	type match struct {
		device rdmadev.Index
		pid    int32
		remote mad.QPN
	}
	targets := map[match][]bpf.Target{}
	for i := range qps {
		for _, holder := range qps[i].Holders {
			m, target := match{qps[i].Primary.Device, holder.PID, qps[i].RemoteQPN}, namedOf(&qps[i], qps[i].Primary).Target
			if !qps[i].IsDatagram() && !slices.Contains(targets[m], target) {
				targets[m] = append(targets[m], target)
			}
		}
	}
	known := ls.node.currentMaps()
	if known == nil {
		return nil
	}
	for _, d := range current.devices() {
		listed, err := qpowner.List(d.Index)
		if err != nil {
			return err
		}
		for _, qp := range listed {
			if found := targets[match{d.Index, qp.Process.PID, qp.Remote}]; len(found) == 1 {
				known.SetPeer(qp.Number, qp.Remote, found[0])
			}
		}
	}
	return nil
}
