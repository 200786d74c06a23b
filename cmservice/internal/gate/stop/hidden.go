package stop

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qpowner"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

// A program can keep a verbs file open without a descriptor for it: by a mapping, or parked in a socket.
// Its QPs are then out of reach, and end only with the processes that keep the file. RDMA netlink lists them all the same.

// The rounds of a sweep. A QP that was connected during one round, or whose program was exiting, only seems
// to be hidden. So no process is killed until a QP has been missing for several.
const (
	killMakersAfter = 3
	killHidersAfter = 5
	lastRound       = 10
	roundPause      = 100 * time.Millisecond
)

// listedQP is one as netlink has it.
type listedQP struct {
	qpowner.QP
	device rdmadev.Index
}

func (s *sweep) stopAndConfirm() error {
	var suspects []listedQP
	for round := 1; ; round++ {
		borrowing := s.stopVisible()
		listed, err := s.list()
		if err != nil {
			return fmt.Errorf("the stop cannot be confirmed: %w", cmp.Or(borrowing, err))
		}
		if round > 1 {
			// What is newer than the first round has met the gate as it is now.
			listed = slices.DeleteFunc(listed, func(qp listedQP) bool { return !isAmong(qp, suspects) })
		}
		hidden := slices.DeleteFunc(unaccounted(listed, s.Kept), func(qp listedQP) bool { return !s.Suspects(qp.Remote) })
		switch {
		case len(hidden) == 0:
			return nil
		case borrowing != nil:
			return fmt.Errorf("the agent cannot take the pod's verbs files: %w", borrowing)
		case round == lastRound:
			return fmt.Errorf("QP %#06x still runs, and no process that the agent can see has its verbs file; "+
				"check that the agent has hostPID, or delete the pod", uint32(hidden[0].Number))
		case round == killMakersAfter:
			s.killMakers(hidden)
		case round == killHidersAfter:
			s.killHiders()
		}
		suspects = listed
		if round > 1 {
			time.Sleep(roundPause)
		}
	}
}

// isAmong takes a list in the order of list.
func isAmong(qp listedQP, all []listedQP) bool {
	at, found := slices.BinarySearchFunc(all, qp, func(a, b listedQP) int {
		return cmp.Or(cmp.Compare(a.device, b.device), cmp.Compare(a.Number, b.Number))
	})
	return found && all[at].Remote == qp.Remote
}

// list has the pod's QPs that carry data, by device and number.
func (s *sweep) list() (all []listedQP, err error) {
	err = s.ns.Do(func() error {
		for _, d := range s.devices {
			qps, err := qpowner.List(d.Index)
			if err != nil {
				return err
			}
			for _, qp := range qps {
				if qpState(qp.State).carriesData() && qp.BelongsTo(s.namespaces, !d.IsOwn) {
					all = append(all, listedQP{qp, d.Index})
				}
			}
		}
		return nil
	})
	return all, err
}

// unaccounted has the listed QPs that cannot be any of those that were kept. A verbs file does not tell a QP's
// own number, so they are paired off: by process and remote QP where those agree, and then by less.
func unaccounted(listed []listedQP, kept []QP) []listedQP {
	type key struct {
		device rdmadev.Index
		remote mad.QPN
	}
	unpaired := map[key][]*QP{}
	for i := range kept {
		k := key{kept[i].Primary.Device, kept[i].RemoteQPN}
		unpaired[k] = append(unpaired[k], &kept[i])
	}
	take := func(k key, fits func(*QP) bool) bool {
		at := slices.IndexFunc(unpaired[k], fits)
		if at >= 0 {
			unpaired[k] = slices.Delete(unpaired[k], at, at+1)
		}
		return at >= 0
	}
	anyQP := func(*QP) bool { return true }

	left := slices.DeleteFunc(slices.Clone(listed), func(qp listedQP) bool {
		isMaker := func(holder nodeapi.Process) bool { return holder.PID == qp.Process.PID }
		return take(key{qp.device, qp.Remote}, func(k *QP) bool { return slices.ContainsFunc(k.Holders, isMaker) })
	})
	left = slices.DeleteFunc(left, func(qp listedQP) bool { return take(key{qp.device, qp.Remote}, anyQP) })
	return slices.DeleteFunc(left, func(qp listedQP) bool {
		if qp.ListsRemote() {
			return false
		}
		for k := range unpaired {
			if k.device == qp.device && take(k, anyQP) {
				return true
			}
		}
		return false
	})
}

func (s *sweep) killMakers(hidden []listedQP) {
	for _, qp := range hidden {
		if qp.Process.PID != 0 {
			s.kill(qp.Process)
		}
	}
}

// killHiders ends the processes that may keep a verbs file open without a descriptor.
func (s *sweep) killHiders() {
	numbers := numbersOf(s.devices)
	for _, pid := range borrow.ProcessesIn(s.namespaces) {
		isHolder := func(holder nodeapi.Process) bool { return int(holder.PID) == pid }
		hasKeptQP := slices.ContainsFunc(s.Kept, func(qp QP) bool { return slices.ContainsFunc(qp.Holders, isHolder) })
		hasStrayMapping := !hasKeptQP && borrow.MapsDevice(pid, numbers)
		if hasStrayMapping || borrow.HasParkedFiles(pid) {
			s.kill(processOf(pid))
		}
	}
}

func (s *sweep) kill(process nodeapi.Process) {
	if !slices.Contains(s.Killed, process) && borrow.Kill(int(process.PID), s.namespaces) {
		s.Killed = append(s.Killed, process)
	}
}
