package gate

import (
	"fmt"
	"slices"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// maxDatagramPeers bounds a pod's approvals that no connection's end withdraws.
const maxDatagramPeers = 1 << 14

// approvals are what the pod's CM has opened the gate for. They are safe for concurrent use.
type approvals struct {
	host Host

	mu sync.Mutex
	// tables is nil while the pod is not in the kernel's maps. Else they have all that follows, as far as it fits.
	tables *bpf.Pod
	// connections counts those that have each remote QP.
	connections map[access.RemoteQP]int
	datagrams   map[access.Destination]cep.Admission
	// hasEnded means that a connection has ended since takeEnded. Its program may have kept the QP.
	hasEnded bool
}

func (a *approvals) init(host Host) {
	a.host, a.connections, a.datagrams = host, map[access.RemoteQP]int{}, map[access.Destination]cep.Admission{}
}

func (a *approvals) apply(connections []access.Approval, datagrams []access.DatagramApproval) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var added, removed []access.RemoteQP
	for _, c := range connections {
		if !c.IsWithdrawn && a.addConnection(c.RemoteQP) {
			added = append(added, c.RemoteQP)
		}
		if c.IsWithdrawn && a.removeConnection(c.RemoteQP) {
			removed = append(removed, c.RemoteQP)
		}
	}
	// A QP can be in both lists, and its count then says which holds.
	a.writeAll(slices.DeleteFunc(added, func(qp access.RemoteQP) bool { return a.connections[qp] == 0 }))
	a.eraseAll(slices.DeleteFunc(removed, func(qp access.RemoteQP) bool { return a.connections[qp] > 0 }))
	for _, d := range datagrams {
		a.addDatagrams(d)
	}
}

func (a *approvals) addConnection(qp access.RemoteQP) (isFirst bool) {
	count := a.connections[qp] + 1
	a.connections[qp] = count
	return count == 1
}

func (a *approvals) removeConnection(qp access.RemoteQP) (wasLast bool) {
	a.hasEnded = true
	count := a.connections[qp] - 1
	if count > 0 {
		a.connections[qp] = count
		return false
	}
	delete(a.connections, qp)
	return true
}

// writeAll takes one system call. That stops at a failure, so each is then written alone, to say which have failed.
func (a *approvals) writeAll(qps []access.RemoteQP) {
	if a.tables == nil || len(qps) == 0 || a.tables.ApproveConnections(qps) == nil {
		return
	}
	for _, qp := range qps {
		a.write(qp, cep.Admission{})
	}
}

// eraseAll is like writeAll.
func (a *approvals) eraseAll(qps []access.RemoteQP) {
	if a.tables == nil || len(qps) == 0 || a.tables.WithdrawConnections(qps) == nil {
		return
	}
	for _, qp := range qps {
		a.erase(qp)
	}
}

func (a *approvals) addDatagrams(d access.DatagramApproval) {
	before, isKnown := a.datagrams[d.Destination]
	switch {
	case isKnown && before == d.Admission:
	case !isKnown && len(a.datagrams) >= maxDatagramPeers:
		a.tellFull(d.Destination, fmt.Errorf("it has its %d peers of queries and groups", maxDatagramPeers))
	default:
		a.datagrams[d.Destination] = d.Admission
		a.write(bpf.Datagrams(d.Destination), d.Admission)
	}
}

func (a *approvals) write(qp access.RemoteQP, admission cep.Admission) {
	if a.tables == nil {
		return
	}
	if err := a.tables.Approve(qp, admission); err != nil {
		a.tellFull(qp.Destination, fmt.Errorf("it may have %d approvals: %w", bpf.MaxApprovals, err))
	}
}

func (a *approvals) erase(qp access.RemoteQP) {
	if a.tables == nil {
		return
	}
	if err := a.tables.Withdraw(qp); err != nil {
		a.host.Failed(nodeapi.Failure{Cause: nodeapi.CauseGate, Peer: qp.String(), Reason: "the gate stays open for a connection that has ended: " + err.Error()})
	}
}

func (a *approvals) tellFull(to access.Destination, cause error) {
	a.host.Failed(nodeapi.Failure{Cause: nodeapi.CauseGate, Peer: to.String(),
		Reason: "the pod's gate has no room for this peer, and stays closed to it unless policy allows it on every port; " + cause.Error()})
}

// useTables writes what there is so far. With nil it lets go of them.
func (a *approvals) useTables(tables *bpf.Pod) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.tables = tables
	for qp := range a.connections {
		a.write(qp, cep.Admission{})
	}
	for to, admission := range a.datagrams {
		a.write(bpf.Datagrams(to), admission)
	}
}

// adopt takes what an earlier agent has left in the tables, once every connection has been listed.
// The journal has no trace of queries, so theirs are kept; those of connections that have ended are not.
func (a *approvals) adopt(stored map[access.RemoteQP]cep.Admission) {
	for qp, admission := range stored {
		a.adoptOne(qp, admission)
	}
}

func (a *approvals) adoptOne(qp access.RemoteQP, admission cep.Admission) {
	a.mu.Lock()
	defer a.mu.Unlock()
	_, isKnown := a.datagrams[qp.Destination]
	switch isDatagrams := qp == bpf.Datagrams(qp.Destination); {
	case isDatagrams && !isKnown:
		a.datagrams[qp.Destination] = admission
	case !isDatagrams && a.connections[qp] == 0:
		a.erase(qp)
	}
}

// keepDatagrams withdraws those whose admission is no longer allowed.
func (a *approvals) keepDatagrams(allows func(cep.Admission) bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for to, admission := range a.datagrams {
		if !allows(admission) {
			delete(a.datagrams, to)
			a.erase(bpf.Datagrams(to))
		}
	}
}

func (a *approvals) hasConnection(qp access.RemoteQP) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.connections[qp] > 0
}

func (a *approvals) hasDatagrams(to access.Destination) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	_, found := a.datagrams[to]
	return found
}

func (a *approvals) takeEnded() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	hasEnded := a.hasEnded
	a.hasEnded = false
	return hasEnded
}
