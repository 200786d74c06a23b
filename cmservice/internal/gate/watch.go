package gate

import (
	"errors"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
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
	err := errors.Join(n.passOnUnreported(known), n.followMisses(programs))
	if err != nil {
		n.log.Error("cannot read the gate's counts", zap.Error(err))
	}
	// A DEL that found no agent may have removed them just as we started.
	if !n.pins.AreWhole() {
		_, _ = n.install(known) // it logs a failure, and the programs that are attached stay
	}
}

func (n *Node) passOnUnreported(known *bpf.Maps) error {
	all, err := known.TakeUnreported()
	for id, counts := range all {
		if p := n.podOf(id); p != nil {
			p.post(func(w *work) {
				for outcome, count := range counts {
					w.unreported[outcome] += count
				}
			})
		}
	}
	return err
}

// followMisses has every pod looked at after a call has gone unchecked, since nothing says whose it was.
func (n *Node) followMisses(programs *bpf.Programs) error {
	misses, err := programs.Misses()
	if err != nil || misses == n.misses {
		return err
	}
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
