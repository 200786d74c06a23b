package nodeapi

// Cause sorts failures. It is a metric's label, so the list is fixed and only grows.
type Cause string

// The causes of an attempt that made no connection.
const (
	// CauseResolution is an address without a route, a neighbour or a path.
	CauseResolution     Cause = "resolution"
	CauseNoAnswer       Cause = "no_answer"
	CauseNoListener     Cause = "no_listener"
	CauseWrongPartition Cause = "wrong_partition"
	CauseMTU            Cause = "mtu"
	CauseBacklog        Cause = "backlog"
	CauseQuota          Cause = "quota"
	// CauseRejected is any other refusal by the peer, and CauseRefused any other by this side.
	CauseRejected Cause = "rejected"
	CauseRefused  Cause = "refused"
	// CauseAbandoned is an attempt that its program gave up.
	CauseAbandoned Cause = "abandoned"
	// CauseDenied is this side's policy, and CauseDeniedByPeer the other's.
	CauseDenied       Cause = "denied"
	CauseDeniedByPeer Cause = "denied_by_peer"
	// CauseKernelCM is work that the kernel's CM could not take, or has lost.
	CauseKernelCM  Cause = "kernel_cm"
	CauseMulticast Cause = "multicast"
	CauseNoDevice  Cause = "no_rdma_device"
	// CauseOldLibrary is a call from a preload library that the agent no longer serves.
	CauseOldLibrary Cause = "old_library"
)

// The causes of a connection that was broken.
const (
	CauseLinkLost Cause = "link_lost"
	CausePeerLost Cause = "peer_lost"
	CauseOperator Cause = "operator"
)

// The causes of the gate's own.
const (
	// CauseNotStopped is a QP that was to be stopped, and may still run.
	CauseNotStopped Cause = "not_stopped"
	// CauseGate is a gate that cannot load, or has no room.
	CauseGate Cause = "gate"
)

// CauseAgent stands for a pod's own entries, where the agent could not get them in time.
const CauseAgent Cause = "agent"

// The causes that are found on the device.
const (
	CauseTransportErrors Cause = "transport_errors"
	// CauseSlowReceiver is no fault: packets were sent again only because their receiver had no buffer yet.
	CauseSlowReceiver Cause = "slow_receiver"
	CauseQPError      Cause = "qp_error"
)
