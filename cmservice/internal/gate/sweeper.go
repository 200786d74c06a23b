package gate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/stop"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

const (
	// sweepWait bounds a sweep. A program can hold one up in the kernel.
	sweepWait = 30 * time.Second
	// restFactor keeps sweeps that are only a precaution to a tenth of the time. Each QP costs an adapter two firmware commands.
	restFactor = 9
)

// ErrDEVX marks a sweep that has stopped all but the QPs which a program has made through DEVX.
var ErrDEVX = errors.New("has made objects through DEVX, and QPs among those cannot be stopped; end that process")

// sweeper decides when to look at a pod's QPs, and has those stopped that may not stay.
type sweeper struct {
	host      Host
	approvals *approvals
	tables    *tables

	// mayHaveLeftovers means that a connection has ended since the last sweep. Its program may have kept the QP.
	mayHaveLeftovers bool
	// due is when to sweep without a new reason, or zero. rested is when a precaution may be next.
	due, rested time.Time
}

// failures say why QPs may still run: those of a situation's orders, and any of the pod's.
type failures struct{ ofConnections, ofPod error }

func (sw *sweeper) work(ctx context.Context, s *situation) failures {
	restricts := s.isQuarantined || s.layout.isRestricted()
	revokes := s.hasNewPlan && restricts && slices.ContainsFunc(s.layout, s.revokes)
	isDue := !sw.due.IsZero() && !time.Now().Before(sw.due)
	if !restricts {
		sw.due = time.Time{}
	}
	mustLook := restricts && (s.mustLook || isDue)
	if !mustLook && !revokes && len(s.orders) == 0 {
		return failures{}
	}
	named, isWhole := sw.tables.readNamed()
	j := newJudge(s, sw.approvals, named)
	j.judgesAll = mustLook || (revokes && (!isWhole || j.findsDenied() || s.isNewlyShut()))
	if revokes && !j.judgesAll {
		j.judgesAll = sw.looksForLeftovers()
	}
	if !j.judgesAll && len(s.orders) == 0 {
		sw.forgetLeft(j)
		return failures{}
	}
	return sw.sweep(ctx, j)
}

func (j *judge) findsDenied() bool {
	for n := range j.named {
		if n.DatagramPID == 0 && j.judgeTarget(n) >= unknown {
			return true
		}
		if n.DatagramPID != 0 && j.deniesDatagrams(n) && !j.hasLeft(n) {
			return true
		}
	}
	return false
}

// isNewlyShut is for datagram QPs that only receive, and so have named nobody.
func (s *situation) isNewlyShut() bool {
	isShut := func(n *nic) bool { return n.Disconnects() && n.Certain().ExplainShut() != "" }
	return slices.ContainsFunc(s.layout, func(n *nic) bool {
		wasShut := slices.ContainsFunc(s.before, func(old *nic) bool { return old.Port == n.Port && isShut(old) })
		return isShut(n) && !wasShut
	})
}

// looksForLeftovers puts that off until the device has had its rest.
func (sw *sweeper) looksForLeftovers() bool {
	sw.mayHaveLeftovers = sw.approvals.takeEnded() || sw.mayHaveLeftovers
	if sw.mayHaveLeftovers && time.Now().Before(sw.rested) {
		sw.due = sw.rested
		return false
	}
	return sw.mayHaveLeftovers
}

func (sw *sweeper) sweep(ctx context.Context, j *judge) (f failures) {
	began := time.Now()
	if j.judgesAll {
		sw.approvals.takeEnded()
		sw.mayHaveLeftovers, sw.due = false, time.Time{}
	}
	result, err := sw.run(ctx, j)
	sw.rested = time.Now().Add(restFactor * time.Since(began))
	if ctx.Err() != nil {
		return failures{err, err}
	}
	sw.tellStopped(j, &result)
	f = failures{err, err}
	if j.judgesAll {
		f.ofPod = errors.Join(err, j.findUnstopped(&result))
	}
	if f.ofPod != nil {
		sw.host.Failed(nodeapi.Failure{Cause: nodeapi.CauseNotStopped, Reason: "NOT STOPPED: " + f.ofPod.Error()})
	}
	switch {
	case err != nil, j.judgesAll && j.hasUnknown(&result):
		sw.due = time.Now().Add(retryAfter)
	case j.judgesAll:
		sw.noteKept(j, result.Kept)
	}
	return f
}

