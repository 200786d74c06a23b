package pod

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Input is something that has happened. The types that are one say what.
type Input interface{ apply(*Pod) }

// Step takes one input, and keeps no reference to it.
func (p *Pod) Step(now cep.Time, in Input) {
	p.setTime(now)
	in.apply(p)
	p.sessions.deliverEvents()
}

func (p *Pod) setTime(now cep.Time) {
	p.turn.now, p.stepped = now, true
	p.cm.SetTime(now)
	p.carrier.SetTime(now)
}

// ClockSet has Config.Epoch after the wall clock has been stepped.
type ClockSet struct{ Epoch time.Time }

func (in ClockSet) apply(p *Pod) { p.history.SetEpoch(in.Epoch) }

// KernelBusy says whether the driver is too far behind to be given a new ID.
type KernelBusy bool

func (in KernelBusy) apply(p *Pod) { p.carrier.SetKernelBusy(bool(in)) }

// KernelReports is news from the driver.
type KernelReports []kernelcm.Report

func (in KernelReports) apply(p *Pod) {
	for i := range in {
		if in[i].Kind == kernelcm.Unkept {
			p.cfg.Log.Warn("a client's connections through the kernel's CM will not outlive this agent", zap.Error(in[i].Err))
		}
		if p.cfg.debug != nil && in[i].Err != nil {
			p.cfg.debug.Debug("the kernel's CM failed", zap.Error(in[i].Err))
		}
		p.carrier.TakeReport(&in[i])
		p.followCarrier()
		p.sessions.deliverEvents()
	}
}

// DataPathFailure is one that was found on the pod's device, and not by a connection manager.
type DataPathFailure nodeapi.Failure

func (in DataPathFailure) apply(p *Pod) {
	in.PeerPod = p.reporter.namePeer(in.Interface, nodeapi.AddressIn(in.Peer))
	p.history.FoundOnDevice(p.turn.now, nodeapi.Failure(in))
}
