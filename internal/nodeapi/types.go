// Package nodeapi is the agent's HTTP and JSON interface: its types and a client.
// docs/node-api.md describes the routes. Fields may be added, never changed.
package nodeapi

import (
	"fmt"
	"net/netip"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// DefaultSocket is the node socket's usual place.
const DefaultSocket = "/run/rdma-cm-plugin/agent.sock"

// Error is the body of every response that is not a success.
type Error struct {
	Message string `json:"error"`
	// Status is the HTTP status; 503 means that trying again may help.
	Status int `json:"-"`
}

func (e *Error) Error() string { return e.Message }

// Identity says whose something is.
type Identity struct {
	// Pod is the Kubernetes name, or else the container ID.
	Pod       string `json:"pod"`
	Namespace string `json:"namespace,omitempty"`
	UID       string `json:"uid,omitempty"`
}

func (i Identity) String() string { return path.Join(i.Namespace, i.Pod) }

// CM names a connection manager.
type CM string

// The connection managers.
const (
	// CEP is the agent's own.
	CEP CM = "cep"
	// Kernel is the kernel's, driven by the agent.
	Kernel CM = "kernel"
	// NoCM is a scope that cannot reach peers without an agent.
	NoCM CM = "none"
)

// Pod is one network namespace.
type Pod struct {
	Identity
	Scopes    []Scope `json:"scopes"`
	Endpoints int     `json:"endpoints"`
	Listeners int     `json:"listeners"`
	Clients   int     `json:"clients"`
	// Groups are the multicast groups that it has joined.
	Groups []netip.Addr `json:"groups,omitempty"`
	// SocketProblem says why the pod's programs cannot reach the agent.
	SocketProblem string `json:"socketProblem,omitempty"`
	Quarantined   bool   `json:"quarantined,omitempty"`
}

// Scope is one attachment as the agent serves it.
type Scope struct {
	Interface  string    `json:"interface"`
	Network    string    `json:"network"`
	DeviceID   string    `json:"deviceID,omitempty"`
	RDMADevice string    `json:"rdmaDevice,omitempty"`
	Transport  string    `json:"transport"`
	WireMode   string    `json:"wireMode"`
	PKey       mad.PKey  `json:"pkey"`
	PKeyIndex  uint16    `json:"pkeyIndex"`
	LID        mad.LID   `json:"lid,omitempty"`
	Up         bool      `json:"up"`
	Addresses  []Address `json:"addresses"`
	// NoCarrier means that an IPoIB interface is down, or has not joined its partition's broadcast group.
	NoCarrier bool `json:"noCarrier,omitempty"`
	// Problem says why the scope is out of service.
	Problem string `json:"problem,omitempty"`
	// OtherPeers is the CM that reaches peers without an agent.
	OtherPeers CM `json:"otherPeers,omitempty"`
	// NoKernelCM says why the kernel's CM cannot be used, which multicast needs too.
	NoKernelCM string `json:"noKernelCM,omitempty"`
	// Fallback says that a PCI function has no RDMA device, and so the udp transport.
	Fallback string `json:"fallback,omitempty"`
	// RailProblems say how the interface gets in the way of another in its subnet.
	RailProblems []string `json:"railProblems,omitempty"`
	// VerbsNode is the RDMA device's file in /dev/infiniband.
	VerbsNode string `json:"verbsNode,omitempty"`
	// Port is the RDMA device's, from 1.
	Port       uint8 `json:"port,omitempty"`
	InfiniBand bool  `json:"infiniBand,omitempty"`
	// TrafficClass is absent if the network leaves the device's default.
	TrafficClass *uint8 `json:"trafficClass,omitempty"`
	// ServiceLevel is the network's. It is present only if it was asked for, and is known.
	ServiceLevel *uint8 `json:"serviceLevel,omitempty"`
	// DEVX means that programs can make QPs that the kernel does not list, and whose errors it may not count.
	DEVX bool `json:"devx,omitempty"`
	// Audited names the policies in audit mode that apply to it.
	Audited []string `json:"audited,omitempty"`
	// Gate is present only in a list of pods, for a scope with an RDMA device.
	Gate Gate `json:"gate,omitzero"`
	// Isolation is present only if it was asked for, and the scope has an RDMA device.
	Isolation *Isolation `json:"isolation,omitempty"`
}

// Attached is an attachment, as the controller needs to know it.
type Attached struct {
	Identity
	Interface string `json:"interface"`
	// Network is the name in its CNI config. ClaimNetwork is set if a DRA claim has made it.
	Network      string      `json:"network"`
	ClaimNetwork NetworkName `json:"claimNetwork,omitempty"`
	// AwaitsPolicy means that it is closed, because the policy by label does not have it.
	AwaitsPolicy bool `json:"awaitsPolicy,omitempty"`
}

// Address is one of a scope's GIDs.
type Address struct {
	IP       netip.Addr `json:"ip,omitzero"`
	GID      mad.GID    `json:"gid"`
	GIDIndex uint8      `json:"gidIndex"`
	// Interface is the one that has the address, if that is not the scope's own.
	Interface string `json:"interface,omitempty"`
}

// Conn is a connection, or an attempt at one.
type Conn struct {
	// ID is the local communication ID, in hexadecimal.
	ID string `json:"id"`
	Identity
	Interface    string     `json:"interface"`
	State        cm.State   `json:"state"`
	Role         string     `json:"role"`
	Transport    string     `json:"transport"`
	PKey         mad.PKey   `json:"pkey"`
	Local        string     `json:"local"`
	Remote       string     `json:"remote"`
	LocalQPN     mad.QPN    `json:"localQPN"`
	RemoteQPN    mad.QPN    `json:"remoteQPN"`
	LocalCommID  mad.CommID `json:"localCommID"`
	RemoteCommID mad.CommID `json:"remoteCommID"`
	Started      time.Time  `json:"started"`
	// CM carries the connection. The kernel does not tell its communication IDs, so
	// LocalCommID is then only the agent's name for it, and RemoteCommID is zero.
	CM CM `json:"cm"`
}

// ConnID writes a communication ID as Conn.ID has it, and as commands take it.
func ConnID(id mad.CommID) string { return fmt.Sprintf("%08x", uint32(id)) }

// ParseConnID reads what ConnID writes, with or without 0x.
func ParseConnID(text string) (mad.CommID, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "0x"), 16, 32)
	if err != nil || n == 0 {
		return 0, fmt.Errorf("%q is not an ID: use the eight hexadecimal digits that conns shows", text)
	}
	return mad.CommID(n), nil
}

