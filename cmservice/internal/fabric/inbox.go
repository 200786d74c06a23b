package fabric

import (
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
)

// maxQueued bounds the MADs that wait for one pod, about what a socket of its own would hold.
const maxQueued = 4096

// Poller is a pod's event loop.
type Poller interface {
	// Watch calls ready on the pod's goroutine whenever fd is readable, until Unwatch.
	Watch(fd int, ready func()) error
	Unwatch(fd int)
	// Mute stops the calls for fd, and Wake has the pod look at its inbox. Any goroutine may call these two.
	Mute(fd int)
	Wake()
}

// Arrival is a MAD for a scope. Its LocalGID is set.
type Arrival struct {
	Port cep.PortID
	gsi.Datagram
}

// Mail is what has come for a pod.
type Mail struct {
	Arrivals []Arrival
	// Dropped counts the MADs that found the inbox full.
	Dropped map[cep.PortID]int
	// Broken has why a scope's port can no longer be read.
	Broken map[cep.PortID]error
}

// Inbox is the bounded queue between the ports and one pod.
type Inbox struct {
	// IDs is the pod's to keep up to date.
	IDs    IDSet
	poller Poller

	mu   sync.Mutex
	mail Mail
	// spare is the buffer that the last Take returned.
	spare []Arrival
}

// NewInbox makes an empty one.
func NewInbox(poller Poller) *Inbox { return &Inbox{poller: poller} }

// Take empties the inbox. The mail is valid until the next call.
func (in *Inbox) Take() Mail {
	in.mu.Lock()
	defer in.mu.Unlock()
	mail := in.mail
	in.mail = Mail{Arrivals: in.spare[:0]}
	in.spare = nil
	if cap(mail.Arrivals) <= 2*gsi.Batch {
		in.spare = mail.Arrivals
	}
	return mail
}

// put reports whether the inbox was empty.
func (in *Inbox) put(port cep.PortID, d *gsi.Datagram) (first bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.mail.Arrivals) < maxQueued {
		in.mail.Arrivals = append(in.mail.Arrivals, Arrival{port, *d})
		return len(in.mail.Arrivals) == 1
	}
	if in.mail.Dropped == nil {
		in.mail.Dropped = map[cep.PortID]int{}
	}
	in.mail.Dropped[port]++
	return false
}

func (in *Inbox) putFailure(port cep.PortID, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.mail.Broken == nil {
		in.mail.Broken = map[cep.PortID]error{}
	}
	in.mail.Broken[port] = err
	in.poller.Wake()
}
