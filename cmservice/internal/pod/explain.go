package pod

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// explainTimeout is empty for an endpoint that lives on, as after a LAP.
func (p *Pod) explainTimeout(h cm.Handle) string {
	for i := range slices.Backward(p.cm.Ready.Ended) {
		if ended := &p.cm.Ready.Ended[i]; ended.Handle == h {
			return p.explain(ended)
		}
	}
	return ""
}

// explain says in plain words how a connection ended.
func (p *Pod) explain(s *cep.Snapshot) string {
	i := &s.Info
	switch s.Outcome {
	case cep.Closed:
		return "closed in order"
	case cep.Abandoned:
		return fmt.Sprintf("the program gave up in %v, after %v", i.State, time.Duration(s.At-s.Born).Round(time.Millisecond)) + p.explainSilence(s)
	case cep.Unanswered:
		asked := map[cm.State]string{cm.REPSent: "REP", cm.MRAREPRcvd: "REP", cm.DREQSent: "DREQ", cm.SimDREQRcvd: "DREQ", cm.SIDRReqSent: "SIDR_REQ"}[i.State]
		if s.Version == cep.Delegated {
			return fmt.Sprintf("the kernel's CM got no answer to its %s in %v", cmp.Or(asked, "REQ"), s.Waited.Round(100*time.Millisecond)) + p.explainSilence(s)
		}
		return fmt.Sprintf("no answer to %d %ss in %v", s.Tries, cmp.Or(asked, "REQ"), s.Waited.Round(100*time.Millisecond)) + p.explainSilence(s)
	case cep.Rejected:
		return explainRejection(s)
	case cep.Refused:
		if i.Transport == mad.UD {
			return fmt.Sprintf("the program here answered the query with %q", s.Status)
		}
		return fmt.Sprintf("rejected on this side (%v)", s.Reason)
	case cep.TurnedAway:
		return p.explainRefusal(s)
	default:
		return map[cep.Outcome]string{
			cep.PortLost:   "the pod lost the interface or its address",
			cep.Stale:      "the peer used the same QP for a new connection, so it had forgotten this one",
			cep.PeerDead:   fmt.Sprintf("the peer answered no probe for %v (setting peer-timeout)", p.cfg.PeerTimeout),
			cep.ByOperator: "disconnected with the disconnect command",
			cep.KernelLost: "the kernel's CM lost the connection",
			cep.ByPolicy:   "disconnected because the policy no longer allows it",
		}[s.Outcome]
	}
}

// explainSilence gives the likely cause of a request that got no word back.
func (p *Pod) explainSilence(s *cep.Snapshot) string {
	scope := p.scope(s.Port)
	switch {
	case s.Info.State == cm.REPWait || s.Info.State == cm.MRAREPRcvd:
		return "; the peer got it, but its program did not answer"
	case s.Info.State != cm.REQSent && s.Info.State != cm.SIDRReqSent || scope == nil || scope.link == nil:
		return ""
	case !scope.link.Up:
		return "; " + scope.IfName + " is down"
	case s.Version == cep.Delegated:
		return "; no agent answered either, so the peer's program is slow to accept, the peer runs no connection manager, or the fabric drops its packets"
	case s.Version == mad.VersionPrivate:
		return "; no agent answered there" + scope.whyOnlyAgents(s)
	default:
		return "; the peer runs no connection manager, or the fabric drops its packets"
	}
}

// whyOnlyAgents says what kept a request from the kernel's CM, as far as its ending shows.
func (s *scope) whyOnlyAgents(ended *cep.Snapshot) string {
	partition := ended.Info.Primary.PKey
	switch {
	case s.otherPeers() == nodeapi.NoCM:
		return fmt.Sprintf(", and this port reaches only agents: %v", s.noKernel)
	case s.link.Ethernet && partition.Partition() != mad.DefaultPKey.Partition():
		return fmt.Sprintf(", and a kernel CM does not know partition %v; if the peer is one, list it under defaultPartitionPeers in the policy", partition)
	}
	return ""
}

func explainRejection(s *cep.Snapshot) string {
	i := &s.Info
	switch {
	case s.Reason == mad.RejectInvalidServiceID || s.Status == mad.SIDRUnsupported:
		return fmt.Sprintf("nothing listens on %v in partition %v at the peer", i.ServiceID, i.Primary.PKey)
	case i.Transport == mad.UD:
		return fmt.Sprintf("the peer answered the query with %q", s.Status)
	case s.Denied:
		return "the peer's policy denies it"
	case s.Reason == mad.RejectConsumer && s.Version == cep.Delegated:
		return "the peer's program or policy rejected it, or its kernel has that listener only for another address or namespace"
	case s.Reason == mad.RejectConsumer:
		return "the peer's program rejected it"
	case s.Reason == mad.RejectTimeout:
		return "the peer gave up waiting"
	case s.Reason == mad.RejectInvalidGID && i.Primary.PKey.Partition() != mad.DefaultPKey.Partition():
		return fmt.Sprintf("the peer is a kernel CM, which does not know partition %v; list it under defaultPartitionPeers in the policy", i.Primary.PKey)
	default:
		return fmt.Sprintf("the peer rejected it (%v)", s.Reason)
	}
}

func (p *Pod) explainRefusal(s *cep.Snapshot) string {
	i := &s.Info
	switch s.Drop {
	case cep.DropNoListener:
		return fmt.Sprintf("nothing listens on %v in partition %v", i.ServiceID, i.Primary.PKey)
	case cep.DropWrongPartition:
		ours := "another"
		if scope := p.scope(s.Port); scope != nil && scope.link != nil {
			ours = scope.link.Granted.String()
		}
		return fmt.Sprintf("the request for %v came with P_Key %v, and the pod's is %s; they must share a partition, and one must be a full member",
			i.ServiceID, i.Primary.PKey, ours)
	case cep.DropForgedAddress:
		return "the request claimed addresses that are not its sender's and ours"
	case cep.DropBacklog:
		return fmt.Sprintf("the backlog of %v is full", i.ServiceID)
	case cep.DropPolicy, cep.DropQuota:
		return podproto.FailureOf(s.Err).Detail
	default:
		return fmt.Sprintf("the agent refused the request (%v)", s.Reason)
	}
}