// AddressIn takes an address with or without a port.
func AddressIn(text string) netip.Addr {
	if ip, err := netip.ParseAddr(text); err == nil {
		return ip
	}
	withPort, _ := netip.ParseAddrPort(text)
	return withPort.Addr()
}

// HostIn drops the port from a peer, which may also be a LID.
func HostIn(peer string) string {
	if address := AddressIn(peer); address.IsValid() {
		return address.String()
	}
	return peer
}

// ClosedInOrder is the Outcome of a connection that did not fail.
const ClosedInOrder = "closed in order"

// Description is all that is known of one connection.
type Description struct {
	Conn
	Attributes cm.Connection `json:"attributes"`
	RDMADevice string        `json:"rdmaDevice,omitempty"`
	WireMode   string        `json:"wireMode"`
	Process    Process       `json:"process,omitzero"`
	Ladder     []Rung        `json:"ladder"`
	// Outcome is how it ended, if it has.
	Outcome string `json:"outcome,omitempty"`
}

// Process is a connection's owner. PID is as the agent sees it, or zero if it cannot.
type Process struct {
	PID     int32  `json:"pid"`
	UID     uint32 `json:"uid"`
	Command string `json:"command"`
	// Kernel marks a client in the kernel, such as NFS. Command is then its module.
	Kernel bool `json:"kernel,omitempty"`
}

func (p Process) String() string {
	if p.Kernel {
		return p.Command + " (kernel)"
	}
	return fmt.Sprintf("%s (pid %d)", p.Command, p.PID)
}

// IsKnown is false for the zero value, and for a process that the agent cannot see.
func (p Process) IsKnown() bool { return p.PID != 0 || p.Kernel }

// Rung is Count like messages, the first of them Seconds after the start.
type Rung struct {
	Seconds float64 `json:"seconds"`
	Message string  `json:"message"`
	Sent    bool    `json:"sent"`
	Count   int     `json:"count"`
}

// Listener is a listener or a SIDR registration.
type Listener struct {
	Identity
	State     cm.State      `json:"state"`
	ServiceID mad.ServiceID `json:"serviceID"`
	Service   string        `json:"service"`
	Address   string        `json:"address"`
	Backlog   uint32        `json:"backlog"`
	Pending   int           `json:"pending"`
	// CMs are those that hear requests for it.
	CMs     []CM    `json:"cms"`
	Process Process `json:"process,omitzero"`
}

