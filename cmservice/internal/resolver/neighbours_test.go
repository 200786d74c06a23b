package resolver

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// fakeTable follows net/core/neighbour.c at its defaults: an entry is incomplete until
// the answer comes, and fails after three seconds. Only the live address answers.
type fakeTable struct {
	live    netip.Addr
	latency time.Duration
	asked   map[netip.Addr]time.Time
	most    int
}

func (f *fakeTable) Get(hop gsi.Hop) (entryState, net.HardwareAddr) {
	switch asked, ok := f.asked[hop.Next]; {
	case !ok:
	case hop.Next == f.live && time.Since(asked) >= f.latency:
		return valid, net.HardwareAddr{1}
	case time.Since(asked) < 3*time.Second:
		return incomplete, nil
	}
	delete(f.asked, hop.Next)
	return absent, nil
}

func (f *fakeTable) Ask(hop gsi.Hop) error {
	f.asked[hop.Next] = time.Now()
	f.most = max(f.most, len(f.asked))
	return nil
}

func (f *fakeTable) Delete(hop gsi.Hop) { delete(f.asked, hop.Next) }
func (*fakeTable) Close()               {}

// The clock is synctest's, so the times are exact.
func TestDeadAddressesDoNotOutlastALiveOnesTimeout(t *testing.T) {
	for latency, within := range map[time.Duration]time.Duration{time.Millisecond: 300 * time.Millisecond, 180 * time.Millisecond: 1500 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			const dead, timeout = 640, 2 * time.Second
			address := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}) }
			table := &fakeTable{live: address(dead), latency: latency, asked: map[netip.Addr]time.Time{}}
			var running sync.WaitGroup
			n := newNeighbours(t.Context(), &running, func() (neighbourTable, error) { return table, nil })
			began, answers := time.Now(), 0
			for i := range dead + 1 {
				n.find(gsi.Hop{Next: address(i)}, began.Add(timeout), func(_ net.HardwareAddr, err error) {
					answers++
					took := time.Since(began)
					if i == dead && (err != nil || took > within) {
						t.Errorf("the live address took %v: %v", took, err)
					}
					if i < dead && (!errors.Is(err, unix.ETIMEDOUT) || took < timeout || took > timeout+longestPause) {
						t.Errorf("a dead address took %v: %v", took, err)
					}
				})
			}
			running.Wait()
			Equal(t, "the answers", answers, dead+1)
			Equal(t, "the entries stay bounded, but for the live one", table.most <= maxAsking+1, true)
		})
	}
}
