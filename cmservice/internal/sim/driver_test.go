package sim

import (
	"errors"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// driver follows kernelcm.Driver. It dies with the agent, and so do the Ops and reports that it holds.
type driver struct {
	kernel *podKernel
	ops    []kernelcm.Op
	// reports have been made or read, and not yet given to the core. The driver does nothing else until they are.
	reports []kernelcm.Report
	// dials wait for their address to be resolved.
	dials []kernelcm.Op
	// isAdopting means that OpAdopt is yet to come, so that the last agent's events cannot be read.
	isAdopting bool
}

func (d *driver) moves() (all []func()) {
	if len(d.reports) > 0 {
		return []func(){d.giveReports}
	}
	if len(d.ops) > 0 {
		all = append(all, d.executeFirst)
	}
	if len(d.dials) > 0 {
		all = append(all, d.connect)
	}
	if len(d.kernel.events) > 0 && !d.isAdopting {
		all = append(all, d.readEvent)
	}
	return all
}

func (d *driver) giveReports() {
	reports := d.reports
	d.reports = nil
	d.kernel.pod.step(pod.KernelReports(reports))
}

func (d *driver) report(kind kernelcm.ReportKind, id *kernelID) {
	d.reports = append(d.reports, kernelcm.Report{Kind: kind, Key: id.key, ID: id.id})
}

func (d *driver) fail(key kernelcm.Key, err error) {
	d.reports = append(d.reports, kernelcm.Report{Kind: kernelcm.Failed, Key: key, Err: err})
}

func (d *driver) withKey(key kernelcm.Key) *kernelID {
	return d.kernel.find(func(id *kernelID) bool { return id.key == key })
}

func (d *driver) readEvent() {
	k := d.kernel
	e := k.events[0]
	k.events = k.events[1:]
	if id := e.about; e.report.Kind == kernelcm.Requested {
		id.key, id.keeper, id.listener = kernelcm.Key(k.pod.agent.world.dice.Uint64()|1), id.listener.keeper, nil
		e.report.Key, e.report.Keeper = id.key, id.keeper
		// A request that was withdrawn meanwhile has no attributes to read.
		if id.isOver {
			k.destroy(func(other *kernelID) bool { return other == id })
			return
		}
	}
	k.pod.agent.world.note("%v: the kernel reports %d on %x", k.pod, e.report.Kind, uint16(e.report.Key))
	d.reports = append(d.reports, e.report)
}

func (d *driver) executeFirst() {
	k, op := d.kernel, d.ops[0]
	d.ops = d.ops[1:]
	k.pod.agent.world.note("%v: the kernel runs op %d on %x", k.pod, op.Kind, uint16(op.Key))
	k.cm.SetTime(k.pod.agent.world.now)
	switch op.Kind {
	case kernelcm.OpDial:
		d.report(kernelcm.Created, k.create(op.Key, op.Keeper))
		d.dials = append(d.dials, op)
	case kernelcm.OpListen:
		d.listen(&op)
	case kernelcm.OpAdopt:
		d.adopt(op.Kept)
	case kernelcm.OpCloseFile:
	default:
		if id := d.withKey(op.Key); id != nil {
			d.proceed(id, &op)
		}
	}
	k.flush()
}

func (d *driver) listen(op *kernelcm.Op) {
	k := d.kernel
	id := k.create(op.Key, op.Keeper)
	id.handle, _ = k.cm.Create(1, cm.Options{})
	if err := k.cm.Listen(id.handle, cm.Listening{ServiceID: op.Service, DropWhenFull: true}); err != nil {
		d.fail(op.Key, err)
		return
	}
	d.report(kernelcm.Created, id)
}

// connect follows ADDR_RESOLVED.
func (d *driver) connect() {
	k, op := d.kernel, d.dials[0]
	d.dials = d.dials[1:]
	id := d.withKey(op.Key)
	if id == nil {
		return
	}
	r := cm.Request{ServiceID: op.Service, Path: op.Path, Offer: op.Offer}
	r.PrivateData = append(mad.IPHeader{Source: op.Local, Destination: op.Remote}.Append(nil), op.Offer.PrivateData...)
	k.cm.SetTime(k.pod.agent.world.now)
	id.handle, _ = k.cm.Create(1, cm.Options{})
	if err := k.cm.Connect(id.handle, r, cep.Terms{Linux: true}); err != nil {
		fail("wire modes: %v has given the kernel a request that it cannot make: %v", k.pod, err)
	}
	k.flush()
}

func (d *driver) proceed(id *kernelID, op *kernelcm.Op) {
	k := d.kernel
	switch op.Kind {
	case kernelcm.OpAccept, kernelcm.OpConfirm:
		d.accept(id, op)
	case kernelcm.OpEstablish:
		_ = k.cm.Establish(id.handle) // the RTU may have come meanwhile
	case kernelcm.OpReject:
		_ = k.cm.Reject(id.handle, cm.Rejection{Reason: op.Reason, PrivateData: op.Offer.PrivateData}) // the peer may have given up
		id.isOver = true
	case kernelcm.OpDisconnect:
		if k.cm.Disconnect(id.handle, nil) == nil { // Linux succeeds in every state
			id.isOver = true
		}
	case kernelcm.OpMove:
		id.keeper = op.Keeper
	case kernelcm.OpDestroy:
		k.destroy(func(other *kernelID) bool { return other == id })
	default:
		fail("wire modes: %v asks the kernel for %+v, which no program here would", k.pod, op)
	}
}

func (d *driver) accept(id *kernelID, op *kernelcm.Op) {
	k := d.kernel
	if op.Again && k.stateOf(id).Connected() {
		d.report(kernelcm.Established, id)
		return
	}
	if op.Again && k.cm.Establish(id.handle) == nil {
		return
	}
	id.isUnanswered = false
	if err := k.cm.Accept(id.handle, op.Offer, cep.Terms{Linux: true}); err != nil {
		_ = k.cm.Reject(id.handle, cm.Rejection{Reason: mad.RejectConsumer}) // as Linux does, in whatever state
		d.fail(id.key, errors.Join(errors.New("accepting"), err))
	}
}

func (d *driver) adopt(kept []kernelcm.KeptFile) {
	k := d.kernel
	d.isAdopting = false
	k.closeUnkept()
	var adopted []kernelcm.Report
	var keys []kernelcm.Key
	for _, file := range kept {
		for _, wanted := range file.IDs {
			// An ID that was to be moved is still on its last keeper's file.
			id := d.withKey(wanted.Key)
			if id == nil || id.keeper != file.Keeper {
				d.fail(wanted.Key, kernelcm.ErrNotKept)
				continue
			}
			keys = append(keys, id.key)
			adopted = append(adopted, kernelcm.Report{Kind: kernelcm.Adopted, Key: id.key, Progress: d.progress(id)})
		}
	}
	// Closing the old files destroys the IDs that the journal had not heard of.
	k.destroy(func(id *kernelID) bool { return !slices.Contains(keys, id.key) })
	for len(k.events) > 0 {
		d.readEvent()
	}
	d.reports = append(d.reports, adopted...)
	if len(adopted) > 0 {
		k.pod.agent.world.reached["kernel IDs taken back"]++
	}
}

func (d *driver) progress(id *kernelID) kernelcm.Progress {
	switch state := d.kernel.stateOf(id); {
	case id.handle == 0 || state.Listening():
		return kernelcm.NotAsked
	case id.isOver:
		return kernelcm.Over
	case state == cm.REQSent || state == cm.REPWait:
		return kernelcm.Asking
	}
	return kernelcm.Agreeing
}

// close runs what is queued, as a worker's orderly end does.
func (d *driver) close() {
	for len(d.ops) > 0 {
		d.executeFirst()
	}
}
