package cep

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// TestScenarios runs the ladders in testdata/scenarios. Nodes a, b and c have
// two ports each; endpoints are named a1, a2, … as they appear. Any command
// takes drop=MSG or dup=MSG, for the first such message, drop=all, or hold, which
// keeps messages in flight until the next command. Rewrite with -rewrite.
func TestScenarios(t *testing.T) {
	datadriven.Walk(t, "testdata/scenarios", func(t *testing.T, path string) {
		s := &scenario{}
		s.start(nil)
		datadriven.RunTest(t, path, func(_ *testing.T, d *datadriven.TestData) string {
			return s.run(d.Cmd, parseArgs(d.CmdArgs))
		})
	})
}

// args holds key=value words by key, and the first word under "".
type args map[string]string

func parseArgs(words []datadriven.CmdArg) args {
	a := args{}
	for i, w := range words {
		if i == 0 && len(w.Vals) == 0 {
			a[""] = w.Key
		}
		a[w.Key] = strings.Join(w.Vals, ",")
	}
	return a
}

func (a args) has(key string) bool { _, ok := a[key]; return ok }

func (a args) number(key string, otherwise int) int {
	if n, err := strconv.ParseInt(a[key], 0, 64); err == nil {
		return int(n)
	}
	return otherwise
}

func (a args) duration(key string) time.Duration { d, _ := time.ParseDuration(a[key]); return d }

func (a args) data() []byte { return append([]byte(a["data"]), make([]byte, a.number("size", 0))...) }

func (a args) service() mad.ServiceID { return mad.ServiceID(1<<40 | a.number("port", 4420)) }

type named struct {
	name   string
	node   *node
	handle cm.Handle
	state  string
}

type scenario struct {
	*fabric
	endpoints []*named
	last      map[string]packet
	out       strings.Builder
}

func (s *scenario) start(a args) {
	cfg := DefaultConfig()
	cfg.RetryFloor, cfg.ReuseQP = a.duration("retry-floor"), a.has("reuse-qp")
	cfg.REQRetries, cfg.REPRetries = uint8(a.number("req-retries", 2)), uint8(a.number("rep-retries", 2))
	cfg.Window, cfg.MaxEndpoints = a.number("window", 0), a.number("endpoints", 100)
	cfg.MaxListeners = a.number("listeners", 10)
	if a.has("deny") {
		cfg.Admit = func(r Admission) error {
			if r.Inbound == (a["deny"] == "in") && uint16(r.ServiceID) == uint16(a.service()) {
				return cm.ErrDenied
			}
			return nil
		}
	}
	s.fabric, s.endpoints, s.last = newFabric(1), nil, map[string]packet{}
	for _, name := range []string{"a", "b", "c"} {
		pkey := mad.PKey(a.number("pkey-"+name, 0xffff))
		s.add(cfg, pkey, mad.PKey(a.number("second-pkey", int(pkey))))
	}
}

func (s *scenario) node(name string) *node { return s.nodes[name[0]-'a'] }

func (s *scenario) name(n *node, h cm.Handle) *named {
	count := 1
	for _, e := range s.endpoints {
		if e.node == n && e.handle == h {
			return e
		} else if e.node == n {
			count++
		}
	}
	e := &named{name: fmt.Sprint(n.name, count), node: n, handle: h}
	s.endpoints = append(s.endpoints, e)
	return e
}

func (s *scenario) endpoint(name string) (*node, cm.Handle) {
	for _, e := range s.endpoints {
		if e.name == name {
			return e.node, e.handle
		}
	}
	n := s.node(name)
	h, _ := n.m.Create(1, cm.Options{})
	return n, s.name(n, h).handle
}

func (s *scenario) printf(format string, args ...any) { fmt.Fprintf(&s.out, format+"\n", args...) }

