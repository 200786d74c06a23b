package pod

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// maxEarly bounds the requests that wait for a listener. One more is refused at once.
const maxEarly = 64

// StartExpecting has the kernel's CM listen ahead of the program, as it would refuse an early request itself.
func (h host) StartExpecting(owner cep.Owner, service mad.ServiceID) {
	if h.pod.kernel.active {
		h.pod.kernel.bridge.Listeners.ListenAhead(owner, service)
	}
}

func (h host) StopExpecting(service mad.ServiceID) { h.pod.kernel.bridge.Listeners.Review(service) }

// isEarly reports a request for a port that a librdmacm program may be about to listen on.
func (p *Pod) isEarly(d *cep.Datagram) bool {
	return isRequest(d.MAD.Attr()) && len(p.early) < maxEarly && p.ids.ExpectsListener(d.MAD.ServiceID())
}

func (p *Pod) holdEarly(d *cep.Datagram) {
	p.early = append(p.early, *d)
	p.arm(releaseEarlyTimer, bridge.ListenGrace)
}

// releaseEarly passes on the requests whose listener has come or will not, or all of them.
func (p *Pod) releaseEarly(all bool) {
	var still []cep.Datagram
	for i := range p.early {
		if d := &p.early[i]; all || !p.ids.ExpectsListener(d.MAD.ServiceID()) {
			p.cm.Receive(d)
		} else {
			still = append(still, *d)
		}
	}
	p.early = still
	if len(still) == 0 {
		p.timers[releaseEarlyTimer] = cep.Never
	}
}
