package pod

import (
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// askSilentPeers leaves one request unanswered at each of count peers.
func askSilentPeers(t *testing.T, m *cep.Manager, count int) {
	local := mad.GID{1}
	OK(t, m.SetPort(cep.Port{ID: 1, Adapter: 1, Num: 1, PKey: mad.DefaultPKey, Ethernet: true, MTU: mad.MTU1024,
		Version: mad.VersionStandard, Addresses: []cep.Address{{GID: local}}}))
	for i := range count {
		path := cm.Path{LocalGID: local, RemoteGID: mad.GID{2, byte(i >> 8), byte(i)}, MTU: mad.MTU1024, HopLimit: 64, PKey: mad.DefaultPKey}
		request := Must(m.Prepare(path, cm.Path{}, mad.RC))(t)
		request.ServiceID = 1 << 40
		OK(t, m.Connect(Must(m.Create(1, cm.Options{}))(t), request, cep.Terms{}))
	}
}

func TestNoPodAlonePutsOffItsNeighboursRetries(t *testing.T) {
	retryFloor := cep.DefaultConfig().RetryFloor
	for unanswered, want := range map[int]time.Duration{50: 50 * time.Millisecond, 5000: retryFloor} {
		node := budget.New(budget.Limits{Pods: 2})
		p, neighbour := newPod(), node.Open()
		p.cfg.Budget = node.Open()
		p.quotas.cm = cep.New(p.cfg.CM, p.cfg.Rand) // it asks no policy
		askSilentPeers(t, p.quotas.cm, unanswered)
		p.quotas.report()
		Equal(t, "what the neighbour waits for", neighbour.OthersQueueTime(), want)
		Equal(t, "what the pod waits for, beside its own requests", p.cfg.Budget.OthersQueueTime(), 0)
	}
}
