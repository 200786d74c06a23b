package bridge

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// rtuWait is how long an adopted connection waits for its RTU, before the bridge
// makes sure of its REP. Doing that counts the connection as established.
const rtuWait = time.Second

// addressOf reports false for a request that names its peer only by the path's GID, as those of AF_IB do.
func addressOf(service mad.ServiceID, private []byte) (mad.IPHeader, bool) {
	_, _, hasPort := service.Port()
	// The kernel clears the first byte, which is the header's version, and the peer goes by what is left.
	var asSent [mad.IPHeaderSize]byte
	copy(asSent[:], private)
	asSent[0] = 0
	header, hasHeader := mad.ParseIPHeader(asSent[:])
	return header, hasPort && hasHeader
}

// CanCarry says why the kernel's CM could not make a request, or is nil.
func CanCarry(r *cm.Request, ethernet bool) error {
	path, transport := &r.Path, r.Transport
	space, _, _ := r.ServiceID.Port()
	header, isByAddress := addressOf(r.ServiceID, r.PrivateData)
	switch {
	case !r.Alternate.IsZero():
		return errors.New("it has an alternate path")
	case r.Peer:
		return errors.New("it is a peer-to-peer connect")
	case !isByAddress && ethernet:
		return errors.New("it is not addressed by IP address and port")
	case len(r.PrivateData) > 0 && r.PrivateData[0] != 0:
		return errors.New("the kernel would clear the first byte of its private data")
	case !isByAddress:
		return nil
	case space == mad.SpaceTCP && transport != mad.RC, isDatagramSpace(space) && transport != mad.UD:
		return fmt.Errorf("its port space has no %v", transport)
	case !ethernet:
		return nil
	case path.PKey.Partition() != mad.DefaultPKey.Partition():
		return fmt.Errorf("it is in partition %v, and on RoCE a kernel has only the default one (list the peer under defaultPartitionPeers in the policy)", path.PKey)
	// Policy has judged the GIDs, and the kernel would go by the header.
	case header.Source.Addr().Unmap() != path.LocalGID.IP() || header.Destination.Unmap() != path.RemoteGID.IP():
		return errors.New("its IP header does not have the path's addresses")
	}
	return nil
}

// Send takes a datagram of a delegated endpoint.
func (b *Bridge) Send(d *cep.Datagram) {
	sender, receiver := d.MAD.IDs()
	switch d.MAD.Attr() {
	case mad.AttrREQ, mad.AttrSIDRReq:
		b.dial(sender, d)
	case mad.AttrSIDRRep:
		// It names only the request, which is the peer's ID.
		b.answerQuery(receiver, &d.MAD)
	default:
		if l := b.links.byID[sender]; l != nil {
			b.sendOn(l, &d.MAD)
		}
	}
}

func (b *Bridge) dial(id mad.CommID, d *cep.Datagram) {
	snap, live := b.cm.Lookup(id)
	if !live || snap.Info.State == cm.TimeWait || b.links.byID[id] != nil {
		return
	}
	if b.host.HasLeft(snap.Owner) {
		return
	}
	header, isByAddress := addressOf(d.MAD.ServiceID(), d.MAD.PrivateData())
	port, served := b.host.PortOf(header.Source.Addr().Unmap(), d.Path.PKey)
	if isByAddress && (!served || port.ID != d.Port) {
		b.abandon(&snap, fmt.Errorf("its source, %v, is not an address of the path's port", header.Source.Addr()))
		return
	}
	if b.host.Busy() {
		b.abandon(&snap, errors.New("the pod has too many calls waiting for it"))
		return
	}
	l := b.links.add(kernelcm.Connection, b.host.KeeperOf(snap.Owner), uint64(id))
	b.links.attach(l, &snap)
	op := kernelcm.Op{Kind: kernelcm.OpDial, Key: l.key, Keeper: l.keeper, Service: d.MAD.ServiceID(), Transport: snap.Info.Transport,
		Local: snap.Info.Local, Remote: snap.Info.Remote.Addr(), IfIndex: port.IfIndex, Path: d.Path, ByGID: !isByAddress}
	if d.MAD.Attr() == mad.AttrREQ {
		var req mad.REQ
		req.Decode(&d.MAD)
		op.RetryCount = req.RetryCount
		op.Offer = cm.Offer{QPN: req.QPN, ResponderResources: req.ResponderResources, InitiatorDepth: req.InitiatorDepth,
			RNRRetryCount: req.RNRRetryCount, FlowControl: req.FlowControl, SRQ: req.SRQ,
			ECE: cm.ECE{VendorID: req.VendorID, Options: d.MAD.Header().AttrMod}}
	}
	op.Offer.PrivateData = slices.Clone(d.MAD.PrivateData())
	// The kernel writes the IP header itself.
	if isByAddress {
		op.Offer.PrivateData = op.Offer.PrivateData[mad.IPHeaderSize:]
	}
	b.links.submit(op)
}

