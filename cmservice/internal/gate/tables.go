package gate

import (
	"errors"
	"maps"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/subnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// tables are the enforcer's part of a pod's tables in the kernel. Where the gate cannot load, they do without.
type tables struct {
	// kernel is nil until the gate has loaded.
	kernel *bpf.Pod
	// open is what the kernel has. It is nil until it has been read.
	open map[bpf.OpenRange]access.Peer
	// isCut means that the last ranges did not all fit.
	isCut bool
	// adopted stands in for the kernel's table of named peers while there is none.
	adopted map[bpf.Named]access.Peer
}

func (t *tables) readOpen() (err error) {
	if t.open == nil && t.kernel != nil {
		t.open, err = t.kernel.OpenRanges()
	}
	if err != nil {
		t.open = nil
	}
	return err
}

// write changes only what differs. A peer that both the old and the new ranges allow is open all the while, and one that neither allows never is.
// It goes on after an error, so that what is to close does.
func (t *tables) write(entry *bpf.Entry, ranges map[bpf.OpenRange]access.Peer) error {
	failure := t.readOpen()
	if failure != nil {
		return errors.Join(failure, t.kernel.SetEntry(entry))
	}
	for r, peer := range ranges {
		known, isOpen := t.open[r]
		if isOpen && known == peer {
			continue
		}
		if err := t.kernel.OpenTo(r, peer); err != nil {
			failure = err
			continue
		}
		t.open[r] = peer
	}
	failure = errors.Join(failure, t.kernel.SetEntry(entry))
	for r := range t.open {
		if _, isWanted := ranges[r]; isWanted {
			continue
		}
		if err := t.kernel.CloseTo(r); err != nil {
			failure = err
			continue
		}
		delete(t.open, r)
	}
	return failure
}

// peersOf has the InfiniBand peers that an earlier agent has found for an interface.
func (t *tables) peersOf(n *nic) (all []subnet.Entry) {
	_ = t.readOpen() // without them, the peers are looked for anew
	for r, peer := range t.open {
		isPeer := r.Device == n.device() && r.Port == n.Link.PortNum && !r.GID.IsZero() && !n.IsOwn(r.GID)
		if !isPeer {
			continue
		}
		plain := r
		plain.GID = mad.GID{}
		_, isPlainOpen := t.open[plain]
		all = append(all, subnet.Entry{Peer: peer, LID: r.LID, NeedsGID: !isPlainOpen})
	}
	return all
}

// readNamed reports whether it has all that the pod has named.
func (t *tables) readNamed() (named map[bpf.Named]access.Peer, isWhole bool) {
	named = map[bpf.Named]access.Peer{}
	maps.Copy(named, t.adopted)
	if t.kernel == nil {
		return named, false
	}
	stored, err := t.kernel.NamedPeers()
	maps.Copy(named, stored)
	return named, err == nil && len(stored) < bpf.MaxNamed
}

func (t *tables) addNamed(n bpf.Named, peer access.Peer) {
	if t.kernel != nil {
		_ = t.kernel.AddNamed(n, peer) // readNamed sees that the table is full
		return
	}
	if t.adopted == nil {
		t.adopted = map[bpf.Named]access.Peer{}
	}
	if len(t.adopted) < bpf.MaxNamed {
		t.adopted[n] = peer
	}
}

func (t *tables) forgetNamed(n bpf.Named) {
	delete(t.adopted, n)
	if t.kernel != nil {
		_ = t.kernel.ForgetNamed(n) // one that stays costs only a needless sweep
	}
}

func (t *tables) forgetEndedProcesses() {
	named, _ := t.readNamed()
	for n := range named {
		if n.DatagramPID != 0 && errors.Is(unix.Kill(int(n.DatagramPID), 0), unix.ESRCH) {
			t.forgetNamed(n)
		}
	}
}

func (t *tables) madeNamespaces() ([]netns.ID, error) {
	if t.kernel == nil {
		return nil, nil
	}
	return t.kernel.MadeNamespaces()
}
