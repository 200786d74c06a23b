package view

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// The headers of the rows below.
var (
	PodHeader      = Row{"POD", "INTERFACE", "DEVICE", "PKEY", "ADDRESSES", "TRANSPORT", "MODE", "OTHER-PEERS", "ENDPOINTS", "LINK"}
	ListenerHeader = Row{"POD", "STATE", "SERVICE", "ADDRESS", "PENDING", "CM", "PROCESS"}
	ConnHeader     = Row{"ID", "POD", "STATE", "PKEY", "LOCAL", "REMOTE", "QPN", "REMOTE-QPN", "REMOTE-ID", "CM"}
	QPHeader       = Row{"POD", "INTERFACE", "DEVICE", "QPN", "REMOTE-QPN", "TYPE", "STATE", "CONNECTION", "REMOTE", "PROCESS", "PEER-POD"}
	FailureHeader  = Row{"TIME", "POD", "PEER", "ID", "CM", "WHY"}
	StatsHeader    = Row{"POD", "INTERFACE", "COUNTER", "SENT", "RECEIVED"}
)

func hex24[T mad.QPN | mad.PSN](n T) string { return fmt.Sprintf("0x%06x", uint32(n)) }

func number(n uint64) string { return strconv.FormatUint(n, 10) }

func processName(p nodeapi.Process) string {
	if !p.IsKnown() {
		return ""
	}
	return p.String()
}

// PodRows has one for each interface.
func PodRows(p *nodeapi.Pod) (rows []Row) {
	for _, s := range p.Scopes {
		link := "down"
		if s.Up {
			link = "up"
		}
		link = cmp.Or(s.Problem, link)
		if p.Quarantined {
			link = "QUARANTINED, " + link
		}
		rows = append(rows, Row{p.String(), s.Interface, s.RDMADevice, s.PKey.String(), addressesOf(&s), s.Transport, s.WireMode, string(s.OtherPeers),
			strconv.Itoa(p.Endpoints), link})
	}
	return rows
}

func addressesOf(s *nodeapi.Scope) string {
	var all []string
	for _, a := range s.Addresses {
		if !a.IP.IsLinkLocalUnicast() {
			all = append(all, cmp.Or(a.IP, a.GID.IP()).String())
		}
	}
	return strings.Join(all, ",")
}

// ListenerRow goes under ListenerHeader.
func ListenerRow(l *nodeapi.Listener) Row {
	var cms []string
	for _, name := range l.CMs {
		cms = append(cms, string(name))
	}
	return Row{l.String(), l.State.String(), l.Service, l.Address, fmt.Sprintf("%d/%d", l.Pending, l.Backlog), strings.Join(cms, ","), processName(l.Process)}
}

// ConnRow goes under ConnHeader.
func ConnRow(c *nodeapi.Conn) Row {
	return Row{c.ID, c.String(), c.State.String(), c.PKey.String(), c.Local, c.Remote, hex24(c.LocalQPN), hex24(c.RemoteQPN), remoteID(c), string(c.CM)}
}

func remoteID(c *nodeapi.Conn) string {
	if c.CM == nodeapi.Kernel {
		return "unknown"
	}
	return nodeapi.ConnID(c.RemoteCommID)
}

// QPRow goes under QPHeader.
func QPRow(qp *nodeapi.QP) Row {
	var remoteQPN string
	if qp.RemoteQPN != 0 {
		remoteQPN = hex24(qp.RemoteQPN)
	}
	return Row{qp.String(), qp.Interface, qp.RDMADevice, hex24(qp.QPN), remoteQPN, qp.Type, string(qp.State), qp.Conn, qp.Remote, processName(qp.Process), qp.PeerPod}
}

// NoFailures follows an empty answer of why.
const NoFailures = "no failure is known"

// FailureRow goes under FailureHeader.
func FailureRow(f *nodeapi.Failure) Row {
	return Row{Clock(f.Time), f.String(), Peer(f), f.ID, string(f.CM), Reason(f)}
}

// Peer has its pod too, if that is known.
func Peer(f *nodeapi.Failure) string { return peerName(f.Peer, f.PeerPod) }

func peerName(address, pod string) string {
	if pod == "" {
		return address
	}
	return fmt.Sprintf("%s (%s)", pod, address)
}