// sendOn leaves the REJ that withdraws a message of ours to release.
func (b *Bridge) sendOn(l *link, msg *mad.MAD) {
	op := kernelcm.Op{Key: l.key}
	switch msg.Attr() {
	case mad.AttrREP:
		var rep mad.REP
		rep.Decode(msg)
		op.Kind, op.Again = kernelcm.OpAccept, l.again
		// An XRC target's number is in the other field.
		op.Offer = cm.Offer{QPN: rep.QPN | mad.QPN(rep.EECN), ResponderResources: rep.ResponderResources, InitiatorDepth: rep.InitiatorDepth,
			RNRRetryCount: rep.RNRRetryCount, FlowControl: rep.FlowControl, SRQ: rep.SRQ,
			ECE: cm.ECE{VendorID: rep.VendorID, Options: msg.Header().AttrMod}, PrivateData: rep.PrivateData[:]}
	case mad.AttrRTU:
		op.Kind, l.established = kernelcm.OpConfirm, true
	// A release would send the DREP too, but later. Until then the kernel takes a request from the peer's QP for a stale one.
	case mad.AttrDREQ, mad.AttrDREP:
		op.Kind = kernelcm.OpDisconnect
	case mad.AttrREJ:
		var rej mad.REJ
		rej.Decode(msg)
		if rej.Subject == mad.SubjectOther && slices.Max(rej.PrivateData[:]) == 0 {
			return
		}
		op.Kind, op.Reason, op.Offer.PrivateData = kernelcm.OpReject, mad.RejectConsumer, rej.PrivateData[:]
		if rej.Reason == mad.RejectVendorOptionAbsent {
			op.Reason = rej.Reason
		}
	default:
		return
	}
	b.links.submit(op)
}

func (b *Bridge) followConnection(l *link, snap *cep.Snapshot) {
	info := &snap.Info
	// The kernel has a time-wait of its own.
	if info.LocalID != l.commID() || info.State == cm.TimeWait || snap.Version != cep.Delegated {
		b.links.release(l)
		return
	}
	if info.State == cm.Established && !info.Active && !l.established {
		l.established = true
		b.links.submit(kernelcm.Op{Kind: kernelcm.OpEstablish, Key: l.key})
	}
	// An endpoint that is only finishing its disconnect has no owner.
	if owner := b.cm.OwnerOf(snap.Handle); owner != 0 {
		b.links.keepWith(l, owner)
	}
}

func (b *Bridge) connectionReport(l *link, r *kernelcm.Report) {
	snap, live := b.cm.Lookup(l.commID())
	if !live || snap.Version != cep.Delegated {
		return
	}
	ids := mad.IDPair{LocalID: peerID(l.key), RemoteID: l.commID()}
	switch r.Kind {
	case kernelcm.Replied:
		o := &r.Offer
		rep := mad.REP{IDPair: ids, QPN: o.QPN, EECN: uint32(o.QPN), StartingPSN: o.StartingPSN, VendorID: o.ECE.VendorID,
			ResponderResources: o.ResponderResources, InitiatorDepth: o.InitiatorDepth, RNRRetryCount: o.RNRRetryCount,
			FlowControl: o.FlowControl, SRQ: o.SRQ}
		copy(rep.PrivateData[:], o.PrivateData)
		b.deliver(&snap, &rep, r)
	case kernelcm.Resolved:
		rep := mad.SIDRRep{RequestID: l.commID(), Status: r.Status, ServiceID: snap.Info.ServiceID, QPN: r.Offer.QPN, QKey: r.QKey,
			VendorID: r.Offer.ECE.VendorID}
		copy(rep.PrivateData[:], r.Offer.PrivateData)
		// An address vector without a global route header has no GID.
		r.Agreed.Route.RemoteGID = snap.Info.Primary.RemoteGID
		b.deliver(&snap, &rep, r)
	case kernelcm.Rejected:
		rej := mad.REJ{IDPair: ids, Reason: r.Reason}
		copy(rej.PrivateData[:], r.Offer.PrivateData)
		b.deliver(&snap, &rej, r)
	case kernelcm.Established:
		l.established = true
		if snap.Info.State == cm.REPSent {
			b.deliver(&snap, &mad.RTU{IDPair: ids}, r)
		}
	case kernelcm.Disconnected:
		b.peerLeft(l, &snap)
	case kernelcm.TimedOut:
		b.cm.GiveUp(l.commID())
	case kernelcm.Failed:
		b.failed(l, &snap, r.Err)
	case kernelcm.Adopted:
		b.resume(l, &snap, r.Progress)
	default:
	}
}

