package worker

import (
	"context"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// A scope follows its link: it looks when told of a change, and at intervals for what
// nothing announces, or when the last look went wrong.
const (
	// surveyPause lies between two looks, however fast the link changes.
	surveyPause = 10 * time.Millisecond
	retrySurvey = 500 * time.Millisecond
	// What is dear to read, or seldom changes, is looked at only at the slow interval.
	usualSurvey, slowSurvey = 2 * time.Second, 10 * time.Second
)

type surveyState uint8

const (
	idle surveyState = iota
	surveying
	// surveyAgain means that the link has changed while we were reading it.
	surveyAgain
)

// link is the part of a scope that does I/O.
type link struct {
	id         cep.PortID
	attachment record.Attachment
	ports      *fabric.Scope
	// meter is nil without an RDMA device.
	meter *datapath.Meter
	state surveyState
	// lacksCarrier is from the last look that found the link.
	lacksCarrier bool
	// settling means that a change was announced, which the RDMA port may show only a moment later.
	settling bool
	// timer starts the next look that nothing has asked for.
	timer *time.Timer
	// removed is closed once the scope is gone, and the kernel has let go of its ports.
	removed chan struct{}
}

// addLink puts an attachment in the core, with what a first look has found.
func (w *Worker) addLink(at *record.Attachment, stored *pod.StoredScope, found fabric.Survey) *link {
	id := pod.PortOf(at.Key)
	w.attached = true
	if at.RDMADevice != "" {
		w.makeGate()
	}
	w.step(pod.Attach{Attachment: at, Stored: stored})
	w.flush() // the scope may have replaced one of the same name
	if len(w.links) == 0 && !w.isStandIn {
		w.sockets.mark()
	}
	if w.links[id] == nil {
		w.links[id] = &link{id: id, ports: w.node.Fabric.NewScope(w.ns, id, w.inbox), removed: make(chan struct{})}
	}
	l := w.links[id]
	isNew := l.attachment.Nonce != at.Nonce
	l.attachment = *at
	w.step(pod.Surveyed{Port: id, Survey: found})
	w.flush()
	w.startMeter(l, isNew)
	w.followCarrier(l, &found)
	// Nothing watched the link between the look and now.
	w.surveyAfter(l, 5*surveyPause)
	return l
}

// Attach serves an attachment whose link has been found. If ctx has ended, it does not.
func (w *Worker) Attach(ctx context.Context, at *record.Attachment, found fabric.Survey) (view nodeapi.Scope, err error) {
	stopped := w.do(context.Background(), func() {
		w.attached = true
		// A plugin that was killed meanwhile may have been followed by its DEL.
		err = ctx.Err()
		if err != nil {
			return
		}
		l := w.addLink(at, nil, found)
		err = w.core.Problem(l.id)
		if err == nil {
			err = w.sockets.listen()
		}
		if err != nil {
			w.step(pod.Detach(l.id))
			return
		}
		view, _ = w.core.Scope(l.id)
		w.log.Info("attached", zap.String("interface", at.IfName), zap.Stringer("pkey", view.PKey),
			zap.String("transport", view.Transport), zap.String("wireMode", view.WireMode))
	})
	if stopped != nil {
		return view, stopped
	}
	return view, err
}

// Detach disconnects an attachment's connections. It returns once the peers have been
// told and the device is free, and if that leaves the pod with nothing, once the worker
// has ended. The first step of a large pod takes much memory, so it holds oneAtATime.
func (w *Worker) Detach(k record.Key, oneAtATime sync.Locker) {
	const large = 4096
	var removed chan struct{}
	var endpoints int
	var leaving datapath.Device
	// A worker that has ended has nothing to detach.
	_ = w.do(context.Background(), func() {
		endpoints = w.core.View().Endpoints
		if l := w.links[pod.PortOf(k)]; l != nil {
			leaving = w.deviceOf(l)
		}
	})
	w.DataPath().Finish(leaving)
	if endpoints > large {
		oneAtATime.Lock()
	}
	_ = w.do(context.Background(), func() {
		if l := w.links[pod.PortOf(k)]; l != nil {
			removed = l.removed
			w.step(pod.Detach(l.id))
		}
	})
	if endpoints > large {
		oneAtATime.Unlock()
	}
	if removed != nil {
		select {
		case <-removed:
		case <-w.done:
		}
	}
	var finished bool
	err := w.do(context.Background(), func() { finished = w.isFinished() })
	if err != nil || finished {
		<-w.done
	}
}

func (w *Worker) changeLink(change pod.LinkChange) []pod.Input {
	l := w.links[change.Port]
	if l == nil {
		return nil
	}
	if change.Link != nil {
		standard, err := l.ports.Follow(change.Link)
		return []pod.Input{pod.PortsOpened{Port: l.id, Standard: standard, Err: err}}
	}
	l.ports.Close()
	if change.Removed {
		l.stopTimer()
		w.dropMeter(l)
		delete(w.links, l.id)
		if len(w.links) == 0 && !w.isStandIn {
			w.sockets.unmark()
		}
		w.background.Go(func() {
			l.ports.Wait()
			close(l.removed)
		})
	}
	return nil
}

func (w *Worker) administratorOf(port cep.PortID) *gsi.SA {
	if l := w.links[port]; l != nil {
		return l.ports.SA()
	}
	return nil
}

func (w *Worker) readInbox() {
	mail := w.inbox.Take()
	for i := range mail.Arrivals {
		arrival := &mail.Arrivals[i]
		if l := w.links[arrival.Port]; l == nil || !l.ports.TakeInvitation(&arrival.Datagram) {
			w.step((*pod.Arrived)(arrival))
		}
	}
	w.pace.inputs += len(mail.Arrivals)
	for port, count := range mail.Dropped {
		w.step(pod.Lost{Port: port, Unread: count})
	}
	for port, err := range mail.Broken {
		if known := w.core.Link(port); known != nil {
			w.step(pod.Surveyed{Port: port, Survey: fabric.Survey{Err: fmt.Errorf("RDMA device %s %w: %w", known.Device, gsi.ErrGone, err)}})
			w.surveyAfter(w.links[port], retrySurvey)
		}
	}
}

// readChanges hears that a link, an address or a route of the pod has changed.
func (w *Worker) readChanges() {
	// Only that there was a message matters, and a short read drops the rest of it.
	var start [1]byte
	for range 64 {
		if _, errno := rawRead(w.sockets.changes, start[:]); errno == unix.EAGAIN {
			break
		}
	}
	w.step(pod.RoutesChanged{})
	for _, l := range w.links {
		l.settling = true
		w.survey(l)
	}
}

func (l *link) stopTimer() {
	if l.timer != nil {
		l.timer.Stop()
	}
}

func (w *Worker) surveyAfter(l *link, d time.Duration) {
	l.stopTimer()
	l.timer = w.mail.after(d, func() { w.survey(l) })
}

// survey looks at the link, one look at a time.
func (w *Worker) survey(l *link) {
	if w.links[l.id] != l {
		return
	}
	if l.state != idle {
		l.state = surveyAgain
		return
	}
	l.state = surveying
	at, known := l.attachment, w.core.Link(l.id)
	w.background.Go(func() {
		found := w.node.Fabric.Survey(w.ns, &at, known)
		w.mail.post(func() { w.finishSurvey(l, known, found) })
	})
}

func (w *Worker) finishSurvey(l *link, known *gsi.Link, found fabric.Survey) {
	if w.links[l.id] != l {
		return
	}
	if known == w.core.Link(l.id) {
		w.step(pod.Surveyed{Port: l.id, Survey: found})
		w.flush()
	} else {
		l.state = surveyAgain // the link was taken down meanwhile, so the look lacks its limits
	}
	// GIDs follow their addresses after a moment.
	if found.Err == nil && len(found.Link.Missing) > 0 && known != nil && len(known.Missing) == 0 {
		l.state = surveyAgain
	}
	w.followCarrier(l, &found)
	interval := nextSurvey(&found, w.core.Problem(l.id))
	if l.settling && l.state != surveyAgain {
		l.settling, interval = false, min(interval, retrySurvey)
	}
	if interval > 0 {
		w.surveyAfter(l, interval)
	}
	w.mail.after(surveyPause, func() {
		again := l.state == surveyAgain
		l.state = idle
		if again {
			w.survey(l)
		}
	})
}

// followCarrier announces a link's addresses as its carrier comes. The plugin could not if that is after
// ADD, as it often is on InfiniBand, where the interface must first join its partition's broadcast group.
func (w *Worker) followCarrier(l *link, found *fabric.Survey) {
	if found.Err != nil {
		return
	}
	hasCome := l.lacksCarrier && found.Link.Carrier
	l.lacksCarrier = !found.Link.Carrier
	if !hasCome {
		return
	}
	w.background.Go(func() {
		if err := fabric.Announce(w.ns, found.Link); err != nil {
			w.log.Warn("cannot announce the addresses; a neighbour may keep an earlier pod's for a minute", zap.Error(err))
		}
	})
}

// nextSurvey is zero if a notification will come for every change.
func nextSurvey(found *fabric.Survey, problem error) time.Duration {
	switch {
	case found.Err != nil && !found.IsLoss():
		return retrySurvey
	case found.Err != nil || problem != nil:
		return usualSurvey
	case found.Link.Transport != gsi.Umad:
		return 0
	case !found.Link.Ethernet || len(found.Link.Missing) > 0:
		return usualSurvey
	}
	return slowSurvey
}
