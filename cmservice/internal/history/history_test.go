package history

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var (
	epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	net1  = Side{IfName: "net1", Device: "mlx5_1", Link: &gsi.Link{Ethernet: true, Up: true}, Process: nodeapi.Process{PID: 7}}
)

func ended(id mad.CommID, state cm.State, outcome cep.Outcome) *cep.Snapshot {
	own, peer := netip.MustParseAddrPort("192.0.2.1:9"), netip.MustParseAddrPort("192.0.2.2:7")
	s := &cep.Snapshot{Outcome: outcome, At: cep.Time(time.Minute), Version: mad.VersionPrivate, Tries: 3, Waited: time.Second}
	s.Info = cm.Info{State: state, Local: own, Remote: peer}
	s.Info.LocalID, s.Info.LocalQPN, s.Info.ServiceID = id, mad.QPN(id), mad.SpaceTCP.Service(7)
	s.Info.Primary.Path = cm.Path{LocalGID: mad.GIDFromIP(own.Addr()), RemoteGID: mad.GIDFromIP(peer.Addr()), PKey: mad.DefaultPKey}
	return s
}

func TestHealthyTrafficPushesOutNoFailure(t *testing.T) {
	h := New(Config{Epoch: epoch})
	h.Ended(ended(1, cm.REQSent, cep.Unanswered), &net1, "default/b")
	harness.Equal(t, "what is new", h.TakeReady(), Ready{NewFailure: true})
	for id := range mad.CommID(1000) {
		h.Ended(ended(2+id, cm.DREQSent, cep.Closed), &net1, "")
	}
	harness.Equal(t, "what is new then", h.TakeReady(), Ready{NewClosed: true})
	f := h.Past().Failures()[0]
	harness.Equal(t, "the failure", fmt.Sprintln(f.Time, f.Cause, f.Interface, f.Peer, f.PeerPod, f.Count),
		"2030-01-01 00:01:00 +0000 UTC no_answer net1 192.0.2.2:7 default/b 1\n")
	harness.Equal(t, "the endings that are kept", len(h.Past().Descriptions()), 1+recentEndings)
	closed := h.ClosedQPs()
	harness.Equal(t, "the first and the last QP closed in order", []bool{closed[ClosedQP{"mlx5_1", 2}], closed[ClosedQP{"mlx5_1", 1001}]}, []bool{false, true})
}

func TestRepeatsTakeOneEntry(t *testing.T) {
	refusal := ended(0, cm.Idle, cep.TurnedAway)
	refusal.Drop = cep.DropNoListener
	for cause, happen := range map[nodeapi.Cause]func(h *History, n int){
		nodeapi.CauseNoListener: func(h *History, _ int) { h.Ended(refusal, &net1, "") },
		nodeapi.CauseResolution: func(h *History, _ int) {
			h.Failed(1, nodeapi.Failure{Cause: nodeapi.CauseResolution, Reason: "no route"})
		},
		nodeapi.CauseQPError: func(h *History, n int) {
			h.FoundOnDevice(cep.Time(n)*cep.Time(time.Minute), nodeapi.Failure{Cause: nodeapi.CauseQPError, Reason: fmt.Sprint(n, " QPs")})
		},
	} {
		h := New(Config{})
		for n := range 100 {
			happen(h, n)
		}
		failures := h.Past().Failures()
		harness.Equal(t, string(cause)+": the entries, and the count in the first", []int{len(failures), failures[0].Count}, []int{1, 100})
		harness.Equal(t, "the metric", h.Counts().Failures, map[nodeapi.Cause]uint64{cause: 100})
	}
}

func TestSilenceIsExplainedByTheSideAsItWas(t *testing.T) {
	down, agentsOnly := net1, net1
	down.Link = &gsi.Link{}
	agentsOnly.AgentsOnly = errors.New("no rdma_ucm")
	for want, side := range map[string]Side{
		"no answer to 3 REQs in 1s; no agent answered there; likely causes": net1,
		"; net1 was down": down,
		"this port reaches only agents: no rdma_ucm": agentsOnly,
	} {
		h := New(Config{})
		h.Ended(ended(1, cm.REQSent, cep.Unanswered), &side, "")
		side = Side{}
		d, found := h.DescribeEnded(1)
		harness.Equal(t, "whether it is found, and its process", fmt.Sprint(found, d.Process.PID), "true 7")
		harness.Contains(t, d.Outcome, want)
	}
}

func TestATimeWaitShowsItsEnding(t *testing.T) {
	h := New(Config{})
	harness.Equal(t, "the outcome before the end", h.DescribeLive(ended(1, cm.Established, cep.Open), &net1).Outcome, "")
	h.Ended(ended(1, cm.Established, cep.ByOperator), &net1, "")
	d := h.DescribeLive(ended(1, cm.TimeWait, cep.Open), &Side{})
	harness.Equal(t, "the description", fmt.Sprintln(d.State, d.Interface, d.Outcome), "TIMEWAIT net1 disconnected with the disconnect command\n")
}

func TestAuditHasConnectionsAndDenials(t *testing.T) {
	for audit, want := range map[bool][]nodeapi.AuditEvent{false: nil, true: {nodeapi.AuditOpened, nodeapi.AuditDenied, nodeapi.AuditClosed}} {
		h, s := New(Config{Audit: audit}), ended(1, cm.Established, cep.Closed)
		h.Opened(1, &s.Info, &net1, &nodeapi.Flow{Rule: "rule 1"})
		h.Denied(1, &cep.Admission{}, &net1, &nodeapi.Flow{Rule: "rule 2"})
		h.Ended(ended(2, cm.REQSent, cep.Unanswered), &net1, "") // it never was a connection
		h.Ended(s, &net1, "")
		var events []nodeapi.AuditEvent
		for _, e := range h.TakeReady().Audit {
			events = append(events, e.Event)
		}
		harness.Equal(t, "the lines", events, want)
	}
}
