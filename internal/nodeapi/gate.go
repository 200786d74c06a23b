package nodeapi

import "time"

// GateState says what the gate does with an interface's QPs and address handles.
type GateState string

// The states.
const (
	// GateOpen means that policy allows every peer.
	GateOpen GateState = "open"
	// GateRestricted means that the kernel refuses the peers that policy does not allow.
	GateRestricted GateState = "restricted"
	// GateCMOnly means that the gate cannot load, and the network accepts that.
	GateCMOnly GateState = "cm-only"
	// GateFailing means that the gate cannot load, and the network does not.
	GateFailing GateState = "failing"
)

// Gate is an interface's.
type Gate struct {
	State GateState `json:"state"`
	// Problem says why the gate cannot load, or what it has no room for.
	Problem string `json:"problem,omitempty"`
}

// NodeGate is a node's.
type NodeGate struct {
	// Problem says why it cannot load. It is empty if it has, or could.
	Problem string `json:"problem,omitempty"`
}

// QuarantineWait is how long an agent may take to confirm a quarantine.
const QuarantineWait = time.Minute

// Quarantine is what has been done to a pod.
type Quarantine struct {
	Identity
	// Quarantined is false after a release.
	Quarantined bool `json:"quarantined"`
	// Links has one for each interface.
	Links []QuarantinedLink `json:"links"`
}

// QuarantinedLink is an interface of such a pod.
type QuarantinedLink struct {
	Interface string `json:"interface"`
	// Down means that its physical function holds its link down. Else Note may say why not.
	Down bool   `json:"down"`
	Note string `json:"note,omitempty"`
}
