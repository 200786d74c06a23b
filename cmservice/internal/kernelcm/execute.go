package kernelcm

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// execute runs one Op. An Op on an ID that could not be made does nothing: the
// bridge has been told.
func (w *worker) execute(op *Op) {
	switch op.Kind {
	case OpDial:
		w.begin(op, Connection, "dialling", w.dial)
	case OpListen:
		w.begin(op, Listener, "listening", w.listen)
	case OpJoin:
		w.begin(op, Member, "joining", w.join)
	case OpAdopt:
		w.adopt(op.Kept)
	case OpCloseFile:
		if f := w.files[op.Keeper]; f != nil {
			f.abandoned = true
			w.closeIfUnused(f)
		}
	default:
		if e := w.entries[op.Key]; e != nil {
			w.proceed(e, op)
		}
	}
}

func (w *worker) proceed(e *entry, op *Op) {
	var err error
	switch op.Kind {
	case OpAccept, OpConfirm:
		err = w.accept(e, op)
	case OpEstablish:
		_ = e.file.notify(e.ID) // the RTU may have come meanwhile
	case OpReject:
		command := reject{id: e.ID, reason: uint8(op.Reason)}
		command.privateSize = uint8(copy(command.private[:], op.Offer.PrivateData))
		_ = send(e.file.file, ucmabi.Reject, command) // the peer may have given up
	case OpDisconnect:
		err = send(e.file.file, ucmabi.Disconnect, order{id: e.ID})
	case OpMove:
		err = w.move(e, op.Keeper)
	case OpDestroy:
		w.destroy(e)
	default:
	}
	if err != nil {
		w.fail(e.Key, "going on with the connection", err)
	}
}

// begin makes an ID, and takes its first steps.
func (w *worker) begin(op *Op, role Role, doing string, steps func(*entry, *Op) error) {
	f, err := w.fileOf(op.Keeper)
	if err != nil {
		w.fail(op.Key, doing, err)
		return
	}
	qpType := ucmabi.QPAny
	if role != Listener {
		qpType = qpTypes[op.Transport]
	}
	space, _, _ := op.Service.Port()
	id, err := f.create(op.Key, space, qpType)
	if err == nil {
		e := w.add(KeptID{Key: op.Key, ID: id, Role: role, Service: op.Service, Datagram: op.Transport == mad.UD}, f)
		err = steps(e, op)
	}
	if err != nil {
		w.fail(op.Key, doing, err)
		return
	}
	w.report(Report{Kind: Created, Key: op.Key, ID: id})
}

var qpTypes = map[mad.Transport]ucmabi.QPType{mad.RC: ucmabi.QPRC, mad.UC: ucmabi.QPUC, mad.XRC: ucmabi.QPXRCInitiator, mad.UD: ucmabi.QPUD}

// dial goes on in addressResolved.
func (w *worker) dial(e *entry, op *Op) error {
	f := e.file.file
	// The pod's own port table has already said who may share a port.
	if err := option(f, e.ID, ucmabi.LevelID, ucmabi.OptionReuseAddr, uint32(1)); err != nil {
		return err
	}
	err := f.bind(e.ID, op.Local, op.IfIndex)
	if errors.Is(err, unix.EADDRINUSE) || errors.Is(err, unix.EADDRNOTAVAIL) {
		// A listener holds its port on every address, and any port is better than none.
		err = f.bind(e.ID, netip.AddrPortFrom(op.Local.Addr(), 0), op.IfIndex)
	}
	if err != nil {
		return err
	}
	kept := *op
	e.dial = &kept
	_, port, _ := op.Service.Port()
	return f.resolve(e.ID, netip.AddrPortFrom(op.Remote, port), op.IfIndex)
}

// addressResolved gives the kernel the very path that policy has judged.
func (w *worker) addressResolved(e *entry) error {
	op := e.dial
	e.dial = nil
	if err := e.file.setPath(e.ID, &op.Path); err != nil {
		return err
	}
	return send(e.file.file, ucmabi.Connect, connect{param: newConnParam(&op.Offer, op.RetryCount), id: e.ID, ece: op.Offer.ECE})
}

// listen hears every address of both families. cep picks the listener, by its finer rules.
func (w *worker) listen(e *entry, op *Op) error {
	f := e.file.file
	if err := option(f, e.ID, ucmabi.LevelID, ucmabi.OptionAFOnly, uint32(0)); err != nil {
		return err
	}
	_, port, _ := op.Service.Port()
	if err := f.bind(e.ID, netip.AddrPortFrom(netip.IPv6Unspecified(), port), 0); err != nil {
		return err
	}
	return send(f, ucmabi.Listen, order{id: e.ID})
}

func (w *worker) join(e *entry, op *Op) error {
	if err := e.file.bind(e.ID, op.Local, op.IfIndex); err != nil {
		return err
	}
	command := joinMulticast{key: e.Key, id: e.ID, size: unix.SizeofSockaddrInet6, group: newSocketAddress(netip.AddrPortFrom(op.Remote, 0), 0)}
	if op.Remote.Is4() {
		command.size = unix.SizeofSockaddrInet4
	}
	if op.SendOnly {
		command.flags = ucmabi.SendOnly
	}
	_, err := ask[uint32](e.file.file, ucmabi.JoinMulticast, func(response pointer) joinMulticast {
		command.response = response
		return command
	})
	return err
}

func (w *worker) accept(e *entry, op *Op) error {
	// The kernel answers a second accept by rejecting the connection, so ask first.
	if op.Again {
		switch err := e.file.notify(e.ID); {
		case err == nil:
			return nil
		case errors.Is(err, unix.EISCONN):
			w.report(Report{Kind: Established, Key: e.Key})
			return nil
		}
	}
	command := accept{key: e.Key, connect: connect{id: e.ID}}
	if op.Kind == OpAccept {
		command.param, command.ece = newConnParam(&op.Offer, 0), op.Offer.ECE
	}
	return send(e.file.file, ucmabi.Accept, command)
}

func (w *worker) move(e *entry, keeper Keeper) error {
	from := e.file
	to, err := w.fileOf(keeper)
	if err != nil || to == from {
		return err
	}
	if err := w.migrate(e.ID, from.file, to); err != nil {
		return err
	}
	e.file = to
	to.ids++
	w.leave(from)
	return nil
}

// migrate moves an ID and its unread events. The kernel wakes nobody for those,
// so epoll is made to look at the file again.
func (w *worker) migrate(id ID, from file, to *keptFile) error {
	if err := to.take(id, from); err != nil {
		return err
	}
	return w.watch(unix.EPOLL_CTL_MOD, int(to.file))
}

// destroy frees a listener's port at once, as the pod may want it again. Any other
// ID may take long, and so goes to another thread. It first leaves its file, whose
// events only this thread may take away; see nextEvent.
func (w *worker) destroy(e *entry) {
	delete(w.entries, e.Key)
	defer w.leave(e.file)
	if e.Role != Connection || w.discarded.take(e.ID, e.file.file) != nil {
		e.file.destroy(e.ID)
		return
	}
	w.destroying.Go(func() error {
		w.discarded.destroy(e.ID)
		return nil
	})
}