// deliver gives cep the message that the kernel must have had.
func (b *Bridge) deliver(snap *cep.Snapshot, message mad.Message, r *kernelcm.Report) {
	d := cep.Datagram{Port: snap.Port, Path: snap.Info.Primary.Path}
	message.Encode(&d.MAD)
	d.MAD.Stamp(cep.Delegated, 0, r.Offer.ECE.Options)
	if b.host.Screen(&d) {
		b.cm.ReceiveDelegated(&d, r.Agreed)
	}
}

// peerLeft ends a connection from the peer's side, in the way that its state allows.
func (b *Bridge) peerLeft(l *link, snap *cep.Snapshot) {
	ids := mad.IDPair{LocalID: peerID(l.key), RemoteID: l.commID()}
	switch snap.Info.State {
	case cm.DREQRcvd, cm.TimeWait, cm.SIDRReqRcvd:
	case cm.DREQSent:
		b.deliver(snap, &mad.DREP{IDPair: ids}, &kernelcm.Report{})
	case cm.Established, cm.REPSent:
		b.deliver(snap, &mad.DREQ{IDPair: ids, RemoteQPN: snap.Info.LocalQPN}, &kernelcm.Report{})
	default:
		b.peerGaveUp(l, snap)
	}
}

func (b *Bridge) peerGaveUp(l *link, snap *cep.Snapshot) {
	ids := mad.IDPair{LocalID: peerID(l.key), RemoteID: l.commID()}
	b.deliver(snap, &mad.REJ{IDPair: ids, Subject: mad.SubjectOther, Reason: mad.RejectTimeout}, &kernelcm.Report{})
}

func (b *Bridge) failed(l *link, snap *cep.Snapshot, err error) {
	state := snap.Info.State
	switch {
	// A REQ is not sent again: the first may have reached a program.
	case state == cm.SIDRReqSent && errors.Is(err, kernelcm.ErrNotKept):
		b.dialAgain(l)
	case state == cm.REQRcvd || state == cm.REPSent || state == cm.REPRcvd:
		// The kernel says nothing of a request that is withdrawn before it is accepted.
		b.peerGaveUp(l, snap)
	case state == cm.Established && b.cm.OwnerOf(snap.Handle) != 0:
		b.explain(snap, err)
		_ = b.cm.Break(snap.Handle, cep.KernelLost) // it is connected, and has an owner
		b.cm.GiveUp(l.commID())
	case state == cm.REQSent || state == cm.SIDRReqSent:
		b.abandon(snap, err)
	default:
		b.cm.GiveUp(l.commID())
	}
}

func (b *Bridge) abandon(snap *cep.Snapshot, err error) {
	b.explain(snap, err)
	b.cm.GiveUp(snap.Info.LocalID)
}

func (b *Bridge) explain(snap *cep.Snapshot, err error) {
	b.host.Explain(snap.Info.Remote.Addr(), fmt.Sprintf("the kernel's CM failed for %v: %v", snap.Info.ServiceID, err))
}

func (b *Bridge) dialAgain(l *link) {
	b.links.release(l)
	b.cm.Resend(l.commID())
}

// resume makes up for a command or an event that died with the last agent.
func (b *Bridge) resume(l *link, snap *cep.Snapshot, progress kernelcm.Progress) {
	switch state := snap.Info.State; {
	case state == cm.SIDRReqSent, state == cm.REQSent && progress == kernelcm.NotAsked:
		b.dialAgain(l)
	case state == cm.REQSent && progress != kernelcm.Asking:
		b.abandon(snap, errors.New("the answer came just as the agent was killed, and is lost"))
	case progress == kernelcm.Over:
		b.peerLeft(l, snap)
	case state == cm.DREQSent:
		b.cm.Resend(l.commID())
	// If the program has accepted in this very turn, its RTU has yet to come here.
	case state == cm.Established && snap.Info.Active && l.established:
		b.links.submit(kernelcm.Op{Kind: kernelcm.OpConfirm, Key: l.key, Again: true})
	case state == cm.REPSent:
		l.again = true
		b.unsure, b.unsureUntil = append(b.unsure, l), b.clock.after(rtuWait)
		b.clock.wakeAt(b.unsureUntil)
	}
}

func (b *Bridge) confirmUnsure() {
	if b.clock.now < b.unsureUntil {
		b.clock.wakeAt(b.unsureUntil)
		return
	}
	for _, l := range b.unsure {
		if snap, _ := b.cm.Lookup(l.commID()); snap.Info.State == cm.REPSent {
			b.cm.Resend(l.commID())
		}
	}
	b.unsure = nil
}
