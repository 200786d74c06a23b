package cmservice

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/api"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

const (
	sweepInterval = 2 * time.Second
	// gidWait is how long ADD waits for the kernel to give an address its GID.
	gidWait = 3 * time.Second
)

// Attach serves a new attachment.
func (a *agent) Attach(ctx context.Context, at *record.Attachment) (view nodeapi.Scope, err error) {
	ns, err := netns.Open(at.Netns)
	if err != nil {
		return view, err
	}
	defer ns.Close()
	if a.cfg.CheckPod != nil {
		if err := a.cfg.CheckPod(ctx, at.Pod.Namespace, at.Pod.Name, at.DeviceID); err != nil {
			return view, err
		}
	}
	found := a.awaitLink(ctx, ns, at)
	if err := cmp.Or(found.Err, ctx.Err()); err != nil {
		return view, err
	}
	if a.cfg.OnAttach != nil && at.DeviceID != "" {
		if err := a.cfg.OnAttach(at.DeviceID, found.Link.VerbsNode); err != nil {
			return view, err
		}
	}
	if err := a.checkNoneUnserved(ns.ID(), at); err != nil {
		return view, err
	}
	if old := a.pods.workerOf(at.Key); old != nil && old.NS().ID() != ns.ID() {
		if err := a.Detach(at.Key); err != nil {
			return view, err
		}
	}
	view, err = a.attachToWorker(ctx, ns, at, found)
	if err != nil {
		return view, err
	}
	a.waitForLabelPolicy(ctx, at)
	return view, a.awaitGate(ctx, at)
}

// checkNoneUnserved keeps a new attachment from taking the journal that holds its pod's others.
func (a *agent) checkNoneUnserved(id netns.ID, at *record.Attachment) error {
	isOfPod := func(other *record.Attachment) bool { return other.NetnsID == id && other.ContainerID == at.ContainerID }
	if a.unserved.find(isOfPod) == nil {
		return nil
	}
	a.followRecords()
	if why := a.unserved.find(isOfPod); why != nil {
		return nodeapi.Errorf(http.StatusServiceUnavailable, "try again later: the agent cannot serve the pod: %v", why)
	}
	return nil
}

// awaitLink looks until the link is complete, or has had its time.
func (a *agent) awaitLink(ctx context.Context, ns *netns.NS, at *record.Attachment) (found fabric.Survey) {
	began := time.Now()
	retry.Pace{First: time.Millisecond, Longest: time.Second / 4, Limit: retry.NoLimit}.Until(ctx, func() bool {
		found = a.shared.Fabric.Survey(ns, at, nil)
		waited := time.Since(began)
		awaitsFabric := errors.Is(found.Err, gsi.ErrNotReady) && waited <= gsi.ReadyWait
		awaitsGID := found.Err == nil && len(found.Link.Missing) > 0 && waited <= gidWait
		return !awaitsFabric && !awaitsGID
	})
	return found
}

func (a *agent) attachToWorker(ctx context.Context, ns *netns.NS, at *record.Attachment, found fabric.Survey) (nodeapi.Scope, error) {
	for {
		w, err := a.workerFor(ns, at)
		if err != nil {
			return nodeapi.Scope{}, err
		}
		// A DEL must find the worker from the moment that it may have the attachment.
		a.pods.addAttachment(at, w)
		view, err := w.Attach(ctx, at, found)
		if !errors.Is(err, worker.ErrStopped) {
			return view, err
		}
		// The pod had just lost its last attachment.
		<-w.Done()
		a.pods.removeAttachment(at.Key, w)
	}
}

// workerFor finds a namespace's worker, or starts one.
func (a *agent) workerFor(ns *netns.NS, at *record.Attachment) (*worker.Worker, error) {
	a.creating.Lock()
	defer a.creating.Unlock()
	if a.stopping.Load() {
		return nil, api.ErrStopping
	}
	if w := a.pods.workerIn(ns.ID()); w != nil {
		return w, nil
	}
	own, err := netns.Open(ns.Path())
	if err != nil {
		return nil, err
	}
	w, err := a.newWorker(own, at)
	if err != nil {
		return nil, err
	}
	visitors := a.pods.add(w)
	w.Start()
	for _, visit := range visitors {
		(*visit)(w)
	}
	return w, nil
}

// Detach disconnects an attachment's connections, and lets go of its device.
func (a *agent) Detach(k record.Key) error {
	// The sweep may have read the record, and be about to serve it.
	a.creating.Lock()
	s := a.pods.servedOf(k)
	a.creating.Unlock()
	if s.worker != nil {
		a.detach(s)
	}
	if a.stopping.Load() {
		return api.ErrStopping
	}
	if why := a.unserved.find(func(at *record.Attachment) bool { return at.Key == k }); why != nil {
		return nodeapi.Errorf(http.StatusConflict, "the agent does not serve the attachment, and so cannot tell its peers: %v", why)
	}
	return nil
}

// detach ends with the worker at the latest.
func (a *agent) detach(s served) {
	s.worker.Detach(s.attachment.Key, &a.detaching)
	a.handBackLink(s.attachment)
	a.pods.removeAttachment(s.attachment.Key, s.worker)
}

// sweep finds what nothing announces: a namespace deleted without DEL, which our own sockets
// keep alive, pods that can be served at last, that have missed a wake-up, or that must give back memory.
func (a *agent) sweep() {
	for k, s := range a.pods.allAttachments() {
		if !s.worker.NS().IsAt(s.attachment.Netns) && a.pods.markLeaving(k, s.worker) {
			a.log.Warn("the network namespace is gone without a DEL", zap.Stringer("pod", s.worker.Identity()), zap.String("interface", k.IfName))
			// It stays listed until its peers have been told, so that a late DEL waits for that.
			go a.detach(s)
		}
	}
	if len(a.unserved.problems()) > 0 {
		a.followRecords()
	}
	a.retireSharedJournal()
	overdrawn := a.shared.Budget.Overdrawn()
	for _, w := range a.pods.all() {
		if overdrawn {
			w.Post(pod.Tick{})
		}
		if stuck := w.StuckFor(); stuck > sweepInterval {
			a.log.Warn("the pod's work is overdue", zap.Stringer("pod", w.Identity()), zap.Duration("by", stuck))
			w.Wake()
		}
	}
}
