package gsi

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// umadPort reads its file, and writes only questions to it. A write holds a file's lock, which
// read and poll take too, for as long as it sleeps; so the sender has files of its own.
type umadPort struct {
	fd int
	// asker is the registration for the question's class.
	asker       uint32
	hasStandard bool
	packet      umadPacket
	*sender
}

// OpenUmad registers for the CM class on a link's port: always under the
// private version, and under the standard one if wanted and if the kernel's
// ib_cm has not claimed it.
func OpenUmad(ns *netns.NS, link *Link, wantStandard bool, pool *Pool) (Port, error) {
	fd, err := openNode(ns, link.UmadNode)
	if err != nil {
		return nil, err
	}
	p := &umadPort{fd: fd}
	methods := []mad.Method{mad.MethodGet, mad.MethodSet, mad.MethodSend}
	_, err = register(fd, mad.ClassCM, mad.VersionPrivate, methods...)
	if err == nil {
		p.asker, err = register(fd, questionClass, mad.VersionPrivate, mad.MethodGet)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("registering for CM MADs on %s (does another agent serve it?): %w", link.Device, err)
	}
	if wantStandard {
		_, err = register(fd, mad.ClassCM, mad.VersionStandard, methods...)
		p.hasStandard = err == nil
	}
	// A shared device's port may outlive the pod that it was first opened for.
	if exclusive, _ := netns.ExclusiveRDMA(); !exclusive {
		ns = nil
	}
	node := link.UmadNode
	p.sender, err = newSender(pool, func() (writer, error) { return p.openWriter(ns, node) })
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return p, nil
}

func (p *umadPort) Fd() int        { return p.fd }
func (p *umadPort) Standard() bool { return p.hasStandard }

// Close first sends what is queued, for a second at most.
func (p *umadPort) Close() {
	p.sender.Close()
	_ = unix.Close(p.fd)
}

// umadWriter is a file that only sends.
type umadWriter struct {
	port   *umadPort
	fd     int
	agent  uint32
	packet umadPacket
	// reached is where the last write went, if that succeeded.
	reached destination
}

func (p *umadPort) openWriter(ns *netns.NS, node string) (_ writer, err error) {
	w := &umadWriter{port: p}
	w.fd, err = openNode(ns, node)
	if err != nil {
		return nil, err
	}
	w.agent, err = register(w.fd, 0, 0)
	// If our device has gone, the file's name may be another's by now.
	ours := []unix.PollFd{{Fd: int32(p.fd)}}
	_, _ = unix.Poll(ours, 0)
	if ours[0].Revents&unix.POLLERR != 0 {
		err = ErrGone
	}
	if err != nil {
		w.Close()
		return nil, fmt.Errorf("registering to send on %s: %w", node, err)
	}
	return w, nil
}

func (w *umadWriter) Write(d *Datagram) error {
	if IsQuestion(&d.MAD) {
		return w.ask(d)
	}
	w.packet.pack(w.agent, d)
	_, err := unix.Write(w.fd, w.packet.bytes())
	w.reached = destination{}
	if err == nil {
		w.reached = destinationOf(d)
	}
	return err
}

// ask writes to the port's own file, since the kernel gives a denial only to the file that asked.
// That write must not sleep, so a question is sent only right behind another MAD to its destination.
func (w *umadWriter) ask(question *Datagram) error {
	if w.reached != destinationOf(question) {
		return nil // it counts as lost, and is asked again
	}
	w.packet.pack(w.port.asker, question)
	_, err := unix.Write(w.port.fd, w.packet.bytes())
	return err
}

func (w *umadWriter) Close() { _ = unix.Close(w.fd) }

func (p *umadPort) Receive(batch []Datagram) (int, error) {
	for i := range batch {
		b := p.packet.bytes()
		n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(p.fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)))
		switch errno {
		case 0:
			p.packet.unpack(&batch[i], int(n))
		case unix.EAGAIN, unix.EINTR:
			return i, nil
		default:
			return i, fmt.Errorf("reading MADs: %w", errno)
		}
	}
	return len(batch), nil
}
