package cep

import (
	"runtime"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// link carries managers' datagrams at once, and accepts and answers for their consumers.
type link struct {
	*fabric
	byGID map[mad.GID]*node
	busy  []*node
	sent  int
	// hold keeps connections open.
	hold bool
}

func newLink(nodes int) *link {
	l, cfg := &link{fabric: newFabric(1), byGID: map[mad.GID]*node{}}, DefaultConfig()
	for i := range nodes {
		n := l.add(cfg, mad.DefaultPKey)
		n.ports[0].Addresses[0].GID[13], n.ports[0].Adapter = byte(i>>8), mad.GUID(i)
		_ = n.m.SetPort(n.ports[0])
		h, _ := n.m.Create(1, cm.Options{})
		_ = n.m.Listen(h, cm.Listening{ServiceID: 1})
		l.byGID[n.ports[0].Addresses[0].GID] = n
	}
	return l
}

func (l *link) connect(from, to *node) {
	h, _ := from.m.Create(1, cm.Options{})
	_ = from.m.Connect(h, cm.Request{ServiceID: 1, Path: cm.Path{LocalGID: from.ports[0].Addresses[0].GID, RemoteGID: to.ports[0].Addresses[0].GID,
		PKey: mad.DefaultPKey, MTU: mad.MTU1024, PacketLife: testPacketLife}}, Terms{})
	for l.busy = append(l.busy, from); len(l.busy) > 0; {
		n := l.busy[len(l.busy)-1]
		l.busy = l.busy[:len(l.busy)-1]
		l.serve(n.m)
	}
}

func (l *link) serve(m *Manager) {
	for i := 0; i < len(m.Ready.Events); i++ {
		switch ev := &m.Ready.Events[i]; {
		case ev.Kind == cm.EventRequest || ev.Kind == cm.EventReply:
			_ = m.Accept(ev.Endpoint, cm.Offer{}, Terms{})
		case ev.Kind == cm.EventDisconnectRequest || !l.hold && ev.Info.Active:
			_ = m.Destroy(ev.Endpoint)
		}
	}
	for i := range m.Ready.Send {
		d := &m.Ready.Send[i]
		to := l.byGID[d.Path.RemoteGID]
		d.Path.LocalGID, d.Path.RemoteGID = d.Path.RemoteGID, d.Path.LocalGID
		to.m.Receive(d)
		l.busy, l.sent = append(l.busy, to), l.sent+1
	}
	m.Advance()
}

// cycle is one whole connection, both ends, through time-wait.
func (l *link) cycle() {
	l.connect(l.nodes[0], l.nodes[1])
	l.setTime(l.now.add(time.Millisecond))
	for _, n := range l.nodes {
		n.m.Expire(10)
		n.m.Advance()
	}
}

func BenchmarkConnection(b *testing.B) {
	l := newLink(2)
	for range 10_000 {
		l.cycle()
	}
	for b.Loop() {
		l.cycle()
	}
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	l := newLink(2)
	for range 2000 {
		l.cycle()
	}
	if allocs := testing.AllocsPerRun(2000, l.cycle); allocs != 0 || l.sent != 5*4001 {
		t.Errorf("%v allocations for each connection, and %d messages in all", allocs, l.sent)
	}
}

// BenchmarkThousandNodes connects every pair of 1,000 nodes once.
func BenchmarkThousandNodes(b *testing.B) {
	const nodes = 1000
	for b.Loop() {
		var before, after runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&before)
		l := newLink(nodes)
		l.hold = true
		for i, from := range l.nodes {
			for _, to := range l.nodes[:i] {
				l.connect(from, to)
			}
		}
		runtime.GC()
		runtime.ReadMemStats(&after)
		if up := l.nodes[nodes/2].m.Census()[cm.Established]; up != nodes-1 {
			b.Fatalf("a node has %d connections", up)
		}
		b.ReportMetric(float64(l.sent)/nodes, "sent/node")
		b.ReportMetric(float64(after.HeapAlloc-before.HeapAlloc)/nodes/1024, "KiB/node")
	}
}
