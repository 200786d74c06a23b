// Package gate holds every program of a pod to its policy, whether or not the program asks the agent.
// A program must tell the kernel its peer before it can send. There, BPF programs refuse the peers
// that package access does not allow; and a QP that is no longer allowed is stopped from outside.
//
// The agent decides, and the kernel's maps only remember. docs/architecture.md has the whole picture.
package gate

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/gatedir"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// TickInterval is how often Tick is to be called.
const TickInterval = time.Second

// retryAfter lies between two attempts at what has failed.
const retryAfter = 10 * time.Second

// Node is a node's gate. It is in the kernel only while the node has a pod with an RDMA device,
// since it keeps the RDMA modules from being unloaded. It is safe for concurrent use.
type Node struct {
	pins bpf.Pins
	log  *zap.Logger
	// running has the goroutines that read the ring, and that detach programs.
	running sync.WaitGroup

	// loading is held while the gate is put into the kernel or taken out, which is slow. It comes before mu.
	loading sync.Mutex
	// attempted is when problem was last found out, and misses what the programs had then counted.
	attempted time.Time
	misses    uint64

	mu sync.Mutex
	// maps is set, and programs nil, while an earlier agent's programs are all there is.
	maps     *bpf.Maps
	programs *bpf.Programs
	// reports is nil until the pods are there that an earlier agent's reports may be for.
	reports *bpf.Reports
	problem error
	pods    map[*Pod]bool
	// unchecked has no QPs until the programs have missed a call.
	unchecked nodeapi.Flow
}

// Open takes up what an earlier agent has pinned in a folder. It loads nothing, and so is quick.
func Open(dir gatedir.Dir, log *zap.Logger) *Node {
	n := &Node{pins: bpf.Pins{Dir: dir}, log: log, pods: map[*Pod]bool{}}
	var err error
	n.maps, err = bpf.OpenMaps(n.pins)
	if err != nil {
		log.Error("cannot open the gate that is pinned", zap.Error(err))
	}
	return n
}

// load has this release's programs attached. If it fails, it may still give the maps of those that are.
func (n *Node) load() (*bpf.Maps, error) {
	n.loading.Lock()
	defer n.loading.Unlock()
	n.mu.Lock()
	known, isLoaded, problem := n.maps, n.programs != nil, n.problem
	n.mu.Unlock()
	if isLoaded {
		return known, nil
	}
	if problem != nil && time.Since(n.attempted) < retryAfter {
		return known, problem
	}
	return n.install(known)
}

// install takes loading held.
func (n *Node) install(known *bpf.Maps) (*bpf.Maps, error) {
	began := time.Now()
	installed, programs, err := bpf.Install(n.pins, known)
	n.attempted = time.Now()
	n.mu.Lock()
	defer n.mu.Unlock()
	if err != nil {
		return n.maps, n.noteProblem(err)
	}
	if n.programs != nil {
		n.running.Go(n.programs.Close)
	}
	n.maps, n.programs, n.problem, n.misses = installed, programs, nil, 0
	if known == nil {
		n.startReading()
	}
	n.log.Info("the gate is loaded", zap.Duration("took", time.Since(began)))
	return installed, nil
}

// noteProblem takes mu held.
func (n *Node) noteProblem(cause error) error {
	err := fmt.Errorf("the gate cannot load on this node: %w", cause)
	if fmt.Sprint(n.problem) != err.Error() {
		n.log.Warn("policy can hold only at the connection manager", zap.Error(err))
	}
	n.problem = err
	return err
}

// Probe says why the gate cannot load. If it is not loaded, that takes an attempt.
func (n *Node) Probe() error {
	n.loading.Lock()
	defer n.loading.Unlock()
	n.mu.Lock()
	isLoaded := n.programs != nil
	n.mu.Unlock()
	if isLoaded {
		return nil
	}
	return bpf.Probe(n.pins)
}

// KeepOnly removes the pods that have gone while no agent ran. It takes the namespaces of all that have not.
func (n *Node) KeepOnly(namespaces []netns.ID) {
	n.forget(func(namespace netns.ID) bool { return !slices.Contains(namespaces, namespace) })
}

// forget removes those of some pods that this agent does not serve, and with the last the gate itself.
func (n *Node) forget(isGone func(netns.ID) bool) {
	if n.currentMaps() == nil {
		return
	}
	n.loading.Lock()
	defer n.loading.Unlock()
	known := n.currentMaps()
	if known == nil {
		return
	}
	stored, err := known.Pods()
	for id, namespace := range stored {
		if err == nil && isGone(namespace) && n.podOf(id) == nil {
			err = known.RemovePod(id)
			delete(stored, id)
		}
	}
	if err == nil && len(stored) == 0 {
		err = n.unloadUnlessUsed()
	}
	if err != nil {
		n.log.Error("the gate keeps a pod that has gone", zap.Error(err))
	}
}

func (n *Node) currentMaps() *bpf.Maps {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.maps
}

func (n *Node) unloadUnlessUsed() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.pods) > 0 {
		return nil
	}
	err := n.pins.Remove()
	n.release()
	return err
}

// release takes mu held. Detaching waits for the kernel's readers, which no DEL need do.
func (n *Node) release() {
	if n.reports != nil {
		n.reports.Close()
	}
	if n.programs != nil {
		n.running.Go(n.programs.Close)
	}
	if n.maps != nil {
		n.running.Go(n.maps.Close)
	}
	n.maps, n.programs, n.reports = nil, nil, nil
}

// Close comes after every Pod's. What is pinned works on.
func (n *Node) Close() {
	n.loading.Lock()
	defer n.loading.Unlock()
	n.mu.Lock()
	n.release()
	n.mu.Unlock()
	n.running.Wait()
}

func (n *Node) allPods() []*Pod {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Keys(n.pods))
}

// podOf is nil for one that this agent does not serve.
func (n *Node) podOf(id bpf.PodID) *Pod {
	n.mu.Lock()
	defer n.mu.Unlock()
	for p := range n.pods {
		if p.id == id {
			return p
		}
	}
	return nil
}

// Failing says why some pod is not held to its policy though its network demands that, or is nil.
func (n *Node) Failing() error {
	for _, p := range n.allPods() {
		if err := p.failure(); err != nil {
			return err
		}
	}
	return nil
}
