package history

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// Explain says in plain words how an endpoint has ended.
func (h *History) Explain(s *cep.Snapshot, side *Side) string { return h.cfg.explain(s, side) }

// explain states what was seen, and calls likely what is inferred.
func (c *Config) explain(s *cep.Snapshot, side *Side) string {
	i := &s.Info
	switch s.Outcome {
	case cep.Closed:
		return nodeapi.ClosedInOrder
	case cep.Abandoned:
		took := time.Duration(s.At - s.Born).Round(time.Millisecond)
		return fmt.Sprintf("the program gave up in %v, after %v", i.State, took) + explainSilence(s, side)
	case cep.Unanswered:
		asked, waited := lastAsked(i.State), s.Waited.Round(100*time.Millisecond)
		if s.Version == cep.Delegated {
			return fmt.Sprintf("the kernel's CM got no answer to its %s in %v", asked, waited) + explainSilence(s, side)
		}
		return fmt.Sprintf("no answer to %d %ss in %v", s.Tries, asked, waited) + explainSilence(s, side)
	case cep.Rejected:
		return explainRejection(s)
	case cep.Refused:
		if i.Transport == mad.UD {
			return fmt.Sprintf("the program here answered the query with %q", s.Status)
		}
		return fmt.Sprintf("rejected on this side (%v)", s.Reason)
	case cep.TurnedAway:
		return explainRefusal(s, side)
	default:
		return map[cep.Outcome]string{
			cep.PortLost:    "the pod lost the interface or its address",
			cep.Stale:       "the peer used the same QP for a new connection, so it has probably forgotten this one",
			cep.PeerDead:    fmt.Sprintf("the peer answered no probe for %v (setting peer-timeout)", c.PeerTimeout),
			cep.ByOperator:  "disconnected with the disconnect command",
			cep.KernelLost:  "the kernel's CM lost the connection",
			cep.ByPolicy:    "disconnected because the policy no longer allows it",
			cep.Quarantined: "disconnected because the pod is in quarantine",
			cep.NotStopped:  "NOT STOPPED: both programs were told to disconnect, but the QP here may still carry data; why has the cause",
		}[s.Outcome]
	}
}

// lastAsked names the message that an endpoint in a state waits for an answer to.
func lastAsked(state cm.State) string {
	switch state {
	case cm.REPSent, cm.MRAREPRcvd:
		return "REP"
	case cm.DREQSent, cm.SimDREQRcvd:
		return "DREQ"
	case cm.SIDRReqSent:
		return "SIDR_REQ"
	default:
		return "REQ"
	}
}

// explainSilence gives the likely cause of a request that got no word back.
func explainSilence(s *cep.Snapshot, side *Side) string {
	const unreachable = "the peer or its link is down, the fabric drops the packets, "
	switch {
	case s.Info.State == cm.REPWait || s.Info.State == cm.MRAREPRcvd:
		return "; the peer acknowledged it, so probably its program did not answer"
	case side.Link == nil, s.Info.State != cm.REQSent && s.Info.State != cm.SIDRReqSent:
		return ""
	case !side.Link.Up:
		return "; " + side.IfName + " was down"
	case s.Version == cep.Delegated:
		return "; no agent answered either; likely causes: " + unreachable + "its program is slow to accept, or it runs no connection manager"
	case s.Version == mad.VersionPrivate:
		return "; no agent answered there" + side.whyOnlyAgents(s) + "; likely causes: " + unreachable + "or it runs no agent"
	default:
		return "; likely causes: " + unreachable + "or it runs no connection manager"
	}
}

// whyOnlyAgents says what kept a request from the kernel's CM, as far as its ending shows.
func (side *Side) whyOnlyAgents(ended *cep.Snapshot) string {
	partition := ended.Info.Primary.PKey
	switch {
	case side.AgentsOnly != nil:
		return fmt.Sprintf(", and this port reaches only agents: %v", side.AgentsOnly)
	case side.Link.Ethernet && partition.Partition() != mad.DefaultPKey.Partition():
		return fmt.Sprintf(", and a kernel CM does not know partition %v; if the peer is one, list it under defaultPartitionPeers in the policy", partition)
	case !ended.Info.Alternate.IsZero():
		return ", and the kernel's CM cannot carry the request: it has an alternate path"
	case !ended.Info.Remote.IsValid():
		return ", and the kernel's CM cannot carry the request: it is not addressed by IP address and port"
	case side.Link.Ethernet && !headerMatchesPath(&ended.Info):
		return ", and the kernel's CM cannot carry the request: its IP header does not have the path's addresses"
	}
	return ""
}

