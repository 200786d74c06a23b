package worker

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// StandIn takes the place of Restore and Start, in a process that is not the agent. It
// disconnects one attachment's connections, and returns when the peers have been told.
//
// It serves no program and writes no journal. The next agent finds the attachment's record
// gone, and ends what the journal still has of it.
func (w *Worker) StandIn(at *record.Attachment, saved Saved) error {
	defer w.Discard()
	w.isStandIn = true
	// Without their clients, endpoints are disconnected. Those of other attachments have no port to send on.
	var endpoints journal.Records
	endpoints[journal.Scope] = saved.Records[journal.Scope]
	endpoints[journal.Endpoint] = saved.Records[journal.Endpoint]
	if err := w.restoreCore([]*record.Attachment{at}, &endpoints); err != nil {
		return err
	}
	port := pod.PortOf(at.Key)
	if problem := w.core.Problem(port); problem != nil {
		return problem
	}
	w.step(pod.Detach(port))
	w.flush()
	for w.links[port] != nil {
		w.turn()
	}
	return nil
}