func (s *scenario) run(command string, a args) string {
	s.out.Reset()
	if err := s.act(command, a); err != nil {
		s.printf("error: %v", err)
	}
	s.settle(a)
	return cmp.Or(s.out.String(), "ok")
}

func (s *scenario) act(command string, a args) error {
	switch command {
	case "start":
		s.start(a)
	case "deliver":
	case "advance":
		s.advance(a)
	case "stall":
		s.stall(s.node(a[""]), a)
	case "replay":
		s.replay(a)
	case "restart":
		return s.boot(s.node(a[""]))
	case "crash":
		clear(s.node(a[""]).journal)
		return s.boot(s.node(a[""]))
	case "exit":
		s.node(a[""]).m.DestroySome(1, math.MaxInt)
	case "remove-port", "close-port", "readdress":
		s.changePort(command, s.node(a[""]), a.number("number", 0))
	case "watch":
		s.node(a[""]).m.Watch(a.duration("probe"), a.duration("dead"))
	case "counters":
		s.counters(s.node(a[""]))
	case "usage":
		s.printf("%+v", s.node(a[""]).m.Usage())
	case "turnaround":
		s.printf("%v", s.node(a[""]).m.turnaround)
	default:
		return s.verb(command, a)
	}
	return nil
}

func (s *scenario) changePort(command string, n *node, i int) {
	switch id := n.ports[i].ID; command {
	case "remove-port":
		n.m.RemovePort(id)
	case "close-port":
		n.m.ClosePort(id)
		s.printf("draining: %v", n.m.Disconnecting(id) > 0)
	default:
		n.ports[i].Addresses = []Address{{GID: n.gid(9), IP: n.ip(9)}}
		_ = n.m.SetPort(n.ports[i])
	}
}

func (s *scenario) verb(command string, a args) error {
	from, to, _ := strings.Cut(a[""], "->")
	n, h := s.endpoint(from)
	m := n.m
	if a.has("timewait-event") || a.has("no-failover") || a.has("turnaround") {
		_ = m.SetOptions(h, cm.Options{TimeWaitEvent: a.has("timewait-event"), NoFailover: a.has("no-failover"), Turnaround: a.duration("turnaround")})
	}
	path := func(key string) cm.Path {
		port := a.number(key, 0)
		return n.pathTo(s.node(to), port, a.number("to-"+key, port))
	}
	switch command {
	case "create":
		return nil
	case "listen", "register":
		return m.Listen(h, s.listening(n, command == "register", a))
	case "connect":
		var alt cm.Path
		if a.has("alt") {
			alt = path("alt")
		}
		transport := map[string]mad.Transport{"UC": mad.UC, "RD": mad.RD, "XRC": mad.XRC}[a["transport"]]
		r, err := m.Prepare(path("via"), alt, transport)
		if err != nil {
			return err
		}
		r.ServiceID, r.Peer, r.PrivateData = a.service(), a.has("peer"), a.data()
		r.QPN, r.StartingPSN = mad.QPN(a.number("qpn", int(n.number)<<8|len(s.endpoints))), 100
		r.InitiatorDepth = uint8(a.number("depth", int(r.InitiatorDepth)))
		r.ResponderResources = uint8(a.number("resources", int(r.ResponderResources)))
		return m.Connect(h, r, Terms{})
	case "accept":
		return m.Accept(h, cm.Offer{QPN: mad.QPN(a.number("qpn", int(n.number)<<8|len(s.endpoints))), StartingPSN: 200,
			InitiatorDepth: uint8(a.number("depth", 16)), ResponderResources: uint8(a.number("resources", 16)),
			RNRRetryCount: 7, PrivateData: a.data()}, Terms{})
	case "reject":
		return m.Reject(h, cm.Rejection{Reason: mad.RejectReason(a.number("reason", 0)),
			Info: append([]byte(a["info"]), make([]byte, a.number("info-size", 0))...), PrivateData: a.data()})
	case "mra":
		return m.MRA(h, mad.Timeout(a.number("service", 22)), a.data())
	case "hand-off":
		return m.HandOff(h, a.service())
	case "load-alternate":
		return m.LoadAlternate(h, path("alt"), a.data())
	case "answer-alternate":
		return m.AnswerAlternate(h, mad.APStatus(a.number("status", 0)), a.data())
	case "disconnect":
		return m.Disconnect(h, a.data())
	case "query":
		return m.Query(h, cm.Query{ServiceID: a.service(), Path: path("via"), PrivateData: a.data()}, Terms{})
	case "respond":
		return m.Respond(h, cm.Resolution{Status: mad.SIDRStatus(a.number("status", 0)), QPN: mad.QPN(a.number("qpn", 0)), QKey: 7, PrivateData: a.data()})
	case "attrs":
		return s.attrs(m, h)
	case "abort":
		return m.Abort(h, ByPolicy)
	case "break":
		return m.Break(h, ByOperator)
	}
	return map[string]func(cm.Handle) error{"establish": m.Establish, "cancel": m.Cancel, "migrated": m.Migrated, "destroy": m.Destroy}[command](h)
}

