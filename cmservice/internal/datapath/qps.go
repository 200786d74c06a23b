package datapath

import (
	"cmp"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qpowner"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// listing is a device's QPs as they were last listed, for all the pods that share it.
type listing struct {
	mu  sync.Mutex
	qps []qpowner.QP
	// kernel has those of the kernel's clients.
	kernel []kernelQP
	err    error
	// stale is when the device may be asked again.
	stale time.Time
}

// kernelQP is the QP of a kernel's client, and its connection.
type kernelQP struct {
	rdmadev.QP
	client rdmadev.KernelClient
}

// listKernelQPs runs in a namespace that has the device.
func listKernelQPs(device rdmadev.Index) (all []kernelQP, err error) {
	clients, err := rdmadev.KernelClients(device)
	for _, c := range clients {
		if qp, isThere := rdmadev.FindQP(device, c.Port, c.QPN); isThere {
			all = append(all, kernelQP{qp, c})
		}
	}
	return all, err
}

// pauseFactor keeps a device's firmware answering us for a tenth of its time at most.
const pauseFactor = 9

func (n *Node) listingOf(device rdmadev.Index) *listing {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listings[device] == nil {
		n.listings[device] = &listing{}
	}
	return n.listings[device]
}

// DropListings gives back the memory of those that are out of date.
func (n *Node) DropListings() {
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.listings, func(_ rdmadev.Index, l *listing) bool {
		if !l.mu.TryLock() {
			return false
		}
		defer l.mu.Unlock()
		return time.Now().After(l.stale)
	})
}

func (n *Node) qpsOf(ns *netns.NS, device rdmadev.Index) ([]qpowner.QP, []kernelQP, error) {
	l := n.listingOf(device)
	l.mu.Lock()
	defer l.mu.Unlock()
	began := time.Now()
	if began.Before(l.stale) {
		return l.qps, l.kernel, l.err
	}
	// Failing to enter one pod's namespace says nothing of the device.
	err := ns.Do(func() error {
		l.qps, l.err = qpowner.List(device)
		if l.err == nil {
			l.kernel, l.err = listKernelQPs(device)
		}
		l.stale = time.Now().Add(max(leastAge, pauseFactor*time.Since(began)))
		return nil
	})
	return l.qps, l.kernel, cmp.Or(err, l.err)
}

// qpTypes follows the kernel's enum ib_qp_type.
var qpTypes = map[uint8]string{2: "RC", 3: "UC", 4: "UD", 8: "RAW_PACKET", 9: "XRC_INI", 10: "XRC_TGT", 0xff: "DRIVER"}

func stateName(state uint8) nodeapi.QPState {
	if int(state) < len(nodeapi.QPStates) {
		return nodeapi.QPStates[state]
	}
	return nodeapi.QPState(strconv.Itoa(int(state)))
}

// QPs lists the pod's on the link's port, without their identity and connection.
func (m *Meter) QPs(link *gsi.Link) ([]nodeapi.QP, error) {
	m.mu.Lock()
	err := m.learnSharing(link)
	shared := m.shared
	m.mu.Unlock()
	if err != nil {
		return nil, err
	}
	qps, kernel, err := m.node.qpsOf(m.ns, rdmadev.Index(link.DeviceIndex))
	if err != nil {
		return nil, fmt.Errorf("listing the QPs of %s: %w", link.Device, err)
	}
	var all []nodeapi.QP
	for i := range qps {
		qp := &qps[i]
		if qp.BelongsTo([]netns.ID{m.ns.ID()}, shared) && (qp.Port == 0 || qp.Port == link.PortNum) {
			all = append(all, m.viewOf(link, &qp.QP, qp.Process))
		}
	}
	for i := range kernel {
		if c := &kernel[i].client; link.HasIP(c.Local.Addr()) {
			qp := m.viewOf(link, &kernel[i].QP, nodeapi.Process{Command: c.Module, Kernel: true})
			qp.Remote = c.Remote.String()
			all = append(all, qp)
		}
	}
	return all, nil
}

func (m *Meter) viewOf(link *gsi.Link, qp *rdmadev.QP, process nodeapi.Process) nodeapi.QP {
	return nodeapi.QP{Interface: m.attachment.IfName, PKey: link.Granted, RDMADevice: link.Device, QPN: qp.Number, RemoteQPN: qp.Remote,
		Type: cmp.Or(qpTypes[qp.Type], strconv.Itoa(int(qp.Type))), State: stateName(qp.State), Process: process}
}

// NewlyFailed takes the result of QPs, and returns those in the error state that were not at the last call.
func (m *Meter) NewlyFailed(qps []nodeapi.QP) (news []nodeapi.QP) {
	m.mu.Lock()
	defer m.mu.Unlock()
	failed := map[mad.QPN]bool{}
	for _, qp := range qps {
		if qp.State != nodeapi.QPError {
			continue
		}
		failed[qp.QPN] = true
		if !m.failedQPs[qp.QPN] {
			news = append(news, qp)
		}
	}
	m.failedQPs = failed
	return news
}

// ExplainFailed names the first of some QPs in the error state.
func ExplainFailed(qps []nodeapi.QP) string {
	first := &qps[0]
	which := fmt.Sprintf("QP 0x%06x on %s", uint32(first.QPN), first.Interface)
	if first.Process.IsKnown() {
		which += fmt.Sprintf(", of %v,", first.Process)
	}
	others := ""
	if len(qps) > 1 {
		others = fmt.Sprintf(", as are %d more", len(qps)-1)
	}
	return which + " is in the error state" + others + "; likely causes: its retries ran out because packets were lost or the peer has gone, " +
		"the peer had no receive posted or refused an access, or the program or a policy stopped it on purpose"
}
