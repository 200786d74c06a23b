package cep

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func started(script string) *scenario {
	s := &scenario{}
	s.start(nil)
	s.script(script)
	return s
}

func TestInspection(t *testing.T) {
	s := started("listen b1 backlog=5; connect a1->b drop=REQ; advance next-timer")
	a, h := s.endpoint("a1")
	b := s.node("b").m
	if l := b.Listeners(); len(l) != 1 || l[0].Pending != 1 || l[0].Backlog != 5 {
		t.Errorf("the listeners are %+v", l)
	}
	// A claimed request is out of the backlog, and outlives the listener under a new owner.
	_, request := s.endpoint("b2")
	b.Claim(request)
	b.Transfer(request, 2)
	b.DestroySome(1, math.MaxInt)
	if got := fmt.Sprint(b.Owners(), b.OwnerOf(request), b.PortOf(request), b.OwnerOf(0), b.PortOf(0), b.Slots()); got != "[2] 2 1 0 0 2" {
		t.Errorf("owners and ports are %s", got)
	}
	s.script("accept b2; accept a1" + strings.Repeat("; replay REP", 4) + "; disconnect a1")
	snap, _ := a.m.Inspect(Slot(h))
	want := "[{0s REQ true 2} {4.429s REP false 1} {4.429s RTU true 1} {4.429s REP false 1} {4.429s RTU true 1} {4.429s REP false 1} {4.429s RTU true 1} {4.429s DREQ true 1}]"
	ladder := snap.Ladder()
	for i := range ladder {
		ladder[i].After = ladder[i].After.Round(time.Millisecond)
	}
	if got := fmt.Sprint(ladder); got != want {
		t.Errorf("the ladder is %s", got)
	}
	var total Counters
	total.Add(a.m.Counters(1))
	if total.Add(b.Counters(1)); total.Sent[KindREP] != 1 || total.Retries != 1 || total.Duplicates != 8 {
		t.Errorf("the counters are %+v", total)
	}
}

func TestReissueUnderAnotherVersion(t *testing.T) {
	s := started("connect a1->b hold")
	a, b := s.node("a"), s.node("b")
	s.arrive(&s.flight[0])
	rej := b.m.Ready.Send[0]
	rej.Path.LocalGID, rej.Path.RemoteGID = rej.Path.RemoteGID, rej.Path.LocalGID
	if !FromAgent(&rej.MAD) || FromAgent(&s.flight[0].MAD) || !a.m.Awaits(&rej) || b.m.Awaits(&rej) {
		t.Fatal("the REJ is not recognised")
	}
	b.m.Advance()
	s.flight = nil
	a.m.Reissue(&rej, mad.VersionPrivate)
	// The old refusal no longer counts, and the whole handshake goes under the new version.
	a.m.Receive(&rej)
	s.script("listen b1; accept b2; accept a1")
	for _, attr := range []string{"REQ", "REP", "RTU"} {
		if p := s.last[attr]; p.MAD.Version() != mad.VersionPrivate {
			t.Errorf("the %s has version %d", attr, p.MAD.Version())
		}
	}
}

// On InfiniBand a peer is known by its LID, and listeners can ask for IP addresses and LIDs.
func TestInfiniBandAndIPAddressing(t *testing.T) {
	s := started("create a1; create b1")
	a, h := s.endpoint("a1")
	b, listener := s.endpoint("b1")
	for _, n := range []*node{a, b} {
		n.ports[0].Ethernet, n.ports[0].LID = false, mad.LID(n.number)
		_ = n.m.SetPort(n.ports[0])
	}
	service, path := mad.SpaceTCP.Service(7), a.pathTo(b, 0, 0)
	path.RemoteLID, path.HopLimit = 2, 0
	if err := errors.Join(b.m.Listen(listener, cm.Listening{ServiceID: service, Filter: cm.Filter{LocalIP: b.ip(0), LocalLID: 2, RemoteLID: 1}}),
		a.m.Connect(h, cm.Request{ServiceID: service, Path: path, Offer: cm.Offer{QPN: 5,
			PrivateData: mad.IPHeader{Source: netip.AddrPortFrom(a.ip(0), 9), Destination: b.ip(0)}.Append(nil)}}, Terms{Linux: true})); err != nil {
		t.Fatal(err)
	}
	for _, from := range []mad.LID{3, 1} {
		b.m.Receive(&Datagram{Port: 1, MAD: a.m.Ready.Send[0].MAD, Path: cm.Path{LocalGID: b.gid(0), RemoteLID: from}})
	}
	if len(b.m.Ready.Events) != 1 || b.m.Counters(1).Drops[DropForgedAddress] != 1 {
		t.Fatalf("%d requests got through", len(b.m.Ready.Events))
	}
	ev := b.m.Ready.Events[0]
	if got := fmt.Sprint(ev.Info.Local, ev.Info.Remote, ev.Info.Primary.RemoteLID, ev.Info.Primary.Global); got != "192.0.0.2:7 192.0.0.1:9 1 false" {
		t.Errorf("the request is %s", got)
	}
	// Linux takes read depths as given.
	_ = b.m.Accept(ev.Endpoint, cm.Offer{QPN: 6, InitiatorDepth: 3}, Terms{Linux: true})
	if i, _ := b.m.Info(ev.Endpoint); i.InitiatorDepth != 3 {
		t.Errorf("the initiator depth is %d", i.InitiatorDepth)
	}
}

