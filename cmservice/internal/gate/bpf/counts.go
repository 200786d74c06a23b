package bpf

import (
	"errors"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

// MaxCounts bounds the different targets that a pod can name between two calls of TakeCounts.
const MaxCounts = int(GateLimitMAX_COUNTS)

// Count is of a pod's calls that have named one target.
type Count struct {
	Target
	Want      Want
	IsRefused bool
	Calls     uint64
	// Process made the last of them.
	Process     nodeapi.Process
	First, Last time.Time
}

// TakeCounts has those since the last call, also of an earlier agent. If there are any, it takes milliseconds.
func (p *Pod) TakeCounts() ([]Count, error) {
	var first GateCountKey
	if err := p.counts.NextKey(nil, &first); errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil, nil
	}
	empty, err := ebpf.NewMap(p.maps.spec.Maps[GateMapCounts].InnerMap)
	if err != nil {
		return nil, err
	}
	// This returns only when no program has the old table any more.
	if err := p.maps.byName[GateMapCounts].Put(&p.id, empty); err != nil {
		return nil, errors.Join(err, empty.Close())
	}
	old := p.counts
	defer old.Close()
	p.counts = empty

	booted := bootTime()
	var all []Count
	err = each(old, func(key *GateCountKey, c *GateCount) {
		all = append(all, Count{Target: decodeTarget(&key.To), Want: Want(key.Want), IsRefused: key.IsRefused, Calls: c.Calls,
			Process: decodeProcess(&c.Process), First: booted.Add(time.Duration(c.FirstNanoseconds)), Last: booted.Add(time.Duration(c.LastNanoseconds))})
	})
	return all, err
}

// bootTime is the wall clock's reading at CLOCK_BOOTTIME's zero.
func bootTime() time.Time {
	var up unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) // every kernel that has the gate has that clock
	return time.Now().Round(0).Add(-time.Duration(up.Nano()))
}

// PeerOf is the target of a QP that no CM has connected. remote guards against an earlier QP of that number.
func (m *Maps) PeerOf(device rdmadev.Index, qpn, remote mad.QPN) (to Target, found bool) {
	var peer GateQpPeer
	err := m.byName[GateMapQpPeers].Lookup(&GateQpKey{Device: uint32(device), Qpn: uint32(qpn)}, &peer)
	// The kernel lists no remote QP for some types.
	isSame := remote == 0 || mad.QPN(peer.RemoteQpn) == remote
	return decodeTarget(&peer.To), err == nil && isSame
}

// SetPeer is for a QP that the programs have not seen get its peer. It leaves what they have seen.
func (m *Maps) SetPeer(qpn, remote mad.QPN, to Target) {
	key := GateQpKey{Device: uint32(to.Device), Qpn: uint32(qpn)}
	// Without room, qps lacks this QP's peer.
	_ = m.byName[GateMapQpPeers].Update(&key, &GateQpPeer{To: to.encode(), RemoteQpn: uint32(remote)}, ebpf.UpdateNoExist)
}
