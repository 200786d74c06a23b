package fabric

import (
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// portKey is a device and a port number for umad, and an interface and an address for udp.
type portKey struct {
	device  uint32
	portNum uint8
	ifIndex int
	address mad.GID
}

func (k portKey) isUDP() bool { return k.ifIndex != 0 }

// port is an open GSI port. While it has had only one member, that pod reads it
// itself, which spares each MAD a second wake-up. With another, it gets a reader.
type port struct {
	fabric *Fabric
	key    portKey
	gsi    gsi.Port
	// shared means that the reader has been started.
	shared atomic.Bool
	// broken means that a read has failed, so that the device is gone.
	broken atomic.Bool
	// stop is an eventfd that ends the reader.
	stop    int
	reading sync.WaitGroup

	// mu is held for a read too, so that no MAD reaches a scope that has left.
	mu sync.Mutex
	// scopes and members are in the directory's order.
	scopes    []*Scope
	members   []Member
	directory *Directory
}

// Pooled, so that idle pods hold no buffers.
var batches = sync.Pool{New: func() any { return new([gsi.Batch]gsi.Datagram) }}

// read moves what has arrived to the inboxes. wake is for a caller that is not their pod.
func (p *port) read(wake bool) {
	batch := batches.Get().(*[gsi.Batch]gsi.Datagram)
	defer batches.Put(batch)
	p.mu.Lock()
	defer p.mu.Unlock()
	n, err := p.gsi.Receive(batch[:])
	for i := range batch[:n] {
		p.route(&batch[i], wake)
	}
	if err != nil {
		p.broken.Store(true)
		for _, s := range p.scopes {
			s.inbox.poller.Mute(p.gsi.Fd())
			s.inbox.putFailure(s.id, err)
		}
	}
}

func (p *port) route(d *gsi.Datagram, wake bool) {
	if p.key.isUDP() {
		p.scopes[0].deliver(d, wake)
		return
	}
	concerned := p.directory.AllConcerned(d)
	for _, to := range concerned {
		p.deliver(to, d, wake)
	}
	if len(concerned) > 0 {
		return
	}
	to, found := p.directory.Find(d)
	switch {
	case found && (p.members[to.Member].Link.Ethernet || !p.awaitsMember() || p.directory.recognises(to, &d.MAD)):
		p.deliver(to, d, wake)
	case !found && gsi.IsQuestion(&d.MAD) && !p.awaitsMember():
		p.deny(d)
	default:
		// If it is for a pod that is yet to be back, its sender tries again, as it does while no agent runs.
		p.fabric.Unaddressed.Add(1)
	}
}

// awaitsMember reports that an attachment of the device has yet to be back after a restart.
func (p *port) awaitsMember() bool {
	return len(p.members) == 0 || p.fabric.absent.has(p.members[0].Link.Device)
}

func (p *port) deliver(to Addressee, d *gsi.Datagram, wake bool) {
	d.LocalGID = to.Address.GID
	p.scopes[to.Member].deliver(d, wake)
}

// deny stands in for the kernel, which would have told the asker that no agent serves the address.
func (p *port) deny(question *gsi.Datagram) {
	denial := p.fabric.cfg.Pool.Get()
	if denial == nil {
		return
	}
	*denial = gsi.Denial(question)
	failed := p.gsi.Send([]*gsi.Datagram{denial})
	p.fabric.Unsent.Add(uint64(failed))
}

// update puts a scope last in the directory, or with a nil link takes it out.
// It returns how many members there are.
func (p *port) update(s *Scope, link *gsi.Link) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.scopes, s); i >= 0 {
		p.scopes, p.members = slices.Delete(p.scopes, i, i+1), slices.Delete(p.members, i, i+1)
	}
	if link != nil {
		p.scopes, p.members = append(p.scopes, s), append(p.members, Member{link, &s.inbox.IDs})
	}
	if !p.key.isUDP() {
		p.directory = NewDirectory(p.members)
	}
	return len(p.scopes)
}

// share takes the reading away from the one member.
func (p *port) share() (err error) {
	if p.shared.Load() {
		return nil
	}
	p.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.scopes[0].inbox.poller.Mute(p.gsi.Fd())
	p.shared.Store(true)
	p.reading.Go(p.readForAll)
	return nil
}

func (p *port) readForAll() {
	files := []unix.PollFd{{Fd: int32(p.stop), Events: unix.POLLIN}, {Fd: int32(p.gsi.Fd()), Events: unix.POLLIN}}
	for files[0].Revents == 0 && !p.broken.Load() {
		p.read(true)
		_, _ = unix.Poll(files, -1) // an interruption only costs a look
	}
}

// close takes time for umad, which first sends what is queued.
func (p *port) close() {
	if p.shared.Load() {
		_, _ = unix.Write(p.stop, []byte{1, 0, 0, 0, 0, 0, 0, 0})
		p.reading.Wait()
		_ = unix.Close(p.stop)
	}
	p.gsi.Close()
}
