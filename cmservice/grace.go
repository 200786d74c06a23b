package cmservice

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Some programs, perftest among them, close a listener, tell the peer to go on,
// and listen on the same port again. With the kernel they win that race; a few
// trips to the agent can lose it. So a REQ for a port that a running librdmacm
// program has given up waits a moment for the listener before it is refused.

const maxEarly = 64

// holdEarly reports whether it has taken a message for itself.
func (p *pod) holdEarly(d *cep.Datagram) bool {
	if d.MAD.Attr() != mad.AttrREQ || len(p.early) >= maxEarly || !p.ids.MayListenAgain(d.MAD.ServiceID()) {
		return false
	}
	if p.early = append(p.early, *d); len(p.early) == 1 {
		p.agent.after(kernelcm.ListenGrace, func() { p.releaseEarly(true) })
	}
	return true
}

// releaseEarly passes on the requests whose listener has come, or all of them.
func (p *pod) releaseEarly(all bool) {
	p.early = slices.DeleteFunc(p.early, func(d cep.Datagram) bool {
		due := all || !p.ids.MayListenAgain(d.MAD.ServiceID())
		if due {
			p.touch().Receive(&d)
		}
		return due
	})
}
