package cep

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// The tests' fabric: managers joined by a list of packets, on one clock.

const testPacketLife mad.Timeout = 14 // 67 ms

type node struct {
	name    string
	number  byte
	cfg     Config
	m       *Manager
	ports   []Port
	journal map[Slot][]byte
}

type packet struct {
	from *node
	sent Time
	Datagram
}

type fabric struct {
	rand   *rand.Rand
	now    Time
	nodes  []*node
	flight []packet
}

func newFabric(seed uint64) *fabric { return &fabric{rand: rand.New(rand.NewPCG(seed, 1))} }

// ip is the address of a node's nth port.
func (n *node) ip(port int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, byte(port), n.number}) }

func (n *node) gid(port int) mad.GID { return mad.GIDFromIP(n.ip(port)) }

// add makes a node with one port for each P_Key, all on one adapter.
func (f *fabric) add(cfg Config, pkeys ...mad.PKey) *node {
	n := &node{name: string(rune('a' + len(f.nodes))), number: byte(len(f.nodes) + 1), cfg: cfg, journal: map[Slot][]byte{}}
	for i, pkey := range pkeys {
		n.ports = append(n.ports, Port{ID: PortID(i + 1), Adapter: mad.GUID(n.number), Num: uint8(i + 1), PKey: pkey,
			Ethernet: true, MTU: mad.MTU4096, AckDelay: 12, MaxResponderResources: 16, MaxInitiatorDepth: 16,
			Version: mad.VersionStandard, Addresses: []Address{{GID: n.gid(i), Index: uint8(i), IP: n.ip(i)}}})
	}
	f.nodes = append(f.nodes, n)
	if err := f.boot(n); err != nil {
		panic(err)
	}
	return n
}

// boot starts a node's manager from its journal.
func (f *fabric) boot(n *node) error {
	n.m = New(n.cfg, f.rand)
	n.m.SetTime(f.now)
	for _, p := range n.ports {
		if err := n.m.SetPort(p); err != nil {
			return err
		}
	}
	var saved []Saved
	for _, slot := range slices.Sorted(maps.Keys(n.journal)) {
		saved = append(saved, Saved{slot, n.journal[slot]})
	}
	return n.m.Restore(saved)
}

func (f *fabric) setTime(now Time) {
	f.now = now
	for _, n := range f.nodes {
		n.m.SetTime(now)
	}
}

func (f *fabric) deadline() Time {
	next := Never
	for _, n := range f.nodes {
		next = min(next, n.m.Deadline())
	}
	return next
}

// flush does for one node what the agent does with Ready.
func (f *fabric) flush(n *node, deliver func(*Delivery)) {
	for _, slot := range n.m.Changed() {
		if record, ok := n.m.Record(n.journal[slot][:0], slot); ok {
			n.journal[slot] = record
		} else {
			delete(n.journal, slot)
		}
	}
	for _, d := range n.m.Ready.Send {
		f.flight = append(f.flight, packet{n, f.now, d})
	}
	for i := range n.m.Ready.Events {
		deliver(&n.m.Ready.Events[i])
	}
	n.m.Advance()
}

func (f *fabric) owner(gid mad.GID) (*node, *Port) {
	for _, n := range f.nodes {
		for i := range n.ports {
			if n.ports[i].Addresses[0].GID == gid {
				return n, &n.ports[i]
			}
		}
	}
	return nil, nil
}

// arrive hands a packet to whoever has its destination, and returns that node.
func (f *fabric) arrive(p *packet) *node {
	to, port := f.owner(p.Path.RemoteGID)
	if to != nil {
		to.m.Receive(&Datagram{Port: port.ID, MAD: p.MAD, Path: cm.Path{LocalGID: p.Path.RemoteGID, RemoteGID: p.Path.LocalGID}})
	}
	return to
}

func (n *node) pathTo(to *node, from, port int) cm.Path {
	path := cm.Path{LocalGID: n.gid(from), RemoteGID: to.gid(port), MTU: mad.MTU1024, HopLimit: 64,
		PacketLife: testPacketLife, PKey: mad.DefaultPKey}
	for _, p := range n.ports {
		if p.Addresses[0].GID == path.LocalGID {
			path.PKey = p.PKey
		}
	}
	return path
}
