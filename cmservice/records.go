package cmservice

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// The CNI plugin's records say which pods there are. A pod's state is deleted only once its record
// is: that the agent cannot open a namespace, or has no room for it, is no proof that the pod is gone.

// followRecords takes up the pods that have a record and no worker, and deletes the state of
// those that have neither. It runs at the start, and again for as long as a pod is unserved.
func (a *agent) followRecords() {
	a.creating.Lock()
	defer a.creating.Unlock()
	if a.stopping.Load() {
		return
	}
	records, err := record.Store(a.cfg.stateDir).All()
	a.unserved.setUnreadable(err, a.log)
	bootID := record.BootID()
	records = slices.DeleteFunc(records, func(r *record.Record) bool { return r.BootID != bootID })
	// A record that cannot be read may be anybody's.
	if err == nil {
		a.deleteStateWithout(records)
	}
	found := a.findPods(records)
	if err == nil {
		a.openGatesOfGonePods()
	}
	a.restore(found)
}

// openGatesOfGonePods leaves a pod that is not served as the last agent has.
func (a *agent) openGatesOfGonePods() {
	present := a.unserved.namespaces()
	for _, w := range a.pods.all() {
		present = append(present, w.NS().ID())
	}
	a.gate.KeepOnly(present)
}

func (a *agent) deleteStateWithout(records []*record.Record) {
	var names []journal.Name
	var attachments []*record.Attachment
	for _, r := range records {
		names = append(names, journal.Name(r.NetnsID))
		attachments = append(attachments, &r.Attachment)
	}
	for _, w := range a.pods.all() {
		names = append(names, journal.Name(w.NS().ID()))
	}
	for _, s := range a.pods.allAttachments() {
		attachments = append(attachments, s.attachment)
	}
	a.shared.Journals.KeepOnly(names)
	a.shared.DataPath.KeepOnly(attachments)
}

// findPods makes a worker for each namespace that is to be served, and has none.
func (a *agent) findPods(records []*record.Record) (found []*foundPod) {
	var failed []record.Key
	for _, ofPod := range groupByPod(records) {
		// Either this is the pod's worker, or another pod has the inode, which proves that this one is gone.
		if a.pods.workerIn(ofPod[0].NetnsID) != nil {
			continue
		}
		p := &foundPod{}
		for _, r := range ofPod {
			p.attachments = append(p.attachments, &r.Attachment)
		}
		var err error
		p.worker, err = a.workerForRecord(ofPod[0], records)
		if errors.Is(err, errPodGone) {
			continue
		}
		if err != nil {
			a.unserved.note(p.attachments, err, a.log)
			for _, at := range p.attachments {
				failed = append(failed, at.Key)
			}
			continue
		}
		p.visitors = a.pods.add(p.worker)
		for _, at := range p.attachments {
			a.pods.addAttachment(at, p.worker)
		}
		found = append(found, p)
	}
	a.unserved.keepOnly(failed)
	return found
}

// groupByPod has the records that are to be served, by the namespace that they name.
func groupByPod(records []*record.Record) (pods [][]*record.Record) {
	places := map[netns.ID][]int{}
	for _, r := range records {
		if !r.Served {
			continue
		}
		// A record that has outlived its pod can name the inode of another.
		isSamePod := func(i int) bool {
			first := pods[i][0]
			return first.Netns == r.Netns || (opens(first) && opens(r))
		}
		if at := slices.IndexFunc(places[r.NetnsID], isSamePod); at >= 0 {
			i := places[r.NetnsID][at]
			pods[i] = append(pods[i], r)
			continue
		}
		places[r.NetnsID] = append(places[r.NetnsID], len(pods))
		pods = append(pods, []*record.Record{r})
	}
	return pods
}

func opens(r *record.Record) bool {
	ns, err := r.OpenNetns()
	if err == nil {
		ns.Close()
	}
	return err == nil
}

var errPodGone = errors.New("the pod is gone, and only its DEL is to come")

func (a *agent) workerForRecord(r *record.Record, all []*record.Record) (*worker.Worker, error) {
	ns, err := r.OpenNetns()
	if err == nil {
		return a.newWorker(ns, &r.Attachment)
	}
	if !errors.Is(err, netns.ErrGone) {
		return nil, fmt.Errorf("opening its network namespace: %w", err)
	}
	// An agent that sees a namespace go removes its journal. The first release's pods may never have had one.
	seenGone := !a.shared.Journals.Has(journal.Name(r.NetnsID)) && r.Nonce != ""
	isReused := slices.ContainsFunc(all, func(other *record.Record) bool { return other.NetnsID == r.NetnsID && opens(other) })
	if seenGone || isReused {
		return nil, errPodGone
	}
	trace := netns.FindTrace(r.NetnsID, r.Netns)
	if trace == "" {
		return nil, errPodGone
	}
	return nil, fmt.Errorf("its network namespace is not at %s, and may still exist, since %s; "+
		"mount the host's folder of namespaces for the agent, with propagation, or delete the pod", r.Netns, trace)
}

// newWorker takes over the namespace.
func (a *agent) newWorker(ns *netns.NS, at *record.Attachment) (*worker.Worker, error) {
	err := a.checkRoom()
	if err == nil {
		err = a.shared.Journals.CheckVersion(journal.Name(ns.ID()))
	}
	if err != nil {
		ns.Close()
		return nil, err
	}
	id := nodeapi.IdentityOf(at)
	return worker.New(&a.shared, ns, id, pod.Policies{Agent: a.policy.judge, Labels: a.labels.judge.Load(), IsQuarantined: a.quarantines.Has(id)})
}

func (a *agent) checkRoom() error {
	if a.pods.count() >= a.cfg.maxPods {
		return fmt.Errorf("the node has its %d pods (setting max-pods)", a.cfg.maxPods)
	}
	return nil
}