func headerMatchesPath(i *cm.Info) bool {
	return i.Local.Addr().Unmap() == i.Primary.LocalGID.IP() && i.Remote.Addr().Unmap() == i.Primary.RemoteGID.IP()
}

const mtuFix = "give both interfaces the same MTU"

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
	case s.Reason == mad.RejectInvalidMTU && s.MaxMTU != 0:
		return fmt.Sprintf("the peer rejected a path MTU of %d, and takes at most %d; %s", i.Primary.MTU.Bytes(), s.MaxMTU.Bytes(), mtuFix)
	case s.Reason == mad.RejectInvalidMTU:
		return fmt.Sprintf("the peer rejected a path MTU of %d, and did not say what it takes; %s", i.Primary.MTU.Bytes(), mtuFix)
	case s.Reason == mad.RejectTimeout:
		return "the peer gave up waiting"
	case s.Reason == mad.RejectInvalidGID && i.Primary.PKey.Partition() != mad.DefaultPKey.Partition():
		return fmt.Sprintf("the peer rejected its own GID, as a kernel CM does, which does not know partition %v; if it is one, list it under defaultPartitionPeers in the policy", i.Primary.PKey)
	default:
		return fmt.Sprintf("the peer rejected it (%v)", s.Reason)
	}
}

func explainRefusal(s *cep.Snapshot, side *Side) string {
	i := &s.Info
	if s.Reason == mad.RejectInvalidMTU && i.Primary.MTU.Valid() {
		return fmt.Sprintf("the request asked for a path MTU of %d, and %s takes at most %d; %s", i.Primary.MTU.Bytes(), side.IfName, s.MaxMTU.Bytes(), mtuFix)
	}
	switch s.Drop {
	case cep.DropNoListener:
		return fmt.Sprintf("nothing listens on %v in partition %v", i.ServiceID, i.Primary.PKey)
	case cep.DropWrongPartition:
		ours := "another"
		if side.Link != nil {
			ours = side.Link.Granted.String()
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

// causeOf sorts an ending that is a failure.
func causeOf(s *cep.Snapshot) nodeapi.Cause {
	switch {
	case s.Reason == mad.RejectInvalidMTU:
		return nodeapi.CauseMTU
	case s.Outcome == cep.TurnedAway:
		return cmp.Or(causeOfDrop[s.Drop], nodeapi.CauseRefused)
	case s.Outcome == cep.Rejected && s.Denied:
		return nodeapi.CauseDeniedByPeer
	case s.Outcome == cep.Rejected && (s.Reason == mad.RejectInvalidServiceID || s.Status == mad.SIDRUnsupported):
		return nodeapi.CauseNoListener
	}
	return causeOfOutcome[s.Outcome]
}

var causeOfDrop = map[cep.DropReason]nodeapi.Cause{
	cep.DropNoListener:     nodeapi.CauseNoListener,
	cep.DropWrongPartition: nodeapi.CauseWrongPartition,
	cep.DropBacklog:        nodeapi.CauseBacklog,
	cep.DropQuota:          nodeapi.CauseQuota,
	cep.DropPolicy:         nodeapi.CauseDenied,
}

var causeOfOutcome = map[cep.Outcome]nodeapi.Cause{
	cep.Abandoned:   nodeapi.CauseAbandoned,
	cep.Rejected:    nodeapi.CauseRejected,
	cep.Refused:     nodeapi.CauseRefused,
	cep.Unanswered:  nodeapi.CauseNoAnswer,
	cep.PortLost:    nodeapi.CauseLinkLost,
	cep.Stale:       nodeapi.CausePeerLost,
	cep.PeerDead:    nodeapi.CausePeerLost,
	cep.ByOperator:  nodeapi.CauseOperator,
	cep.ByPolicy:    nodeapi.CauseDenied,
	cep.KernelLost:  nodeapi.CauseKernelCM,
	cep.Quarantined: nodeapi.CauseOperator,
	cep.NotStopped:  nodeapi.CauseNotStopped,
}
