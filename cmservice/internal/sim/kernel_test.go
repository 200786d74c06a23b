package sim

import (
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// podKernel is the kernel's CM as one pod's namespace has it. It outlives the agent. A cep.Manager
// stands in for ib_cm's protocol; the IDs and their events follow Linux's ucma.c and cma.c.
type podKernel struct {
	pod *simPod
	cm  *cep.Manager
	// ids are oldest first.
	ids    []*kernelID
	lastID kernelcm.ID
	// events wait in the files, until a driver reads them.
	events []kernelEvent
}

// kernelID is an rdma_cm_id.
type kernelID struct {
	key    kernelcm.Key
	id     kernelcm.ID
	keeper kernelcm.Keeper
	// handle is zero until the ID listens or asks.
	handle cm.Handle
	// listener is set for a request whose event has not been read. It goes with that listener.
	listener *kernelID
	// isUnanswered means a request that has been neither accepted nor rejected.
	isUnanswered bool
	// isOver means that the connection has ended, or has begun to.
	isOver bool
}

type kernelEvent struct {
	about  *kernelID
	report kernelcm.Report
}

func newPodKernel(p *simPod) *podKernel {
	w := p.agent.world
	cfg := cep.DefaultConfig()
	// Linux neither paces nor retries early, and the agent's own table of QPs has been asked already.
	cfg.Window, cfg.RetryFloor, cfg.ReuseQP, cfg.ResponseTimeout = 0, 0, true, 17
	k := &podKernel{pod: p, cm: cep.New(cfg, w.dice)}
	port := cep.Port{ID: 1, Adapter: mad.GUID(p.agent.lid), PKey: mad.DefaultPKey, Ethernet: !w.infiniBand, MTU: mad.MTU1024,
		Version: mad.VersionStandard, Addresses: []cep.Address{{GID: p.gid(), IP: p.ip}}}
	if w.infiniBand {
		port.PKey, port.LID = p.pkey, p.agent.lid
	}
	if err := k.cm.SetPort(port); err != nil {
		panic(err)
	}
	return k
}

func (k *podKernel) create(key kernelcm.Key, keeper kernelcm.Keeper) *kernelID {
	k.lastID++
	id := &kernelID{key: key, id: k.lastID, keeper: keeper}
	k.ids = append(k.ids, id)
	return id
}

func (k *podKernel) find(matches func(*kernelID) bool) *kernelID {
	if i := slices.IndexFunc(k.ids, matches); i >= 0 {
		return k.ids[i]
	}
	return nil
}

func (k *podKernel) withHandle(h cm.Handle) *kernelID {
	return k.find(func(id *kernelID) bool { return id.handle == h })
}

func (k *podKernel) stateOf(id *kernelID) cm.State {
	info, _ := k.cm.Info(id.handle)
	return info.State
}

// destroy has the kernel tell each ID's peer, as closing its file would.
func (k *podKernel) destroy(which func(*kernelID) bool) {
	isGone := func(id *kernelID) bool {
		if id.listener != nil {
			return which(id.listener)
		}
		return which(id)
	}
	k.cm.SetTime(k.pod.agent.world.now)
	for _, id := range k.ids {
		if isGone(id) {
			_ = k.cm.Destroy(id.handle) // it may have none
		}
	}
	k.events = slices.DeleteFunc(k.events, func(e kernelEvent) bool { return isGone(e.about) })
	k.ids = slices.DeleteFunc(k.ids, isGone)
	k.flush()
}

// closeUnkept destroys what no running program keeps. It is for while no driver has the files.
func (k *podKernel) closeUnkept() {
	k.destroy(func(id *kernelID) bool { return !k.pod.hasKeeper(id.keeper) })
}

// takes reports whether a message that has reached the node is for this pod's IDs.
func (k *podKernel) takes(in *packet) bool {
	if !k.pod.agent.world.infiniBand {
		return in.to == k.pod.gid()
	}
	if header, ok := mad.ParseIPHeader(in.PrivateData()); in.Attr() == mad.AttrREQ {
		return ok && header.Destination == k.pod.ip && in.pkey == k.pod.pkey
	}
	sender, receiver := in.IDs()
	for slot := cep.Slot(1); slot <= k.cm.Slots(); slot++ {
		snap, _ := k.cm.Inspect(slot)
		isWithdrawn := receiver == 0 && snap.Info.RemoteID == sender
		if snap.Info.LocalID != 0 && (snap.Info.LocalID == receiver || isWithdrawn) {
			return true
		}
	}
	return false
}

func (k *podKernel) receive(in *packet) {
	w := k.pod.agent.world
	path := cm.Path{LocalGID: k.pod.gid(), RemoteGID: in.from, HopLimit: 64}
	if w.infiniBand {
		path = cm.Path{LocalGID: k.pod.gid(), LocalLID: k.pod.agent.lid, RemoteLID: in.fromLID}
	}
	k.cm.SetTime(w.now)
	k.cm.Receive(&cep.Datagram{Port: 1, Path: path, MAD: in.MAD})
	k.flush()
}

func (k *podKernel) expire() {
	if now := k.pod.agent.world.now; k.cm.Deadline() <= now {
		k.cm.SetTime(now)
		k.cm.Expire(1000)
		k.flush()
	}
}

func (k *podKernel) flush() {
	p, ready := k.pod, &k.cm.Ready
	for i := range ready.Events {
		k.queueEvent(&ready.Events[i].Event)
	}
	for _, d := range ready.Send {
		c := p.agent.world.connectionOf(&d.MAD)
		c.checkOneWay(&d.MAD)
		if !p.carries() {
			c.blameWire()
			continue
		}
		p.agent.world.wire = append(p.agent.world.wire,
			packet{from: p.gid(), to: d.Path.RemoteGID, fromLID: p.agent.lid, toLID: d.Path.RemoteLID, pkey: p.pkey, MAD: asFromKernel(d.MAD)})
	}
	k.cm.Advance()
}

// asFromKernel takes off the marks by which one agent knows another's messages.
func asFromKernel(msg mad.MAD) mad.MAD {
	if msg.Attr() == mad.AttrREJ {
		var rej mad.REJ
		rej.Decode(&msg)
		tid := msg.Header().TID
		clear(rej.Info[:])
		rej.Encode(&msg)
		msg.Stamp(mad.VersionStandard, tid, 0)
	}
	return msg
}

func (k *podKernel) queueEvent(ev *cm.Event) {
	if ev.Kind == cm.EventRequest {
		k.queueRequest(ev)
		return
	}
	id := k.withHandle(ev.Endpoint)
	if id == nil {
		return
	}
	r := kernelcm.Report{Key: id.key}
	switch {
	case ev.Kind == cm.EventReply:
		r.Kind, r.Agreed = kernelcm.Replied, agreedIn(ev)
		r.Offer = cm.Offer{QPN: ev.Info.RemoteQPN, StartingPSN: ev.Info.SendPSN}
	case ev.Kind == cm.EventEstablished && !ev.Info.Active:
		r.Kind = kernelcm.Established
	case ev.MAD.Attr() == mad.AttrREJ:
		r.Kind, r.Reason, id.isOver = kernelcm.Rejected, ev.Rejection().Reason, true
	case ev.Kind == cm.EventTimedOut:
		r.Kind, id.isOver = kernelcm.TimedOut, true
	case ev.Kind == cm.EventDisconnectRequest, ev.Kind == cm.EventDisconnectReply, ev.Kind == cm.EventBroken:
		r.Kind, id.isOver = kernelcm.Disconnected, true
	default:
		return
	}
	// Linux says nothing of a request that has not been accepted.
	if id.key != 0 && !id.isUnanswered {
		k.events = append(k.events, kernelEvent{id, r})
	}
}

func agreedIn(ev *cm.Event) cep.Agreed {
	return cep.Agreed{Route: ev.Info.Primary, ReceivePSN: ev.Info.ReceivePSN}
}

func (k *podKernel) queueRequest(ev *cm.Event) {
	listener := k.withHandle(ev.Listener)
	id := k.create(0, listener.keeper)
	id.handle, id.listener, id.isUnanswered = ev.Endpoint, listener, true
	k.events = append(k.events, kernelEvent{id, kernelcm.Report{Kind: kernelcm.Requested, ID: id.id, Service: ev.Info.ServiceID,
		Local: netip.AddrPortFrom(k.pod.ip, ev.Info.Local.Port()), Remote: ev.Info.Remote, Agreed: agreedIn(ev),
		Offer: cm.Offer{QPN: ev.Info.RemoteQPN, StartingPSN: ev.Info.SendPSN, PrivateData: slices.Clone(ev.PrivateData()[mad.IPHeaderSize:])}}})
}

// isAsking reports a REQ that the kernel has not given up.
func (k *podKernel) isAsking(id mad.CommID) bool {
	snap, _ := k.cm.Lookup(id)
	return snap.Info.State == cm.REQSent || snap.Info.State == cm.REPWait
}

// hasQP reports whether the kernel carries a QP's connection.
func (k *podKernel) hasQP(qpn mad.QPN) bool {
	return k.find(func(id *kernelID) bool {
		info, _ := k.cm.Info(id.handle)
		return info.LocalQPN == qpn
	}) != nil
}
