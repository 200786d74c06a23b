package access

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

// Destination is where a QP or an address handle leads, as a program tells the kernel.
type Destination struct {
	// Device and Port are the pod's own.
	Device rdmadev.Index
	Port   uint8
	// LID is zero on RoCE, and GID on InfiniBand without a global route header.
	LID mad.LID
	GID mad.GID
}

// String is the GID, if there is one.
func (d Destination) String() string {
	if d.GID.IsZero() {
		return nodeapi.LIDName(d.LID)
	}
	return d.GID.String()
}

// DestinationOf is where a program leads a QP to which it gives a route.
func DestinationOf(link *gsi.Link, route *cm.Route) Destination {
	d := Destination{Device: rdmadev.Index(link.DeviceIndex), Port: route.PortNum}
	if !link.Ethernet {
		d.LID = route.RemoteLID
	}
	if link.Ethernet || route.Global {
		d.GID = route.RemoteGID
	}
	return d
}

// DestinationsOf has each way to name the end of a route. Where a LID is enough, a program may add the GID.
func DestinationsOf(link *gsi.Link, route *cm.Route) []Destination {
	plain := DestinationOf(link, route)
	global := plain
	global.GID = route.RemoteGID
	if plain == global {
		return []Destination{plain}
	}
	return []Destination{plain, global}
}

// AlternatePath stands in for a QP's number where a QP is given a second path, to the QP that it already has.
const AlternatePath = mad.MaxQPN + 2

// RemoteQP is what a connected QP sends to.
type RemoteQP struct {
	Destination
	QPN mad.QPN
}

// Approval opens the gate for one connection, or closes it again. Several connections can have one remote QP, so they are counted.
type Approval struct {
	RemoteQP
	IsWithdrawn bool
}

// DatagramApproval opens the gate for address handles to the peer of a SIDR query, or to a multicast group.
// Nothing says when a program is done with those, so it lasts for as long as policy allows its Admission.
type DatagramApproval struct {
	Destination
	Admission cep.Admission
}

// Refusal is a call that the gate has refused, or a QP that it has stopped.
type Refusal struct {
	Port    cep.PortID
	Process nodeapi.Process
	// Peer is empty if the call named none.
	Peer string
	// What says what the process did, and what became of it. Rule says why.
	What, Rule string
	// Count, unless zero, says that this stands for so many, whose process and peer are not known.
	Count int
	// IsStop means that a QP was stopped which had been allowed.
	IsStop bool
}
