package sim

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// packet is a MAD on the wire. LIDs and the partition count only on InfiniBand.
type packet struct {
	from, to       mad.GID
	fromLID, toLID mad.LID
	pkey           mad.PKey
	mad.MAD
	// despiteRefusal means that its sender had read a REJ for it.
	despiteRefusal bool
}

func gidOfLID(lid mad.LID) mad.GID { return mad.GID{0xfe, 0x80, 15: byte(lid)} }

func (w *world) podAt(ip netip.Addr) *simPod {
	if i := slices.IndexFunc(w.pods, func(p *simPod) bool { return p.ip == ip }); i >= 0 {
		return w.pods[i]
	}
	return nil
}

func (w *world) lidOf(ip netip.Addr) mad.LID {
	if p := w.podAt(ip); p != nil {
		return p.agent.lid
	}
	return kernelLID
}

func (p *simPod) carries() bool { return p.link == up || p.link == unreadable }

// connectionOf is nil unless the message is a REQ.
func (w *world) connectionOf(msg *mad.MAD) *connection {
	if msg.Attr() != mad.AttrREQ {
		return nil
	}
	return w.connections[le.Uint32(msg.PrivateData()[mad.IPHeaderSize:])-1]
}

func (c *connection) blameWire() {
	if c != nil {
		c.wireMayRepeat = true
	}
}

// checkOneWay holds whatever has become of either agent.
func (c *connection) checkOneWay(request *mad.MAD) {
	if c == nil {
		return
	}
	v := request.Version()
	c.requestID, _ = request.IDs()
	if c.leftForAgent && !c.disowned && v != mad.VersionPrivate {
		fail("one request: the REQ with tag %d has left for an agent, and now takes another way", c.tag)
	}
	c.leftForAgent = v == mad.VersionPrivate
}

func (w *world) noteDisowning(msg *mad.MAD) {
	if !cep.IsDisowning(msg) {
		return
	}
	_, request := msg.IDs()
	for _, c := range w.connections {
		c.disowned = c.disowned || c.requestID == request
	}
}

// mayBeAsking goes by the journal, since the agent may be dead.
func (p *simPod) mayBeAsking(id mad.CommID) bool {
	if p.kernel != nil && p.kernel.isAsking(id) {
		return true
	}
	for _, record := range p.journal[journal.Endpoint] {
		state := cm.State(record[0])
		if (state == cm.REQSent || state == cm.REPWait) && bytes.Contains(record, le.AppendUint32(nil, uint32(id))) {
			return true
		}
	}
	return false
}

func (p *simPod) transmit(d *gsi.Datagram) {
	w := p.agent.world
	c := w.connectionOf(&d.MAD)
	if p.open == nil || !p.carries() {
		c.blameWire()
		return
	}
	c.checkOneWay(&d.MAD)
	w.noteDisowning(&d.MAD)
	if d.LocalGID != p.gid() || w.infiniBand && d.PKeyIndex != uint16(p.pkey.Partition()) {
		fail("isolation: %v sends as %v, at P_Key index %d", p, d.LocalGID, d.PKeyIndex)
	}
	if d.MAD.Version() == mad.VersionStandard && !p.udp && !p.agent.standard {
		fail("wire modes: %v sends a %v in the class that the kernel has", p, d.MAD.Attr())
	}
	sender, _ := d.MAD.IDs()
	w.wire = append(w.wire, packet{d.LocalGID, d.RemoteGID, p.agent.lid, d.RemoteLID, p.pkey, d.MAD, p.refusals[sender]})
}

// followRequest notes a REQ that is lost, or that arrives after its sender has stopped asking.
func (w *world) followRequest(msg *mad.MAD, lost bool) {
	sender, _ := msg.IDs()
	c := w.connectionOf(msg)
	if c != nil && (lost || !c.from.mayBeAsking(sender) || (c.to != nil && !c.to.carries())) {
		c.blameWire()
	}
}

// deliver can lose a packet, or leave a copy on the wire.
func (w *world) deliver(i int) {
	in := w.wire[i]
	if w.healthy || !w.oneIn(25) {
		w.wire = slices.Delete(w.wire, i, i+1)
	}
	sender, receiver := in.IDs()
	lost := !w.healthy && w.oneIn(15)
	w.note("%v -> %v  %v%s %v>%v version %#x, lost %t", in.from, in.to, in.Attr(), w.connectionOf(&in.MAD).label(), sender, receiver, in.Version(), lost)
	w.followRequest(&in.MAD, lost)
	if lost {
		return
	}
	if in.to == w.kernel.gid {
		w.kernel.receive(&in)
	} else if w.infiniBand {
		w.agents[in.toLID-1].receive(&in, gsi.Datagram{RemoteLID: in.fromLID, PKeyIndex: uint16(in.pkey.Partition()), MAD: in.MAD})
	} else if p := w.podAt(in.to.IP()); p.carries() {
		p.receiveRoCE(&in)
	}
}

func (p *simPod) receiveRoCE(in *packet) {
	d := gsi.Datagram{RemoteGID: in.from, GIDIndex: p.gidIndex, Global: true, MAD: in.MAD}
	if !p.udp {
		p.agent.receive(in, d)
	} else if p.open != nil {
		d.LocalGID = in.to
		p.step(&pod.Arrived{Port: p.port(), Datagram: d})
	}
}

