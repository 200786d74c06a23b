package bpf

import (
	"encoding/binary"
	"errors"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Want is what a call has asked for.
type Want = GateWant

// The wants. src/maps.h has their meanings, and the outcomes'.
const (
	WantConnection    = GateWantWANT_CONNECTION
	WantAddressHandle = GateWantWANT_ADDRESS_HANDLE
	WantDatagramQP    = GateWantWANT_DATAGRAM_QP
	WantSending       = GateWantWANT_SENDING
	WantDEVX          = GateWantWANT_DEVX
	WantGroup         = GateWantWANT_GROUP
)

// Outcome is what has become of a call that the gate does not allow.
type Outcome = GateOutcome

// The outcomes.
const (
	Refused   = GateOutcomeOUTCOME_REFUSED
	Killed    = GateOutcomeOUTCOME_KILLED
	Overtaken = GateOutcomeOUTCOME_OVERTAKEN
	KernelQP  = GateOutcomeOUTCOME_KERNEL_QP
)

// Report is one such call.
type Report struct {
	Pod     PodID
	Process nodeapi.Process
	Want    Want
	Outcome Outcome
	// Target has only its device, unless the call named a peer.
	Target
	// RemoteQPN is over mad.MaxQPN, or zero, unless it named a QP.
	RemoteQPN mad.QPN
}

// Reports reads the ring. Those that came while no agent ran are still in it.
type Reports struct{ ring *ringbuf.Reader }

// OpenReports must be the only reader.
func (m *Maps) OpenReports() (*Reports, error) {
	ring, err := ringbuf.NewReader(m.byName[GateMapReports])
	return &Reports{ring}, err
}

// Next waits for one. It fails after Close.
func (r *Reports) Next() (Report, error) {
	record, err := r.ring.Read()
	if err != nil {
		return Report{}, err
	}
	var raw GateReport
	_, err = binary.Decode(record.RawSample, binary.NativeEndian, &raw)
	return Report{Pod: PodID(raw.Pod), Want: raw.Claim.Want, Outcome: raw.Outcome,
		Process: decodeProcess(&raw.Process),
		Target:  decodeTarget(&raw.Claim.To), RemoteQPN: mad.QPN(raw.Claim.RemoteQpn)}, err
}

func decodeProcess(p *GateProcess) nodeapi.Process {
	return nodeapi.Process{PID: int32(p.Pid), UID: p.Uid, Command: unix.ByteSliceToString(p.Command[:])}
}

// Close ends a Next that waits.
func (r *Reports) Close() { _ = r.ring.Close() }

// Unreported counts, by outcome, the calls that were over their pod's share of the ring.
type Unreported [GateOutcomeOUTCOMES]uint32

// Tally is what a pod has done that is not in the ring.
type Tally struct {
	Unreported Unreported
	// HasCounts means that TakeCounts has something. Uncounted are the calls for which there was no room.
	HasCounts bool
	Uncounted uint32
}

// TakeTallies has those since the last call, and gives each pod a new share of the ring.
func (m *Maps) TakeTallies() (map[PodID]Tally, error) {
	tallies := m.byName[GateMapTallies]
	var pods []PodID
	if err := each(tallies, func(id *PodID, _ *GateTally) { pods = append(pods, *id) }); err != nil {
		return nil, err
	}
	all := map[PodID]Tally{}
	for _, id := range pods {
		var tally GateTally
		err := tallies.LookupAndDelete(&id, &tally)
		if err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			return all, err
		}
		all[id] = Tally{Unreported: tally.Unreported, HasCounts: tally.Counted > 0, Uncounted: tally.Uncounted}
	}
	return all, nil
}
