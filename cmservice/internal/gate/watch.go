package gate

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Tick looks at what the programs have counted, and at the pins. It must not come before every pod is restored.
func (n *Node) Tick() {
	if !n.loading.TryLock() {
		return
	}
	defer n.loading.Unlock()
	n.mu.Lock()
	n.startReading()
	known, programs := n.maps, n.programs
	n.mu.Unlock()
	if programs == nil {
		return
	}
	err := errors.Join(n.passOnTallies(known), n.followMisses(programs))
	if err != nil {
		n.log.Error("cannot read the gate's counts", zap.Error(err))
	}
	// A DEL that found no agent may have removed them just as we started.
	if !n.pins.AreWhole() {
		_, _ = n.install(known) // it logs a failure, and the programs that are attached stay
	}
}

func (n *Node) passOnTallies(known *bpf.Maps) error {
	all, err := known.TakeTallies()
	for id, tally := range all {
		if tally.Unreported[bpf.KernelQP] > 0 {
			n.findKernelClients(func(*nic) bool { return true })
		}
		p := n.podOf(id)
		if p == nil || tally == (bpf.Tally{}) {
			continue
		}
		p.post(func(w *work) {
			for outcome, count := range tally.Unreported {
				w.unreported[outcome] += count
			}
			w.hasCounts = w.hasCounts || tally.HasCounts
			w.uncounted += uint64(tally.Uncounted)
		})
	}
	return err
}

// findKernelClients has each pod with a matching interface look whether a new client in the kernel is its own.
func (n *Node) findKernelClients(mayBeOn func(*nic) bool) {
	for _, p := range n.allPods() {
		if slices.ContainsFunc(*p.layout.Load(), mayBeOn) {
			p.lister.listSoon(false)
		}
	}
}

// Unchecked stands for the calls that the kernel has made without the programs, and that are therefore in no pod's flows.
func (n *Node) Unchecked() nodeapi.Flow {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.unchecked
}

func (n *Node) noteUnchecked(calls uint64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	now := time.Now()
	n.unchecked = nodeapi.Flow{Verdict: nodeapi.Lost, QPs: n.unchecked.QPs + calls, First: cmp.Or(n.unchecked.First, now), Last: now,
		Rule: "the kernel skipped the gate's programs for these calls, which may have been any pod's or the host's"}
}

// followMisses has every pod looked at after a call has gone unchecked, since nothing says whose it was.
func (n *Node) followMisses(programs *bpf.Programs) error {
	misses, err := programs.Misses()
	if err != nil || misses == n.misses {
		return err
	}
	n.noteUnchecked(misses - n.misses)
	n.misses = misses
	for _, p := range n.allPods() {
		p.post(func(w *work) { w.mayHaveSlipped = true })
	}
	return nil
}

// startReading takes mu held.
func (n *Node) startReading() {
	if n.maps == nil || n.reports != nil {
		return
	}
	reports, err := n.maps.OpenReports()
	if err != nil {
		n.log.Error("cannot read the gate's reports", zap.Error(err))
		return
	}
	n.reports = reports
	n.running.Go(func() { n.read(reports) })
}

func (n *Node) read(reports *bpf.Reports) {
	// A pod's goroutine that is held up must not make its reports pile up.
	const maxWaiting = 256
	for {
		report, err := reports.Next()
		if err != nil {
			return
		}
		if report.Outcome == bpf.KernelQP {
			n.findKernelClients(func(other *nic) bool { return other.device() == report.Device })
			continue
		}
		p := n.podOf(report.Pod)
		if p == nil {
			continue
		}
		p.post(func(w *work) {
			if len(w.reports) < maxWaiting {
				w.reports = append(w.reports, report)
			} else {
				w.unreported[report.Outcome]++
			}
		})
	}
}