func (s *scenario) listening(n *node, datagram bool, a args) cm.Listening {
	l := cm.Listening{ServiceID: a.service(), Backlog: uint32(a.number("backlog", 0)), DropWhenFull: a.has("drop-when-full"),
		Datagram: datagram, Notify: a.has("notify"), QPN: mad.QPN(a.number("qpn", 0)), QKey: 7,
		Filter: cm.Filter{Discriminator: []byte(a["match"]), Offset: uint8(a.number("offset", 0)), Adapter: mad.GUID(a.number("adapter", 0))}}
	if a.has("local") {
		l.LocalGID = n.gid(a.number("local", 0))
	}
	if a.has("remote") {
		l.RemoteGID = s.node(a["remote"]).gid(0)
	}
	return l
}

func (s *scenario) attrs(m *Manager, h cm.Handle) error {
	i, err := m.Info(h)
	if err != nil {
		return err
	}
	rtr := i.RTR()
	s.printf("INIT %+v", i.Init())
	s.printf("RTR  %v -> %v gid-index=%d mtu=%d remote-qpn=%#x psn=%d resources=%d", rtr.Route.LocalGID, rtr.Route.RemoteGID,
		rtr.Route.GIDIndex, rtr.Route.MTU.Bytes(), uint32(rtr.RemoteQPN), rtr.ReceivePSN, rtr.ResponderResources)
	if alt := rtr.Alternate; !alt.IsZero() {
		s.printf("     alternate %v -> %v port=%d ack-timeout=%d", alt.LocalGID, alt.RemoteGID, alt.PortNum, alt.AckTimeout)
	}
	s.printf("RTS  %+v", i.RTS())
	return nil
}

// stall lets time pass for the others, and then has a node run its timers late.
func (s *scenario) stall(n *node, a args) {
	all := s.nodes
	s.nodes = slices.DeleteFunc(slices.Clone(all), func(other *node) bool { return other == n })
	s.advance(args{"": a["for"]})
	s.nodes = all
	s.setTime(s.now)
	n.m.Expire(100)
}

func (s *scenario) advance(a args) {
	until := s.now.add(time.Hour)
	if d, err := time.ParseDuration(a[""]); err == nil {
		until = s.now.add(d)
		defer s.setTime(until)
	}
	for start := s.now; s.deadline() <= until; {
		s.setTime(s.deadline())
		mark := s.out.Len()
		for _, n := range s.nodes {
			n.m.Expire(100)
		}
		s.settle(a)
		if all := s.out.String(); len(all) > mark {
			s.out.Reset()
			fmt.Fprintf(&s.out, "%s+%v\n%s", all[:mark], time.Duration(s.now-start).Round(time.Millisecond), all[mark:])
		}
		if a[""] == "next-timer" {
			break
		}
	}
}

