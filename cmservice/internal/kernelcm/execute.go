package kernelcm

import (
	"cmp"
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
		command := ucmabi.RejectArgs{ID: e.ID, Reason: uint8(op.Reason)}
		command.PrivateSize = uint8(copy(command.Private[:], op.Offer.PrivateData))
		_ = send(e.file.file, ucmabi.Reject, command) // the peer may have given up
	case OpDisconnect:
		err = send(e.file.file, ucmabi.Disconnect, ucmabi.Order{ID: e.ID})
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
	if op.ByGID {
		space = mad.SpaceIB
	}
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
	f, kept := e.file.file, *op
	e.dial = &kept
	if op.ByGID {
		return f.resolveGID(e.ID, &op.Path, op.Service)
	}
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
	_, port, _ := op.Service.Port()
	return f.resolve(e.ID, netip.AddrPortFrom(op.Remote, port), op.IfIndex)
}

// listen hears one address, or all of both families. cep picks the listener, by its finer rules.
func (w *worker) listen(e *entry, op *Op) error {
	f := e.file.file
	if err := option(f, e.ID, ucmabi.LevelID, ucmabi.OptionAFOnly, uint32(0)); err != nil {
		return err
	}
	_, port, _ := op.Service.Port()
	address := cmp.Or(op.Local.Addr(), netip.IPv6Unspecified())
	if err := f.bind(e.ID, netip.AddrPortFrom(address, port), op.IfIndex); err != nil {
		return err
	}
	return send(f, ucmabi.Listen, ucmabi.Order{ID: e.ID})
}

func (w *worker) join(e *entry, op *Op) error {
	if err := e.file.bind(e.ID, op.Local, op.IfIndex); err != nil {
		return err
	}
	command := ucmabi.JoinArgs{User: e.Key, ID: e.ID, GroupSize: unix.SizeofSockaddrInet6}
	group := newAddress(netip.AddrPortFrom(op.Remote, 0), 0)
	copy(command.Group[:], group[:])
	if op.Remote.Is4() {
		command.GroupSize = unix.SizeofSockaddrInet4
	}
	if op.SendOnly {
		command.Flags = ucmabi.SendOnly
	}
	_, err := ask[uint32](e.file.file, ucmabi.JoinMulticast, func(response ucmabi.Pointer) ucmabi.JoinArgs {
		command.Response = response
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
	command := ucmabi.AcceptArgs{User: e.Key, ID: e.ID}
	if op.Kind == OpAccept {
		command.Param, command.ECE = newConnParam(&op.Offer, 0), op.Offer.ECE
	}
	return send(e.file.file, ucmabi.Accept, command)
}
