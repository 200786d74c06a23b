package worker

import (
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestEventJustBeforeASleepEndsIt(t *testing.T) {
	p := harness.Must(newPoller())(t)
	defer p.close()
	// The kernel treats the first such event unlike the later ones.
	for round := range 3 {
		p.Wake()
		woken := make(chan int, 1)
		go func() {
			ready := p.sleep(forever)
			p.dispatch(ready)
			woken <- len(ready)
		}()
		select {
		case count := <-woken:
			harness.Equal(t, "the events", count, 1)
		case <-harness.Context(t).Done():
			t.Fatalf("sleep %d missed its event", round)
		}
	}
}
