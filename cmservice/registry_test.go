package cmservice

import (
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

func TestRemovalOfAPodWakesWatchers(t *testing.T) {
	var r registry
	w := new(worker.Worker)
	r.addAttachment(&record.Attachment{}, w)
	_, changed := r.changes.Current()
	r.remove(w, new(cep.Counters))
	select {
	case <-changed:
	default:
		t.Error("the attachment has gone, and nobody is told")
	}
}
