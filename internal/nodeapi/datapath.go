package nodeapi

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// QPState is a queue pair's state, as the verbs name it.
type QPState string

// QPError is the state of a QP that carries no more traffic.
const QPError QPState = "ERR"

// QPStates are in the order of the kernel's enum ib_qp_state.
var QPStates = []QPState{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", QPError}

// HasPeer is false until a QP is ready to receive.
func (s QPState) HasPeer() bool { return s != "RESET" && s != "INIT" }

// QPStateFilter is a state that somebody has asked for.
type QPStateFilter QPState

// UnmarshalText takes either case.
func (f *QPStateFilter) UnmarshalText(name []byte) error {
	state := QPState(strings.ToUpper(string(name)))
	if !slices.Contains(QPStates, state) {
		return fmt.Errorf("%q is not a QP's state: use one of %v", name, QPStates)
	}
	*f = QPStateFilter(state)
	return nil
}

// QP is a queue pair of a pod, whoever connected it.
type QP struct {
	Identity
	Interface  string   `json:"interface"`
	PKey       mad.PKey `json:"pkey"`
	RDMADevice string   `json:"rdmaDevice"`
	QPN        mad.QPN  `json:"qpn"`
	// RemoteQPN is zero for a QP that is not connected.
	RemoteQPN mad.QPN `json:"remoteQPN"`
	Type      string  `json:"type"`
	State     QPState `json:"state"`
	// Process is absent if the kernel no longer knows it.
	Process Process `json:"process,omitzero"`
	// Conn is set if the agent's CM has connected the QP.
	Conn string `json:"conn,omitempty"`
	// Remote is as a Flow's Peer, with a port if a CM has connected the QP. A datagram QP has none.
	Remote  string `json:"remote,omitempty"`
	PeerPod string `json:"peerPod,omitempty"`
}

// Counter is a name that means the same with every driver. docs/monitoring.md has their sources.
type Counter string

// The counters.
const (
	SentBytes       Counter = "sent_bytes"
	ReceivedBytes   Counter = "received_bytes"
	SentPackets     Counter = "sent_packets"
	ReceivedPackets Counter = "received_packets"

	Retransmissions Counter = "retransmissions"
	RetriesExceeded Counter = "retries_exceeded"
	// SequenceErrors are gaps that a peer has reported, and OutOfSequence those that were seen here.
	SequenceErrors Counter = "sequence_errors"
	OutOfSequence  Counter = "out_of_sequence"
	RNRReceived    Counter = "rnr_received"
	RNRSent        Counter = "rnr_sent"

	// CongestionMarks are packets that came with ECN's mark, and CongestionNotices the CNPs that slowed this side.
	CongestionMarks   Counter = "congestion_marks"
	CongestionNotices Counter = "congestion_notices"
)

// The counters, by kind.
var (
	LossCounters       = []Counter{Retransmissions, RetriesExceeded, SequenceErrors, OutOfSequence}
	ErrorCounters      = append(slices.Clone(LossCounters), RNRReceived, RNRSent)
	CongestionCounters = []Counter{CongestionMarks, CongestionNotices}
)

// Counts has only the counters that a driver has.
type Counts map[Counter]uint64

// Sum adds up some of the counts.
func (c Counts) Sum(counters []Counter) (sum uint64) {
	for _, counter := range counters {
		sum += c[counter]
	}
	return sum
}

// HasAny reports whether the driver has one of some counters.
func (c Counts) HasAny(counters []Counter) bool {
	return slices.ContainsFunc(counters, func(counter Counter) bool {
		_, has := c[counter]
		return has
	})
}

// Since is how far each count has risen. One that has fallen was reset, and has risen from zero.
func (c Counts) Since(then Counts) Counts {
	risen := Counts{}
	for counter, n := range c {
		if n >= then[counter] {
			n -= then[counter]
		}
		risen[counter] = n
	}
	return risen
}

// Traffic is what one port of an RDMA device has counted.
type Traffic struct {
	RDMADevice string `json:"rdmaDevice"`
	Port       uint8  `json:"port"`
	// Shared means that the port is not one pod's alone. A pod's entry then has no counts.
	Shared bool   `json:"shared,omitempty"`
	Counts Counts `json:"counts,omitempty"`
	// DEVX is the scope's. Bytes and packets are counted all the same.
	DEVX bool `json:"devx,omitempty"`
	// Read is when the device was asked.
	Read time.Time `json:"read,omitzero"`
	// Problem says why it could not be asked just now. The counts are then the last that were read.
	Problem string `json:"problem,omitempty"`
}

// These bound the time between top's two samples. The least is twice the age that a reading may have.
const (
	LeastInterval = 500 * time.Millisecond
	MostInterval  = time.Minute
)

// Rate is one line of top: a pod, or with no pod, a shared device. Each figure is for one second.
type Rate struct {
	Identity
	// RDMADevice is set for a shared device.
	RDMADevice    string  `json:"rdmaDevice,omitempty"`
	SentBytes     float64 `json:"sentBytes"`
	ReceivedBytes float64 `json:"receivedBytes"`
	Errors        float64 `json:"errors"`
	// Counted means that some device's counts are in the three figures above.
	Counted bool `json:"counted"`
	// ErrorsUnknown means that such a device has no counters of errors, and DEVX that they may leave some out.
	ErrorsUnknown bool `json:"errorsUnknown,omitempty"`
	DEVX          bool `json:"devx,omitempty"`
	// Shared means that the pod has traffic which is not, since it shares a device.
	Shared      bool    `json:"shared,omitempty"`
	Connections float64 `json:"connections"`
	Failures    float64 `json:"failures"`
}

// Isolation is what keeps a scope's traffic from other tenants' when no CM is asked.
type Isolation struct {
	// VLAN is the one that the scope's frames leave the node in, or zero.
	VLAN uint16 `json:"vlan,omitempty"`
	// SharedDevice means that the RDMA device is behind other interfaces too.
	SharedDevice bool `json:"sharedDevice,omitempty"`
	// Exclusive means that the kernel lets only the pod's namespace open the device.
	Exclusive bool `json:"exclusive,omitempty"`
}

// Variable is a setting for the environment of a pod's programs.
type Variable struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// Env is what NCCL, UCX and NVSHMEM must be told to use a pod's interfaces.
type Env struct {
	Identity
	Variables []Variable `json:"variables"`
	// Notes say what was left out, and why.
	Notes []string `json:"notes,omitempty"`
}

// Add adds another's figures. A pod's traffic on a shared device is in that device's rate alone, and so counts once.
func (r *Rate) Add(other *Rate) {
	r.SentBytes += other.SentBytes
	r.ReceivedBytes += other.ReceivedBytes
	r.Errors += other.Errors
	r.Connections += other.Connections
	r.Failures += other.Failures
	r.Counted = r.Counted || other.Counted
	r.ErrorsUnknown = r.ErrorsUnknown || other.ErrorsUnknown || other.DEVX
}
