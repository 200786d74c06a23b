package cmservice

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// SetQuarantine implements api.Node. Once a quarantine is stored it holds, whatever else fails.
func (a *agent) SetQuarantine(ctx context.Context, id nodeapi.Identity, isOn bool) (nodeapi.Quarantine, error) {
	a.quarantining.Lock()
	defer a.quarantining.Unlock()
	result := nodeapi.Quarantine{Identity: id, Quarantined: isOn, Links: []nodeapi.QuarantinedLink{}}
	workers, err := a.storeQuarantine(id, isOn)
	if err != nil {
		return result, fmt.Errorf("the pod is as it was, since the change cannot be stored or undone: %w", err)
	}
	a.log.Warn("quarantine", zap.Stringer("pod", id), zap.Bool("on", isOn))
	// The caller's leaving must not leave the links up.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), nodeapi.QuarantineWait)
	defer cancel()
	for _, w := range workers {
		err = errors.Join(err, w.SettleGate(ctx))
	}
	if !isOn {
		return result, err
	}
	for _, w := range workers {
		awaitDisconnects(ctx, w)
	}
	result.Links = a.takeLinksDown(id)
	return result, explainUnconfirmed(err, result.Links)
}

func (a *agent) storeQuarantine(id nodeapi.Identity, isOn bool) (workers []*worker.Worker, err error) {
	a.creating.Lock()
	defer a.creating.Unlock()
	if isOn {
		err = a.quarantines.Begin(id)
	} else {
		err = a.quarantines.End(id)
	}
	if err != nil {
		return nil, err
	}
	// A pod has two for a moment, while its sandbox is replaced.
	workers = slices.DeleteFunc(a.pods.all(), func(w *worker.Worker) bool { return w.Identity() != id })
	for _, w := range workers {
		w.Post(pod.Quarantine(isOn))
	}
	return workers, nil
}

// awaitDisconnects gives the peers a moment to be told, while the link is still up.
func awaitDisconnects(ctx context.Context, w *worker.Worker) {
	retry.Pace{First: time.Millisecond, Longest: 50 * time.Millisecond, Limit: time.Second}.Until(ctx, func() bool {
		var connections int
		_ = w.Inspect(ctx, func(core *pod.Pod) { connections = core.Connections() }) // a pod that has gone has none
		return connections == 0
	})
}

func explainUnconfirmed(err error, links []nodeapi.QuarantinedLink) error {
	isUp := func(l nodeapi.QuarantinedLink) bool { return !l.Down }
	isCutOff := len(links) > 0 && !slices.ContainsFunc(links, isUp)
	// No QP of any kind gets past a link that is down.
	if err == nil || (isCutOff && errors.Is(err, gate.ErrDEVX)) {
		return nil
	}
	state := "not every link could be taken down"
	if isCutOff {
		state = "its links are down"
	}
	return nodeapi.Errorf(http.StatusConflict, "the pod is in quarantine and %s, but the stop of its QPs is NOT CONFIRMED: %v", state, err)
}

// ownVF is empty unless the attachment has a VF to itself.
func (a *agent) ownVF(at *record.Attachment) sysfs.PCI {
	vf, err := sysfs.ParsePCI(at.DeviceID)
	if err != nil || sysfs.Host.PF(vf) == "" {
		return ""
	}
	for _, other := range a.pods.allAttachments() {
		if other.attachment.DeviceID == at.DeviceID && nodeapi.IdentityOf(other.attachment) != nodeapi.IdentityOf(at) {
			return ""
		}
	}
	return vf
}

func (a *agent) takeLinksDown(id nodeapi.Identity) []nodeapi.QuarantinedLink {
	links := []nodeapi.QuarantinedLink{}
	for _, s := range a.pods.allAttachments() {
		if nodeapi.IdentityOf(s.attachment) != id {
			continue
		}
		err := errors.New("it has no VF of its own")
		if vf := a.ownVF(s.attachment); vf != "" {
			err = a.quarantines.TakeDown(id, vf)
		}
		link := nodeapi.QuarantinedLink{Interface: s.attachment.IfName, Down: err == nil}
		if err != nil {
			link.Note = err.Error()
		}
		links = append(links, link)
	}
	slices.SortFunc(links, func(l, m nodeapi.QuarantinedLink) int { return cmp.Compare(l.Interface, m.Interface) })
	return links
}

// resumeQuarantine is for a pod whose sandbox has been made anew. Its gate is closed already.
func (a *agent) resumeQuarantine(id nodeapi.Identity) {
	if !a.quarantines.Has(id) {
		return
	}
	a.quarantining.Lock()
	defer a.quarantining.Unlock()
	// It may have been released meanwhile.
	if a.quarantines.Has(id) {
		a.takeLinksDown(id)
	}
}

// handBackLink keeps the VF's next pod from finding its link down.
func (a *agent) handBackLink(at *record.Attachment) {
	id := nodeapi.IdentityOf(at)
	if !a.quarantines.Has(id) {
		return
	}
	a.quarantining.Lock()
	defer a.quarantining.Unlock()
	if err := a.quarantines.HandBack(id, sysfs.PCI(at.DeviceID)); err != nil {
		a.log.Error("the VF of a pod in quarantine keeps its link down", zap.String("vf", at.DeviceID), zap.Error(err))
	}
}

// handBackLinks does that for the attachments that have gone while no agent ran. It comes before any request.
func (a *agent) handBackLinks() {
	records, err := record.Store(a.cfg.stateDir).All()
	if err != nil {
		return // a record that cannot be read may be anybody's
	}
	attached := map[nodeapi.Identity][]sysfs.PCI{}
	for _, r := range records {
		id := nodeapi.IdentityOf(&r.Attachment)
		attached[id] = append(attached[id], sysfs.PCI(r.DeviceID))
	}
	if err := a.quarantines.HandBackAllBut(attached); err != nil {
		a.log.Error("a VF of a pod that was in quarantine keeps its link down", zap.Error(err))
	}
}

func (a *agent) tidyQuarantines() {
	var present []nodeapi.Identity
	for _, w := range a.pods.all() {
		present = append(present, w.Identity())
	}
	a.quarantining.Lock()
	defer a.quarantining.Unlock()
	a.quarantines.Tidy(present)
}