// run leaves a sweep that takes too long to itself.
func (sw *sweeper) run(ctx context.Context, j *judge) (stop.Result, error) {
	made, err := sw.tables.madeNamespaces()
	if err != nil {
		return stop.Result{}, fmt.Errorf("listing the namespaces that the pod has made: %w", err)
	}
	pod := &stop.Pod{NS: sw.host.NS(), MadeNamespaces: made, OnAnyDevice: j.isQuarantined}
	for _, d := range j.layout.devices() {
		first := j.layout.on(d.Index).first()
		isolation, err := sw.host.Isolation(ctx, &first.Rules)
		pod.Devices = append(pod.Devices, stop.Device{Index: d.Index, InfiniBandPorts: d.InfiniBandPorts,
			IsOwn: err == nil && !isolation.SharedDevice, HasDEVX: first.Link.HasDEVX()})
	}
	type outcome struct {
		stop.Result
		err error
	}
	done := make(chan outcome, 1)
	go func() {
		result, err := stop.Sweep(pod, stop.Order{Stops: j.stops, Suspects: j.suspects})
		done <- outcome{result, err}
	}()
	select {
	case o := <-done:
		return o.Result, o.err
	case <-time.After(sweepWait):
		return stop.Result{}, fmt.Errorf("the kernel has not answered about the pod's QPs in %v; delete the pod", sweepWait)
	case <-ctx.Done():
		return stop.Result{}, ctx.Err()
	}
}

// noteKept brings the table of named peers into line with the QPs that there are.
func (sw *sweeper) noteKept(j *judge, kept []stop.QP) {
	inUse := map[bpf.Named]bool{}
	for i := range kept {
		if kept[i].IsDatagram() {
			continue
		}
		for _, path := range j.pathsOf(&kept[i]) {
			inUse[path] = true
		}
	}
	for n := range inUse {
		known, isNamed := j.named[n]
		peer := j.layout.carrying(n.Target).peerAt(n.Destination)
		if !isNamed || (known != peer && known == access.Peer{}) {
			sw.tables.addNamed(n, peer)
		}
	}
	// The gate is closed to these, so no QP can have got one since the sweep.
	for n := range j.named {
		isDenied := j.judgeTarget(n) >= tolerated
		if n.DatagramPID != 0 {
			isDenied = j.deniesDatagrams(n)
		}
		if isDenied && !inUse[n] {
			sw.tables.forgetNamed(n)
		}
	}
}

func (sw *sweeper) forgetLeft(j *judge) {
	for n := range j.named {
		if n.DatagramPID != 0 && j.hasLeft(n) {
			sw.tables.forgetNamed(n)
		}
	}
}

// hasUnknown reports a QP that was kept only because its peer could not be looked for.
func (j *judge) hasUnknown(result *stop.Result) bool {
	return slices.ContainsFunc(result.Kept, func(qp stop.QP) bool {
		isUnknown := func(path bpf.Named) bool { return j.judgeTarget(path) == unknown }
		return !qp.IsDatagram() && slices.ContainsFunc(j.pathsOf(&qp), isUnknown)
	})
}

// findUnstopped says what a sweep has left that policy would have stopped.
func (j *judge) findUnstopped(result *stop.Result) (err error) {
	revokesDEVX := func(n *nic) bool { return n.isRestricted() && !n.AllowsDEVX && j.revokes(n) }
	if len(result.WithDEVX) > 0 && (j.isQuarantined || slices.ContainsFunc(j.layout, revokesDEVX)) {
		return fmt.Errorf("%v %w", result.WithDEVX[0], ErrDEVX)
	}
	if j.hasUnknown(result) {
		return errors.New("the agent cannot tell just now whether policy allows the InfiniBand peer of a QP; " +
			"check that the interface has a carrier, and that a subnet manager runs")
	}
	for i := range result.Kept {
		qp := &result.Kept[i]
		if !qp.IsDatagram() {
			continue
		}
		if deniedPeers, _ := j.datagramPeersOf(qp); len(deniedPeers) > 0 {
			return fmt.Errorf("%v can still send datagrams to %v, since its QP also serves peers that are allowed; "+
				"end that process, or quarantine the pod", qp.Holders[0], deniedPeers[0].Destination)
		}
	}
	return nil
}
