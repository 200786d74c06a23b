package kernelcm

import (
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func (p *pod) listen(port uint16) cm.Handle {
	h := Must(p.cm.Create(owner, cm.Options{}))(p.t)
	p.do(p.cm.Listen(h, cm.Listening{ServiceID: mad.SpaceTCP.Service(port)}))
	if len(p.ops) > 0 {
		p.report(Report{Kind: Created, Key: p.ops[0].Key, ID: ID(port)})
	}
	return h
}

func TestSettledListenersAreNotReviewed(t *testing.T) {
	p := newPod(t, true)
	for port := range uint16(100) {
		p.listen(1 + port)
		Equal(t, "the work", p.took(), "listen")
	}
	p.keeperQuestions = 0
	p.wait(listenLinger)
	p.ClientClosed()
	Equal(t, "the listeners looked at", p.keeperQuestions, 0)
}

func TestAListenerWaitsForABusyDriver(t *testing.T) {
	p := newPod(t, true)
	p.busy = true
	p.listen(7)
	p.wait(listenRetry)
	Equal(t, "while busy", p.took(), "")
	p.busy = false
	p.wait(listenRetry)
	Equal(t, "afterwards", p.took(), "listen")
}

func TestALingeringListenerEnds(t *testing.T) {
	for name, end := range map[string]func(*pod){
		"in time": func(p *pod) { p.wait(listenLinger) },
		"with its program": func(p *pod) {
			p.mayListenAgain = false
			p.ClientClosed()
			p.settle()
		},
	} {
		p := newPod(t, true)
		p.mayListenAgain = true
		p.do(p.cm.Destroy(p.listen(7)))
		p.wait(listenLinger / 2)
		Equal(t, "at first", p.took(), "listen")
		end(p)
		Equal(t, name, p.took(), "destroy")
	}
}

func TestARestoredListenerThatNobodyHasEnds(t *testing.T) {
	p := newPod(t, true)
	p.mayListenAgain = true
	p.do(p.cm.Destroy(p.listen(7)))
	p.restart()
	p.wait(0)
	Equal(t, "the work", p.took(), "destroy")
}