func TestBadRequests(t *testing.T) {
	s := started("create a1")
	a, h := s.endpoint("a1")
	for name, spoil := range map[string]func(*cm.Request){
		"no destination": func(r *cm.Request) { r.Path.RemoteGID = mad.GID{} },
		"MTU":            func(r *cm.Request) { r.Path.MTU = 6 },
		"lifetime":       func(r *cm.Request) { r.Path.PacketLife = 23 },
		"retry count":    func(r *cm.Request) { r.RetryCount = 8 },
		"RNR retry":      func(r *cm.Request) { r.RNRRetryCount = 8 },
		"partition":      func(r *cm.Request) { r.Path.PKey = 0x8002 },
	} {
		r := cm.Request{Path: a.pathTo(s.node("b"), 0, 0)}
		if spoil(&r); !strings.Contains(fmt.Sprint(a.m.Connect(h, r, Terms{})), name) {
			t.Errorf("%s is not refused by name", name)
		}
	}
	a.m.cfg.Room = func() error { return cm.ErrLimit }
	if _, err := a.m.Create(1, cm.Options{}); !errors.Is(err, cm.ErrLimit) {
		t.Errorf("over the node's limit: %v", err)
	}
}

// FuzzRestore gives a manager a damaged record, and then every input.
func FuzzRestore(f *testing.F) {
	for _, recipe := range recipes {
		name, script, _ := strings.Cut(recipe, " ")
		n, h := started(script).endpoint(name)
		f.Add(n.journal[Slot(h)])
	}
	f.Add([]byte{1})
	f.Fuzz(func(t *testing.T, record []byte) {
		s := started("start")
		n := s.node("a")
		if n.journal[1] = record; s.boot(n) != nil {
			return
		}
		n.m.RemovePort(1)
		n.m.RemovePort(2)
		for _, owner := range n.m.Owners() {
			n.m.DestroySome(owner, math.MaxInt)
		}
		if u := n.m.Usage(); u.Timers+u.Listeners+u.Peers+u.Datagrams > 0 {
			t.Errorf("left over: %+v", u)
		}
	})
}

// testdata/records-v1 has a record of each state as journal version 1 stores it,
// and must never be edited.
func TestVersion1RecordsOpenWhole(t *testing.T) {
	stored, err := os.ReadFile("testdata/records-v1")
	if n := bytes.Count(stored, []byte("\n")); err != nil || n != cm.NumStates {
		t.Fatal(n, err)
	}
	for line := range strings.Lines(string(stored)) {
		var node, state string
		var record []byte
		_, _ = fmt.Sscanf(line, "%s %s %x", &state, &node, &record)
		s := started("start")
		n := s.node(node)
		n.journal[1] = record
		err := s.boot(n)
		snap, _ := n.m.Inspect(1)
		if again, _ := n.m.Record(nil, 1); err != nil || snap.Info.State.String() != state || !bytes.Equal(again, record) {
			t.Errorf("%s came back as %v, %x: %v", state, snap.Info.State, again, err)
		}
	}
}

