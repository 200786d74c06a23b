package bridge

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func (p *pod) listen(port uint16) cm.Handle {
	h := Must(p.cm.Create(owner, cm.Options{}))(p.t)
	p.do(p.cm.Listen(h, cm.Listening{ServiceID: mad.SpaceTCP.Service(port)}))
	if len(p.ops) > 0 {
		p.report(kernelcm.Report{Kind: kernelcm.Created, Key: p.ops[0].Key, ID: kernelcm.ID(port)})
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
	p.Listeners.ClientClosed()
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
			p.expectsListener = false
			p.Listeners.ClientClosed()
			p.settle()
		},
	} {
		p := newPod(t, true)
		p.expectsListener = true
		p.do(p.cm.Destroy(p.listen(7)))
		p.wait(listenLinger / 2)
		Equal(t, "at first", p.took(), "listen")
		end(p)
		Equal(t, name, p.took(), "destroy")
	}
}

func TestARestoredListenerThatNobodyHasEnds(t *testing.T) {
	p := newPod(t, true)
	p.expectsListener = true
	p.do(p.cm.Destroy(p.listen(7)))
	p.restart()
	p.wait(0)
	Equal(t, "the work", p.took(), "destroy")
}

// listenAhead is a program's bind, up to the kernel's answer.
func (p *pod) listenAhead(port uint16) {
	p.expectsListener = true
	p.Listeners.ListenAhead(owner, mad.SpaceTCP.Service(port))
	p.settle()
	Equal(p.t, "whether the bind waits for the kernel", p.Listeners.Starting(owner), true)
	p.report(kernelcm.Report{Kind: kernelcm.Created, Key: p.ops[0].Key, ID: kernelcm.ID(port)})
	Equal(p.t, "whether it still waits", p.Listeners.Starting(owner), false)
	Equal(p.t, "the work for a bind", p.took(), "listen")
}

func TestAListenerMadeAheadServesTheProgram(t *testing.T) {
	p := newPod(t, true)
	p.listenAhead(local.Port())
	p.report(p.requestReport(5))
	Equal(t, "the work for an early request", p.took(), "")

	// A review comes between the program's listen and the end of that turn.
	h := Must(p.cm.Create(owner, cm.Options{}))(t)
	OK(t, p.cm.Listen(h, cm.Listening{ServiceID: mad.SpaceTCP.Service(local.Port())}))
	p.expectsListener = false
	p.Listeners.Review(mad.SpaceTCP.Service(local.Port()))
	p.wait(offerInterval)
	Equal(t, "once the program listens", p.took(), "<"+cm.EventRequest.String()+">")
	p.wait(listenLinger)
	Equal(t, "later", p.Listeners.Hears(mad.SpaceTCP.Service(local.Port())), true)
}

func TestAListenerMadeAheadEnds(t *testing.T) {
	for name, end := range map[string]func(*pod){
		"in time": func(p *pod) { p.wait(listenLinger) },
		"for a dial": func(p *pod) {
			p.expectsListener = false
			p.Listeners.Review(mad.SpaceTCP.Service(7))
			p.settle()
		},
	} {
		p := newPod(t, true)
		p.listenAhead(7)
		end(p)
		Equal(t, name, p.took(), "destroy")
		Equal(t, "the services left", len(p.Listeners.services)+len(p.Listeners.putOff), 0)
	}
}

func TestABindGoesOnIfTheKernelRefusesToListen(t *testing.T) {
	p := newPod(t, true)
	p.expectsListener = true
	p.Listeners.ListenAhead(owner, mad.SpaceTCP.Service(7))
	p.settle()
	p.report(kernelcm.Report{Kind: kernelcm.Failed, Key: p.ops[0].Key, Err: unix.EADDRINUSE})
	Equal(t, "whether the bind still waits", p.Listeners.Starting(owner), false)
	p.wait(listenLinger)
	Equal(t, "the work", p.took(), "listen, destroy")
}

func TestListenersMadeAheadAreRationed(t *testing.T) {
	p := newPod(t, true)
	p.expectsListener = true
	for second := range uint16(2) {
		for port := range uint16(100) {
			if isBurst := p.Listeners.CountBind(); !isBurst {
				p.Listeners.ListenAhead(owner, mad.SpaceTCP.Service(1+100*second+port))
			}
		}
		p.wait(time.Second)
		Equal(t, "the listeners of a second", strings.Count(p.took(), "listen"), maxAheadPerSecond)
	}
}
