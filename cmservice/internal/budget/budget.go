// Package budget is what a node's pods share: its endpoints, memory and descriptors, and how busy it is.
// Each pod reports what it holds, and asks before it takes more. No pod waits for another.
package budget

import (
	"sync/atomic"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
)

// Limits are the node's. Memory is in bytes.
type Limits struct{ Pods, Endpoints, Memory, Descriptors int }

// Usage is what one pod holds, or all of them.
type Usage struct {
	Endpoints, Memory, Descriptors int
	// WithClients is one for a pod that has a client.
	WithClients int
	// QueueTime is how long its unanswered requests make other pods' wait.
	QueueTime time.Duration
}

const (
	// One part in reservedMemory is divided among the pods that the node may have.
	reservedMemory = 8
	// ownDescriptors are kept for the agent's own sockets, and for looking at links.
	ownDescriptors = 160
)

// Budget is a node's. It is safe for concurrent use.
type Budget struct {
	limits                                                       Limits
	pods, endpoints, memory, descriptors, withClients, queueTime atomic.Int64
}

// New makes a budget of which nothing is used.
func New(limits Limits) *Budget { return &Budget{limits: limits} }

// Usage is the sum of what the pods last reported.
func (n *Budget) Usage() Usage {
	return Usage{Endpoints: int(n.endpoints.Load()), Memory: int(n.memory.Load()), Descriptors: int(n.descriptors.Load()),
		WithClients: int(n.withClients.Load()), QueueTime: time.Duration(n.queueTime.Load())}
}

// Overdrawn reports that memory which no pod had to ask for, such as unread events,
// has taken the node past its limit.
func (n *Budget) Overdrawn() bool { return int(n.memory.Load()) > n.limits.Memory }

// Account is one pod's part. Only that pod's goroutine may use it.
type Account struct {
	node     *Budget
	reported Usage
}

// Open makes an account that holds nothing.
func (n *Budget) Open() *Account {
	n.pods.Add(1)
	return &Account{node: n}
}

// Close gives everything back.
func (a *Account) Close() {
	a.Report(Usage{})
	a.node.pods.Add(-1)
}

// Report replaces what the node knows of the pod.
func (a *Account) Report(u Usage) {
	add(&a.node.endpoints, u.Endpoints-a.reported.Endpoints)
	add(&a.node.memory, u.Memory-a.reported.Memory)
	add(&a.node.descriptors, u.Descriptors-a.reported.Descriptors)
	add(&a.node.withClients, u.WithClients-a.reported.WithClients)
	add(&a.node.queueTime, u.QueueTime-a.reported.QueueTime)
	a.reported = u
}

// add spares busy pods the contention of a write that changes nothing.
func add[T int | time.Duration](total *atomic.Int64, change T) {
	if change != 0 {
		total.Add(int64(change))
	}
}

// HasBusyNeighbour reports whether another pod has a client.
func (a *Account) HasBusyNeighbour() bool {
	return int(a.node.withClients.Load()) > a.reported.WithClients
}

// OthersQueueTime is the sum of the other pods'.
func (a *Account) OthersQueueTime() time.Duration {
	return time.Duration(a.node.queueTime.Load()) - a.reported.QueueTime
}

// CheckEndpoints says why a pod that holds so many may not have another. A pod may
// have its share whatever the others hold, so that no crowd can shut it out.
func (a *Account) CheckEndpoints(held int) error {
	limits := a.node.limits
	total := int(a.node.endpoints.Load()) - a.reported.Endpoints + held
	if total >= limits.Endpoints && held >= limits.Endpoints/limits.Pods {
		return cm.ErrLimit.With("the node has its %d endpoints (setting max-endpoints)", limits.Endpoints)
	}
	return nil
}

// HasMemory reports whether a pod that holds so many bytes may take more.
func (a *Account) HasMemory(held int) bool {
	limits := a.node.limits
	reserved := limits.Memory / reservedMemory
	total := int(a.node.memory.Load()) - a.reported.Memory + held
	return total < limits.Memory-reserved || held < reserved/limits.Pods
}

// CheckMemory is HasMemory with the reason.
func (a *Account) CheckMemory(held int) error {
	if !a.HasMemory(held) {
		return cm.ErrLimit.With("the node's pods have used up the agent's %d MiB (setting max-memory)", a.node.limits.Memory>>20)
	}
	return nil
}

// UnreadAllowance is how many bytes of unread events a pod may keep, if there is a limit:
// while the node is overdrawn, its part of the reserve among the pods that there are.
func (a *Account) UnreadAllowance() (bytes int, limited bool) {
	return a.node.limits.Memory / reservedMemory / int(a.node.pods.Load()), a.node.Overdrawn()
}

// CheckDescriptors says why a pod that holds so many may not have another. No pod may
// hold more than are free, so there are always some left for the others.
func (a *Account) CheckDescriptors(held int) error {
	limit := a.node.limits.Descriptors
	total := int(a.node.descriptors.Load()) - a.reported.Descriptors + held
	if held >= limit-ownDescriptors-total {
		return cm.ErrLimit.With("the pod has its part of the agent's %d descriptors; close clients, or raise the agent's RLIMIT_NOFILE", limit)
	}
	return nil
}