// VFs can share a LID, and some ports take nothing without a global route header.
func TestGlobalPathsOnInfiniBand(t *testing.T) {
	for _, c := range []struct{ stated, arrived, want uint8 }{{1, 64, 1}, {0, 64, 1}, {1, 0, 0}} {
		s := started("listen b1")
		a, b := s.node("a"), s.node("b")
		for _, n := range []*node{a, b} {
			n.ports[0].Ethernet, n.ports[0].LID = false, mad.LID(n.number)
			_ = n.m.SetPort(n.ports[0])
		}
		// Two pods behind one LID.
		for pod := range byte(2) {
			path := a.pathTo(b, 0, 0)
			path.RemoteLID, path.HopLimit, path.RemoteGID[0] = 2, c.stated, path.RemoteGID[0]+pod
			h, _ := a.m.Create(1, cm.Options{})
			if err := a.m.Connect(h, cm.Request{ServiceID: b.m.Listeners()[0].ServiceID, Path: path}, Terms{}); err != nil {
				t.Fatal(err)
			}
			if info, _ := a.m.Info(h); info.Primary.Global != (c.stated > 0) {
				t.Errorf("%+v: the dialler's route is %+v", c, info.Primary)
			}
		}
		if peers := a.m.Usage().Peers; peers != 1+int(c.stated) {
			t.Errorf("%+v: the dialler has %d peers", c, peers)
		}
		req := a.m.Ready.Send[0]
		arrival := cm.Path{LocalGID: req.Path.RemoteGID, RemoteLID: 1, HopLimit: c.arrived}
		if c.arrived > 0 {
			arrival.RemoteGID = req.Path.LocalGID
		}
		b.m.Receive(&Datagram{Port: b.ports[0].ID, MAD: req.MAD, Path: arrival})
		request := b.m.Ready.Events[0]
		if back := request.Info.Primary; back.HopLimit != c.want || back.Global != (c.want > 0) {
			t.Errorf("%+v: the way back is %+v", c, back)
		}
		// A peer may answer a hop limit of 1 without the header.
		_ = b.m.Accept(request.Endpoint, cm.Offer{}, Terms{})
		a.m.Receive(&Datagram{Port: a.ports[0].ID, MAD: b.m.Ready.Send[0].MAD, Path: cm.Path{LocalGID: req.Path.LocalGID, RemoteLID: 2}})
		if len(a.m.Ready.Events) != 1 {
			t.Errorf("%+v: the REP was not taken", c)
		}
	}
}

// A port whose LID has changed ends its connections, and only its GID lets it.
func TestDisconnectFromANewLID(t *testing.T) {
	s := started("listen b1")
	a, b := s.node("a"), s.node("b")
	setLID := func(n *node, lid mad.LID) {
		n.ports[0].Ethernet, n.ports[0].LID = false, lid
		_ = n.m.SetPort(n.ports[0])
	}
	// pass delivers the last message of one node, from a LID and with a GID or none.
	pass := func(from, to *node, gid mad.GID) {
		path := cm.Path{LocalGID: to.gid(0), RemoteLID: from.ports[0].LID, RemoteGID: gid}
		if !gid.IsZero() {
			path.HopLimit = 1
		}
		to.m.Receive(&Datagram{Port: to.ports[0].ID, MAD: from.m.Ready.Send[len(from.m.Ready.Send)-1].MAD, Path: path})
	}
	setLID(a, 1)
	setLID(b, 2)
	path := a.pathTo(b, 0, 0)
	path.RemoteLID, path.HopLimit = 2, 0
	active, _ := a.m.Create(1, cm.Options{})
	_ = a.m.Connect(active, cm.Request{ServiceID: b.m.Listeners()[0].ServiceID, Path: path}, Terms{})
	pass(a, b, mad.GID{})
	passive := b.m.Ready.Events[0].Endpoint
	_ = b.m.Accept(passive, cm.Offer{}, Terms{})
	pass(b, a, mad.GID{})
	_ = a.m.Accept(active, cm.Offer{}, Terms{})
	pass(a, b, mad.GID{})

	setLID(a, 9)
	if dreq := a.m.Ready.Send[len(a.m.Ready.Send)-1]; dreq.MAD.Attr() != mad.AttrDREQ || dreq.Path.HopLimit == 0 {
		t.Fatalf("the last message is a %v, with the hop limit %d", dreq.MAD.Attr(), dreq.Path.HopLimit)
	}
	for _, c := range []struct {
		gid   mad.GID
		state cm.State
		lid   mad.LID
	}{{mad.GID{}, cm.Established, 1}, {b.gid(0), cm.Established, 1}, {a.gid(0), cm.DREQRcvd, 9}} {
		pass(a, b, c.gid)
		if info, _ := b.m.Info(passive); info.State != c.state || info.Primary.RemoteLID != c.lid {
			t.Errorf("after a DREQ from the GID %v, the peer is in %v, and answers to LID %d", c.gid, info.State, info.Primary.RemoteLID)
		}
	}
}
