package worker

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// World is all that a core's work acts on: a Worker's files, or a simulation. Where an
// answer is known at once, it is returned as inputs for the core.
type World interface {
	Store(*journal.Batch)
	Publish([]pod.IDChange)
	Approve([]access.Approval, []access.DatagramApproval)
	Send([]pod.Packet) []pod.Input
	Submit([]kernelcm.Op) []pod.Input
	ChangeLink(pod.LinkChange) []pod.Input
	Deliver(*podqueue.Delivery) (sent int, gone bool)
	Release(*podqueue.Shared)
	// Write returns how much the socket has taken.
	Write(pod.ConnID, []byte) int
	Close(pod.ConnID)
	Signal(podproto.Token)
	HasEventSocket(podproto.Token) bool
	LookUp(*resolver.LookUp)
	Stop([]pod.Stop) []pod.Input
	// Observe takes the rest of Ready, which no peer or client depends on.
	Observe(*pod.Ready)
}

// Flush does a core's work until none is left. It is the one place that does, so that
// the journal goes first: a peer or a client must never learn something that a restart
// would take back.
func Flush(core *pod.Pod, now cep.Time, world World) {
	for core.HasReady() {
		r := core.Ready()
		world.Store(&r.Records)
		world.Publish(r.IDs)
		world.Approve(r.Approvals, r.DatagramApprovals)
		answers := world.Send(r.Packets)
		answers = append(answers, world.Submit(r.KernelOps)...)
		for _, change := range r.Links {
			answers = append(answers, world.ChangeLink(change)...)
		}
		core.SendEvents(world.Deliver)
		for _, id := range r.Writable {
			core.Write(id, world.Write)
		}
		for _, id := range r.Closed {
			world.Close(id)
		}
		for _, shared := range r.Released {
			world.Release(shared)
		}
		for _, signal := range r.Signals {
			world.Signal(signal)
		}
		for _, token := range r.Checks {
			if !world.HasEventSocket(token) {
				answers = append(answers, pod.EventSocketGone(token))
			}
		}
		for i := range r.LookUps {
			world.LookUp(&r.LookUps[i])
		}
		world.Observe(r)
		if len(r.Stops) > 0 {
			answers = append(answers, world.Stop(r.Stops)...)
		}
		core.Advance()
		for _, in := range answers {
			core.Step(now, in)
		}
	}
}