// Failure is one answer to "why".
type Failure struct {
	Time time.Time `json:"time"`
	Identity
	ID     string   `json:"id,omitempty"`
	PKey   mad.PKey `json:"pkey,omitempty"`
	Peer   string   `json:"peer"`
	Reason string   `json:"reason"`
	// Count is how many times in a row it happened.
	Count int `json:"count"`
	// CM carried the connection, if there was one.
	CM    CM    `json:"cm,omitempty"`
	Cause Cause `json:"cause,omitempty"`
	// Interface is set if the failure is known to be on one.
	Interface string `json:"interface,omitempty"`
	// Local and RemoteID are set for a connection. They find its other end.
	Local    string `json:"local,omitempty"`
	RemoteID string `json:"remoteID,omitempty"`
	// PeerPod is namespace/name of the pod that had the peer's address then. It takes policy by label to know.
	PeerPod string `json:"peerPod,omitempty"`
	// Process is set for what the gate has refused or stopped.
	Process Process `json:"process,omitzero"`
}

// ForTenant is the failure as its pod's owner may see it.
func (f Failure) ForTenant() Failure {
	f.PeerPod = PeerPodFor(f.Identity, f.PeerPod)
	return f
}

// Stats are the counters of one scope, or with no pod, of the node.
type Stats struct {
	Identity
	Interface  string            `json:"interface,omitempty"`
	PKey       mad.PKey          `json:"pkey,omitempty"`
	Sent       map[string]uint64 `json:"sent"`
	Received   map[string]uint64 `json:"received"`
	Drops      map[string]uint64 `json:"drops"`
	Retries    uint64            `json:"retries"`
	Duplicates uint64            `json:"duplicates"`
	// Traffic is absent for a scope without an RDMA device, and for the node.
	Traffic *Traffic `json:"traffic,omitempty"`
	// SharedDevices is only the node's. It has the counts that are no one pod's.
	SharedDevices []Traffic `json:"sharedDevices,omitempty"`
}

// Status is the agent's own condition.
type Status struct {
	Version   string `json:"version"`
	Pods      int    `json:"pods"`
	Endpoints int    `json:"endpoints"`
	// Datagrams are those out of the pool.
	Datagrams    int    `json:"datagrams"`
	Goroutines   int    `json:"goroutines"`
	HeapBytes    uint64 `json:"heapBytes"`
	JournalBytes int64  `json:"journalBytes"`
	JournalError string `json:"journalError,omitempty"`
	PolicyError  string `json:"policyError,omitempty"`
	// PolicyAudited means that the agent's policy is in audit mode.
	PolicyAudited bool `json:"policyAudited,omitempty"`
	// GateError says why a pod that policy restricts has no gate, though its network demands one.
	GateError string `json:"gateError,omitempty"`
	// AgentsOnly says why a new pod on an RDMA device would reach only peers that have an agent.
	AgentsOnly string `json:"agentsOnly,omitempty"`
	// MemoryBytes is the agent's estimate of what its pods hold, which max-memory bounds.
	MemoryBytes int64 `json:"memoryBytes"`
	// Full says why the agent would refuse another pod.
	Full string `json:"full,omitempty"`
	// Tunnelled counts the messages that have been sent in plain UDP, and not through QP 1.
	Tunnelled uint64 `json:"tunnelled"`
	// AuditLost counts the lines that the audit log lacks, and AuditError says why it cannot be written.
	AuditLost  uint64 `json:"auditLost,omitempty"`
	AuditError string `json:"auditError,omitempty"`
	// AwaitingPolicy counts the attachments that are closed until the controller has sent their policy by label.
	AwaitingPolicy int `json:"awaitingPolicy,omitempty"`
	// Restoring counts the pods that are yet to be back after a restart.
	Restoring int `json:"restoring,omitempty"`
	// Unserved names each attachment that has a record and is not served, and says why. Its state is kept.
	Unserved []string `json:"unserved,omitempty"`
}

// Storage is the condition of the state directory.
type Storage struct {
	// WriteError says why no record could be written there.
	WriteError string `json:"writeError,omitempty"`
	// Records, Journals and Evidence name each file that is damaged, and say how.
	Records  []string `json:"records,omitempty"`
	Journals []string `json:"journals,omitempty"`
	Evidence []string `json:"evidence,omitempty"`
}

// Packet is one MAD of a capture.
type Packet struct {
	Time      time.Time `json:"time"`
	Sent      bool      `json:"sent"`
	Ethernet  bool      `json:"ethernet"`
	PKey      mad.PKey  `json:"pkey"`
	LocalGID  mad.GID   `json:"localGID"`
	RemoteGID mad.GID   `json:"remoteGID"`
	LocalLID  mad.LID   `json:"localLID"`
	RemoteLID mad.LID   `json:"remoteLID"`
	MAD       []byte    `json:"mad"`
	// Lost counts the packets before this one that a slow reader missed.
	Lost int `json:"lost,omitempty"`
}

// WireModeOf names a class version. The kernel's messages count as standard, which they are on the wire.
func WireModeOf(v mad.Version) string {
	if v == mad.VersionPrivate {
		return "private"
	}
	return "standard"
}