// receive is the device's port, which its pods share.
func (a *agent) receive(in *packet, d gsi.Datagram) {
	if in.Version() == mad.VersionStandard && !a.standard {
		a.world.followRefusal(in, func() { a.receiveAsKernel(in) })
		return
	}
	var pods []*simPod
	var members []fabric.Member
	for _, p := range a.pods {
		if p.open != nil && !p.udp {
			pods, members = append(pods, p), append(members, fabric.Member{Link: p.open, IDs: p.ids})
		}
	}
	to, ok := fabric.NewDirectory(members).Find(&d)
	if !ok {
		return
	}
	p := pods[to.Member]
	a.checkAddressee(in, p)
	d.LocalGID = to.Address.GID
	if p.carries() {
		p.arrive(d)
	}
}

// followRefusal has a kernel receive a message. A copy of a REQ that it has refused is a new request to
// it. That is the wire's doing if the copy has crossed the REJ, and else the sender's.
func (w *world) followRefusal(in *packet, receive func()) {
	c, before := w.connectionOf(&in.MAD), len(w.wire)
	if c != nil && c.refusedByKernel && !in.despiteRefusal {
		c.blameWire()
	}
	receive()
	if c != nil && len(w.wire) > before && w.wire[before].Attr() == mad.AttrREJ {
		c.refusedByKernel = true
	}
}

// receiveAsKernel is ib_cm. It refuses a REQ that is for no pod's listener, and answers any DREQ.
func (a *agent) receiveAsKernel(in *packet) {
	for _, p := range a.pods {
		if p.kernel != nil && p.kernel.takes(in) {
			if p.carries() {
				p.kernel.receive(in)
			}
			return
		}
	}
	var answer mad.Message
	switch sender, receiver := in.IDs(); in.Attr() {
	case mad.AttrREQ:
		answer = &mad.REJ{IDPair: mad.IDPair{RemoteID: sender}, Subject: mad.SubjectREQ, Reason: mad.RejectInvalidServiceID}
	case mad.AttrDREQ:
		answer = &mad.DREP{IDPair: mad.IDPair{LocalID: receiver, RemoteID: sender}}
	default:
		return
	}
	out := packet{from: in.to, to: in.from, fromLID: in.toLID, toLID: in.fromLID, pkey: in.pkey}
	answer.Encode(&out.MAD)
	out.Stamp(mad.VersionStandard, in.Header().TID, 0)
	a.world.wire = append(a.world.wire, out)
}

const kernelLID = 9

var kernelIP = netip.MustParseAddr("192.0.2.99")

// kernelPeer has no agent: it hears only the standard class, and accepts everything on port 1.
type kernelPeer struct {
	world *world
	gid   mad.GID
	cm    *cep.Manager
}

func newKernelPeer(w *world) *kernelPeer {
	k := &kernelPeer{world: w, gid: mad.GIDFromIP(kernelIP), cm: cep.New(cep.DefaultConfig(), w.dice)}
	port := cep.Port{ID: 1, Adapter: kernelLID, PKey: w.pkey, Ethernet: !w.infiniBand, MTU: mad.MTU1024, Version: mad.VersionStandard}
	if w.infiniBand {
		k.gid, port.LID = gidOfLID(kernelLID), kernelLID
	}
	port.Addresses = []cep.Address{{GID: k.gid, IP: kernelIP}}
	_ = k.cm.SetPort(port)
	h, _ := k.cm.Create(1, cm.Options{})
	_ = k.cm.Listen(h, cm.Listening{ServiceID: mad.SpaceTCP.Service(1)})
	return k
}

func (k *kernelPeer) receive(in *packet) {
	if in.Version() != mad.VersionStandard || (k.world.infiniBand && in.pkey != k.world.pkey) {
		return
	}
	path := cm.Path{LocalGID: k.gid, RemoteGID: in.from, HopLimit: 64}
	if k.world.infiniBand {
		path = cm.Path{LocalGID: k.gid, LocalLID: kernelLID, RemoteLID: in.fromLID}
	}
	k.cm.SetTime(k.world.now)
	k.cm.Receive(&cep.Datagram{Port: 1, Path: path, MAD: in.MAD})
	k.flush()
}

func (k *kernelPeer) expire() {
	k.cm.SetTime(k.world.now)
	k.cm.Expire(1000)
	k.flush()
}

func (k *kernelPeer) flush() {
	ready := &k.cm.Ready
	for i := 0; i < len(ready.Events); i++ {
		switch ev := ready.Events[i]; ev.Kind {
		case cm.EventRequest:
			_ = k.cm.Accept(ev.Endpoint, cm.Offer{}, cep.Terms{})
		case cm.EventEstablished, cm.EventMRA:
		default:
			_ = k.cm.Destroy(ev.Endpoint)
		}
	}
	for _, d := range ready.Send {
		k.world.wire = append(k.world.wire, packet{k.gid, d.Path.RemoteGID, kernelLID, d.Path.RemoteLID, k.world.pkey, d.MAD, false})
	}
	k.cm.Advance()
}

func (c *connection) label() string {
	if c == nil {
		return ""
	}
	return fmt.Sprint(" with tag ", c.tag)
}
