// Package gsi moves MADs through the general services interface, QP 1. It has
// the two transports, the datagram pool, and what it takes to describe a pod's
// port and to find a path from it. It knows nothing of connections.
package gsi

import "github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"

// Transport is how MADs reach the wire.
type Transport string

// The transports.
const (
	// Umad is an RDMA device's real QP 1, through /dev/infiniband/umadN.
	Umad Transport = "umad"
	// UDP is RoCEv2 from a socket, and needs no RDMA device.
	UDP Transport = "udp"
)

// Fault says what is wrong with a datagram that arrived.
type Fault uint8

// The faults.
const (
	NoFault Fault = iota
	Malformed
	NotQP1
)

// Datagram is a MAD and its way, seen from this end.
type Datagram struct {
	// LocalGID is set by udp; umad gives GIDIndex, if Global.
	LocalGID, RemoteGID        mad.GID
	FlowLabel                  uint32
	RemoteLID                  mad.LID
	PKeyIndex                  uint16
	GIDIndex                   uint8
	SL, TrafficClass, HopLimit uint8
	Global                     bool
	Fault                      Fault
	MAD                        mad.MAD
}

// Port is QP 1 of one port or address. Only one goroutine at a time may use it, except
// that any may Send on a port from OpenUmad.
type Port interface {
	// Fd polls readable when Receive has something.
	Fd() int
	// Receive fills batch with what has arrived, without waiting.
	Receive(batch []Datagram) (int, error)
	// Send never waits. It returns the datagrams to their pool, and reports how
	// many the kernel refused.
	Send(batch []*Datagram) (failed int)
	// Standard reports whether the port has the standard class version. It
	// always has the private one.
	Standard() bool
	// Close releases the port.
	Close()
}

// Batch is the most datagrams that one system call moves.
const Batch = 64

// Screen deals with a MAD that is not a CM message. If ok is false, the caller
// drops it, after sending the reply if there is one: ClassPortInfo, or an error.
func Screen(msg *mad.MAD, responseTime mad.Timeout) (reply *mad.MAD, ok bool) {
	h := msg.Header()
	known := h.Version == mad.VersionStandard || h.Version == mad.VersionPrivate
	switch {
	case h.BaseVersion != 1 || h.Class != mad.ClassCM:
		return nil, false
	case h.Method == mad.MethodSend:
		return nil, known
	case h.Method != mad.MethodGet && h.Method != mad.MethodSet:
		// Answering an answer could go on for ever.
		return nil, false
	}
	reply = new(mad.MAD)
	switch {
	case !known:
		h.Status = mad.StatusBadVersion
	case h.Method != mad.MethodGet || h.Attr != mad.AttrClassPortInfo:
		h.Status = mad.StatusBadMethodOrAttr
	default:
		h.Status = 0
		(&mad.ClassPortInfo{BaseVersion: 1, ClassVersion: h.Version, ResponseTime: responseTime,
			CapabilityMask: mad.CapReliableConnection | mad.CapUnreliableConnection | mad.CapSIDR}).Encode(reply)
	}
	h.Method = mad.MethodGetResp
	reply.SetHeader(h)
	return reply, false
}