// Reason says how often, too.
func Reason(f *nodeapi.Failure) string {
	if f.Count > 1 {
		return fmt.Sprintf("%s (%d times)", f.Reason, f.Count)
	}
	return f.Reason
}

// Clock is a time of day. It adds the date unless that is today's.
func Clock(t time.Time) string {
	t = t.Local()
	if t.Format(time.DateOnly) != time.Now().Format(time.DateOnly) {
		return t.Format("2006-01-02T15:04:05")
	}
	return t.Format(time.TimeOnly)
}

// StatsRows leaves out the counters that are zero, but for a device's bytes.
func StatsRows(s *nodeapi.Stats) (rows []Row) {
	owner := cmp.Or(s.String(), "(node)")
	add := func(name string, sent, received uint64) {
		if sent+received > 0 {
			rows = append(rows, Row{owner, s.Interface, name, number(sent), number(received)})
		}
	}
	for _, kind := range slices.Sorted(maps.Keys(s.Sent)) {
		add(kind, s.Sent[kind], s.Received[kind])
	}
	add("again", s.Retries, s.Duplicates)
	for _, reason := range slices.Sorted(maps.Keys(s.Drops)) {
		add("dropped: "+reason, 0, s.Drops[reason])
	}
	if s.Traffic != nil {
		rows = append(rows, trafficRows(owner, s.Interface, s.Traffic)...)
	}
	for i := range s.SharedDevices {
		device := &s.SharedDevices[i]
		rows = append(rows, trafficRows("(shared)", fmt.Sprintf("%s/%d", device.RDMADevice, device.Port), device)...)
	}
	return rows
}

// trafficLines put each counter under SENT or RECEIVED, by the way that the packets it counts went.
var trafficLines = []struct {
	name           string
	sent, received nodeapi.Counter
}{
	{"bytes", nodeapi.SentBytes, nodeapi.ReceivedBytes},
	{"packets", nodeapi.SentPackets, nodeapi.ReceivedPackets},
	{name: "retransmissions", sent: nodeapi.Retransmissions},
	{name: "retries_exceeded", sent: nodeapi.RetriesExceeded},
	{name: "sequence_errors", received: nodeapi.SequenceErrors},
	{name: "out_of_sequence", received: nodeapi.OutOfSequence},
	{"rnr", nodeapi.RNRSent, nodeapi.RNRReceived},
	{name: "congestion_marks", received: nodeapi.CongestionMarks},
	{name: "congestion_notices", received: nodeapi.CongestionNotices},
}

func trafficRows(owner, place string, t *nodeapi.Traffic) (rows []Row) {
	cell := func(counter nodeapi.Counter) string {
		if n, has := t.Counts[counter]; has {
			return number(n)
		}
		return ""
	}
	for _, line := range trafficLines {
		_, has := t.Counts[line.sent]
		if t.Counts[line.sent]+t.Counts[line.received] > 0 || has && line.sent == nodeapi.SentBytes {
			rows = append(rows, Row{owner, place, line.name, cell(line.sent), cell(line.received)})
		}
	}
	if t.DEVX {
		rows = append(rows, Row{owner, place, "errors", "", devxErrors})
	} else if len(t.Counts) > 0 && !t.Counts.HasAny(nodeapi.ErrorCounters) {
		rows = append(rows, Row{owner, place, "errors", "", "not known: the driver of " + t.RDMADevice + " does not count them"})
	}
	switch {
	case t.Problem != "":
		rows = append(rows, Row{owner, place, "traffic", "", "not read just now: " + t.Problem})
	case len(t.Counts) > 0:
	case t.Shared:
		rows = append(rows, Row{owner, place, "traffic", "", "not known: " + t.RDMADevice + " is shared, and the kernel does not count by pod"})
	default:
		rows = append(rows, Row{owner, place, "traffic", "", "not known: the driver of " + t.RDMADevice + " has none of the counters"})
	}
	return rows
}

// FindingRows has a second for the fix, if there is one.
func FindingRows(f *nodeapi.Finding) []Row {
	rows := []Row{{string(f.Level), f.Check, f.Detail}}
	if f.Fix != "" {
		rows = append(rows, Row{" ", " ", "fix: " + f.Fix})
	}
	return rows
}
