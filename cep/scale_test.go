package cep

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func TestDestroySomeTakesOnlyItsOwner(t *testing.T) {
	m := newFabric(1).add(DefaultConfig(), mad.DefaultPKey).m
	var handles []cm.Handle
	for i := range 10 {
		h, _ := m.Create(Owner(1+i%2), cm.Options{})
		handles = append(handles, h)
	}
	m.Transfer(handles[0], 2)
	owners := func() (all string) {
		for _, h := range handles {
			all += fmt.Sprint(m.OwnerOf(h))
		}
		return all
	}
	if done := m.DestroySome(2, 5); done || owners() != "2010101010" {
		t.Errorf("done is %v, and the owners are %s", done, owners())
	}
	if done := m.DestroySome(2, 5); !done || owners() != "0010101010" {
		t.Errorf("done is %v, and the owners are %s", done, owners())
	}
}

// The queue still names the slots that Shrink drops.
func TestShrinkAfterABurst(t *testing.T) {
	f, asker := storm(t, 1, 1, 5000)
	m, full := asker.m, asker.m.Footprint()
	for slot := Slot(3); slot <= 5000; slot++ {
		_ = m.Destroy(m.slots.at(slot).handle())
	}
	f.setTime(Time(time.Second))
	for m.Usage().Endpoints > 2 {
		m.Expire(1)
	}
	m.Advance()
	m.Shrink()
	if m.Slots() != 2 || m.Footprint() > full/1000 {
		t.Errorf("%d slots and %d of %d bytes are left", m.Slots(), m.Footprint(), full)
	}
	m.DestroySome(1, math.MaxInt)
	if h, _ := m.Create(1, cm.Options{}); Slot(h) > 3 {
		t.Errorf("the next endpoint got slot %d", Slot(h))
	}
}

func TestSendQueuedIgnoresTheWindow(t *testing.T) {
	_, asker := storm(t, 2, 2, 10)
	m := asker.m
	got := fmt.Sprint(m.SendQueued(2, 10), m.SendQueued(1, 10), m.SendQueued(1, 10), m.SendQueued(1, 10), len(m.Ready.Send))
	if got != "0 10 6 0 20" {
		t.Errorf("sent %s", got)
	}
}

func TestWatchFollowsMigration(t *testing.T) {
	for _, then := range []string{"deliver", "restart a"} {
		s := started("listen b1; connect a1->b alt=1; accept b2; accept a1; migrated a1; " + then + "; advance 6s")
		a, h := s.endpoint("a1")
		a.m.Watch(5*time.Second, 20*time.Second)
		info, _ := a.m.Info(h)
		if probes := a.m.Ready.Send; len(probes) != 1 || probes[0].Path != info.Primary.Path {
			t.Fatalf("%s: the probes are %+v, and the path is %+v", then, probes, info.Primary.Path)
		}
		// Only the new path answers.
		s.script("deliver; advance 15s")
		a.m.Watch(5*time.Second, 20*time.Second)
		if info, _ := a.m.Info(h); info.State != cm.Established {
			t.Errorf("%s: the connection is in %v", then, info.State)
		}
	}
}