// replay sends the last message of a kind again, perhaps altered or from another node.
func (s *scenario) replay(a args) {
	p := s.last[a[""]]
	if a.has("from") {
		p.from = s.node(a["from"])
		p.Path.LocalGID = p.from.gid(0)
	}
	if a.has("byte") {
		p.MAD[24+a.number("byte", 0)] ^= byte(a.number("xor", 1))
	}
	s.flight = append(s.flight, p)
}

func (s *scenario) counters(n *node) {
	c := n.m.Counters(1)
	for k := range Kind(NumKinds) {
		if c.Sent[k]+c.Received[k] > 0 {
			s.printf("%v: sent %d, received %d", k, c.Sent[k], c.Received[k])
		}
	}
	for r := range DropReason(NumDropReasons) {
		if c.Drops[r] > 0 {
			s.printf("dropped as %v: %d", r, c.Drops[r])
		}
	}
	s.printf("retries %d, duplicates %d", c.Retries, c.Duplicates)
}

// changes describes what has happened to the named endpoints since it last looked.
func (s *scenario) changes() string {
	events := map[*named]string{}
	for _, n := range s.nodes {
		s.flush(n, func(d *Delivery) {
			text := ", event " + d.Kind.String()
			if d.Listener != 0 {
				text += " on " + s.name(n, d.Listener).name
			}
			if data := bytes.TrimRight(d.PrivateData(), "\x00"); len(data) > 0 {
				text += fmt.Sprintf(" %q", data)
			}
			events[s.name(n, d.Endpoint)] += text
		})
	}
	var parts []string
	for _, e := range s.endpoints {
		state := "freed"
		if snap, ok := e.node.m.Inspect(Slot(e.handle)); ok && snap.Handle == e.handle {
			state = snap.Info.State.String()
		}
		if state != e.state || events[e] != "" {
			parts = append(parts, e.name+": "+state+events[e])
		}
		e.state = state
	}
	return strings.Join(parts, "; ")
}

func (s *scenario) settle(a args) {
	if text := s.changes(); text != "" {
		s.printf("%s", text)
	}
	for len(s.flight) > 0 && !a.has("hold") {
		p, arrow := s.flight[0], "->"
		s.flight = s.flight[1:]
		attr := p.MAD.Attr().String()
		if !a.has(attr) {
			s.last[attr] = p // a replay, which names its message, is not the original
		}
		if a["dup"] == attr {
			s.flight, a["dup"] = slices.Insert(s.flight, 0, p), ""
		}
		switch a["drop"] {
		case attr:
			arrow, a["drop"] = "-x", ""
		case "all":
			arrow = "-x"
		default:
			s.arrive(&p)
		}
		s.printf("%s", strings.TrimSpace(fmt.Sprintf("%s %s %c  %-5s %s", p.from.name, arrow, 'a'-1+p.Path.RemoteGID[15], describe(&p.MAD), s.changes())))
	}
}

func describe(msg *mad.MAD) string {
	_, body, _ := mad.Decode(msg[:])
	switch b := body.(type) {
	case *mad.REJ:
		if b.Reason == mad.RejectConsumer && b.InfoLength > 0 {
			return fmt.Sprintf("REJ (%v, %q)", b.Reason, b.Info[:b.InfoLength])
		}
		return fmt.Sprintf("REJ (%v)", b.Reason)
	case *mad.MRA:
		return fmt.Sprintf("MRA (%v)", b.ServiceTimeout.Duration().Round(time.Millisecond))
	case *mad.APR:
		return fmt.Sprintf("APR (%v)", b.Status)
	case *mad.SIDRRep:
		return fmt.Sprintf("SIDR_REP (%v, QP %#x)", b.Status, uint32(b.QPN))
	case *mad.REP:
		if b.Failover != mad.FailoverAccepted {
			return "REP (no failover)"
		}
	}
	return msg.Attr().String()
}
