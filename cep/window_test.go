package cep

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// storm has one node ask each of some silent peers many times.
func storm(t *testing.T, window, peers, each int) (*fabric, *node) {
	f, cfg := newFabric(1), DefaultConfig()
	cfg.Window = window
	asker := f.add(cfg, mad.DefaultPKey)
	for range peers {
		f.add(cfg, mad.DefaultPKey)
	}
	for i := range peers * each {
		h, _ := asker.m.Create(1, cm.Options{})
		request, _ := asker.m.Prepare(asker.pathTo(f.nodes[1+i%peers], 0, 0), cm.Path{}, mad.RC)
		request.ServiceID = 1 << 40
		if err := asker.m.Connect(h, request, Terms{}); err != nil {
			t.Fatal(err)
		}
	}
	return f, asker
}

func TestPeersShareWindows(t *testing.T) {
	for peers, want := range map[int]int{1: 8, 4: 32, 16: 32, 100: 100} {
		_, asker := storm(t, 8, peers, 20)
		if got := len(asker.m.Ready.Send); got != want {
			t.Errorf("with %d peers %d REQs went at once, want %d", peers, got, want)
		}
		asker.m.DestroySome(1, math.MaxInt)
		if left := fmt.Sprint(asker.m.peers.asked, asker.m.load.unanswered); left != "0 0" {
			t.Errorf("with %d peers the counts end at %s", peers, left)
		}
	}
}

func TestStormPutsEarlyRetriesOff(t *testing.T) {
	const interval = 4429185024 // the spec's, on this fabric
	for unanswered, want := range map[int]time.Duration{10: 200 * time.Millisecond, 1000: time.Second, 10_000: interval} {
		got := firstRetry(storm(t, 0, 10, unanswered/10))
		if got != want {
			t.Errorf("with %d unanswered the first retry came after %v, want %v", unanswered, got, want)
		}
	}
}

func TestOtherManagersStormPutsEarlyRetriesOff(t *testing.T) {
	f, asker := storm(t, 0, 1, 10)
	asker.m.cfg.OthersQueueTime = func() time.Duration { return time.Second }
	got, want := firstRetry(f, asker), 1010*time.Millisecond
	if got != want {
		t.Errorf("the first retry came after %v, want %v", got, want)
	}
}

// firstRetry lets time pass until a request is sent again.
func firstRetry(f *fabric, asker *node) time.Duration {
	for asker.m.Counters(1).Retries == 0 {
		f.setTime(f.deadline())
		asker.m.Expire(1)
	}
	return time.Duration(f.now)
}
