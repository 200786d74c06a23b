package cep

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// recipes bring an endpoint into each state. The first word names it.
var recipes = func() map[cm.State]string {
	const (
		asked    = "listen b1; connect a1->b alt=1"
		replied  = asked + "; accept b2"
		up       = replied + "; accept a1"
		detoured = up + "; load-alternate a1->b alt=1 to-alt=0"
		queried  = "register b1 notify; query a1->b"
	)
	return map[cm.State]string{
		cm.Idle: "a1 create a1", cm.Listen: "b1 listen b1", cm.Registered: "b1 register b1 notify",
		cm.REQSent: "a1 " + asked, cm.REQRcvd: "b2 " + asked,
		cm.REPWait: "a1 " + asked + "; mra b2 service=20", cm.MRAREQSent: "b2 " + asked + "; mra b2 service=20",
		cm.REPRcvd: "a1 " + replied, cm.REPSent: "b2 " + replied,
		cm.MRAREPSent: "a1 " + replied + "; mra a1 service=20", cm.MRAREPRcvd: "b2 " + replied + "; mra a1 service=20",
		cm.Established: "a1 " + up, cm.LAPSent: "a1 " + detoured, cm.LAPRcvd: "b2 " + detoured,
		cm.MRALAPRcvd: "a1 " + detoured + "; mra b2 service=20", cm.MRALAPSent: "b2 " + detoured + "; mra b2 service=20",
		cm.DREQSent: "a1 " + up + "; disconnect a1", cm.DREQRcvd: "b2 " + up + "; disconnect a1",
		cm.SimDREQRcvd: "a1 " + up + "; disconnect a1 drop=DREQ; disconnect b2 drop=DREP",
		cm.TimeWait:    "a1 " + up + "; disconnect a1; disconnect b2",
		cm.SIDRReqSent: "a1 " + queried, cm.SIDRReqRcvd: "b2 " + queried,
	}
}()

func (s *scenario) script(text string) {
	for line := range strings.SplitSeq(text, "; ") {
		command, words, _ := datadriven.ParseLine(line)
		s.run(command, parseArgs(words))
	}
}

// message is what the endpoint's peer would send.
func message(e *endpoint, on input) (msg mad.MAD) {
	ids := mad.IDPair{LocalID: cmp.Or(e.RemoteID, 77), RemoteID: e.LocalID}
	map[input]mad.Message{
		msgREQ: &mad.REQ{LocalID: ids.LocalID}, msgSIDRReq: &mad.SIDRReq{RequestID: ids.LocalID},
		msgREP: &mad.REP{IDPair: ids, QPN: 0x99}, msgRTU: &mad.RTU{IDPair: ids},
		msgMRAREQ: &mad.MRA{IDPair: ids, ServiceTimeout: 22},
		msgMRAREP: &mad.MRA{IDPair: ids, ServiceTimeout: 22, Subject: mad.SubjectREP},
		msgMRALAP: &mad.MRA{IDPair: ids, ServiceTimeout: 22, Subject: mad.SubjectLAP},
		msgREJ:    &mad.REJ{IDPair: ids, Reason: mad.RejectConsumer},
		msgDREQ:   &mad.DREQ{IDPair: ids, RemoteQPN: e.LocalQPN}, msgDREP: &mad.DREP{IDPair: ids},
		msgLAP: &mad.LAP{IDPair: ids}, msgAPR: &mad.APR{IDPair: ids}, msgSIDRRep: &mad.SIDRRep{RequestID: e.LocalID},
	}[on].Encode(&msg)
	e.stamp(&msg)
	return msg
}

// provoke gives one input to an endpoint. It returns false if the pair cannot occur.
func provoke(s *scenario, name string, on input) (bool, error) {
	n, h := s.endpoint(name)
	e, peer := n.m.slots.at(Slot(h)), map[byte]string{'a': "b", 'b': "a"}[name[0]]
	switch {
	case e.state.Listening() && (on == msgREQ || on == msgSIDRReq):
		s.script(map[input]string{msgREQ: "connect a1->b hold", msgSIDRReq: "query a1->b hold"}[on])
		s.arrive(&s.flight[0])
	case on == msgCrossedREQ:
		// Only a peer-to-peer connect can be crossed.
		if e.state != cm.REQSent && e.state != cm.REPWait {
			return false, nil
		}
		e.set(peerToPeer, true)
		n.m.crossing[crossKey{e.peer, e.ServiceID}] = e.slot
		s.script("connect b9->a peer hold")
		s.arrive(&s.flight[0])
	case on < callListen:
		// No message names an endpoint without IDs, and a request never names its own side's.
		if e.port == 0 || e.RemoteID == 0 && (on == msgREQ || on == msgSIDRReq) {
			return false, nil
		}
		n.m.Receive(&Datagram{Port: e.port, Path: e.Primary.Path, MAD: message(e, on)})
	case on >= timerRetry:
		if e.timer == 0 || on == timerRetry && n.m.timers[e.timer-1].at == e.giveUp {
			return false, nil
		}
		// The retries before a deadline are skipped, which must not look like a stall.
		if on == timerExpired {
			n.m.arm(e, e.giveUp)
		}
		n.m.SetTime(n.m.timers[e.timer-1].at)
		n.m.Expire(1)
	case on == callPortClosing || on == callPortGone:
		for _, p := range n.ports {
			map[input]func(PortID){callPortClosing: n.m.ClosePort, callPortGone: n.m.RemovePort}[on](p.ID)
		}
	default:
		command := strings.NewReplacer(" ", "-", "delay", "mra").Replace(on.String())
		return true, s.verb(command, args{"": name + "->" + peer, "port": "4421", "alt": "1", "to-alt": "0"})
	}
	return true, nil
}

// TestEveryPair gives every input to every state, and compares the outcome with
// testdata/pairs, and with the rule's own list of the states it can lead to.
func TestEveryPair(t *testing.T) {
	datadriven.RunTest(t, "testdata/pairs", func(t *testing.T, d *datadriven.TestData) string {
		var state cm.State
		if err := state.UnmarshalText([]byte(d.Cmd)); err != nil {
			t.Fatal(err)
		}
		var out strings.Builder
		rest := map[string][]string{}
		for on := range numInputs {
			if text := outcomeOf(t, state, on); strings.HasPrefix(text, "(") {
				rest[text] = append(rest[text], on.String())
			} else {
				fmt.Fprintf(&out, "%-17s %s\n", on, text)
			}
		}
		for _, text := range slices.Sorted(maps.Keys(rest)) {
			fmt.Fprintf(&out, "%s %s\n", text, strings.Join(rest[text], ", "))
		}
		return out.String()
	})
	golden, err := os.ReadFile("testdata/pairs")
	if got := bytes.Count(golden, []byte("\n----\n")); err != nil || got != cm.NumStates {
		t.Fatalf("testdata/pairs covers %d states of %d (%v)", got, cm.NumStates, err)
	}
}

func outcomeOf(t *testing.T, state cm.State, on input) string {
	s := &scenario{}
	s.start(nil)
	name, script, _ := strings.Cut(recipes[state], " ")
	s.script(script)
	if on == callHandOff && name == "b2" {
		s.script(map[bool]string{false: "listen b8 port=4421", true: "register b8 port=4421 notify"}[state == cm.SIDRReqRcvd])
	}
	n, h := s.endpoint(name)
	e := n.m.slots.at(Slot(h))
	if e.state != state {
		t.Fatalf("the recipe for %v gives %v", state, e.state)
	}
	before, _ := n.m.Record(nil, e.slot)
	drops := n.m.Counters(1).Drops[DropUnexpected]

	possible, err := provoke(s, name, on)
	after, _ := n.m.Record(nil, e.slot)
	var code cm.Code
	switch {
	case !possible:
		return "(cannot occur)"
	case errors.As(err, &code):
		if !bytes.Equal(before, after) || len(n.m.Ready.Send)+len(n.m.Ready.Events) > 0 {
			t.Errorf("%v in %v failed, yet changed something", on, state)
		}
		return "(" + code.Error() + ")"
	case n.m.Counters(1).Drops[DropUnexpected] > drops:
		return "(dropped)"
	}
	if r := table[state][on]; e.state != state && !slices.Contains(r.into, e.state) {
		t.Errorf("%v in %v led to %v, which its rule does not list", on, state, e.state)
	}
	text := map[bool]string{true: e.state.String(), false: "freed"}[e.live()]
	for _, d := range n.m.Ready.Send {
		text += ", sends " + describe(&d.MAD)
	}
	for _, ev := range n.m.Ready.Events {
		if Slot(ev.Endpoint) == e.slot || ev.Listener == h {
			text += ", event " + ev.Kind.String()
		}
	}
	return text
}

func TestNoPairHasTwoRules(t *testing.T) {
	seen := map[[2]uint8]bool{}
	for _, r := range rules() {
		for _, s := range r.in {
			if pair := [2]uint8{uint8(s), uint8(r.on)}; seen[pair] {
				t.Errorf("%v has two rules for %v", s, r.on)
			} else {
				seen[pair] = true
			}
		}
	}
}

// TestDiagram keeps the diagram in the docs equal to the table.
func TestDiagram(t *testing.T) {
	const page, opening = "../docs/states.md", "```mermaid\nstateDiagram-v2\n"
	labels := map[string][]string{}
	for _, r := range rules() {
		for _, from := range r.in {
			for _, to := range r.into {
				// Destroy and port removal leave every state, and would hide the rest.
				if edge := fmt.Sprintf("%v --> %v", from, to); from != to && (r.on < callDestroy || r.on > callPortGone) {
					labels[edge] = append(labels[edge], r.on.String())
				}
			}
		}
	}
	want := opening
	for _, edge := range slices.Sorted(maps.Keys(labels)) {
		want += "    " + edge + ": " + strings.Join(labels[edge], ", ") + "\n"
	}
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	head, tail, _ := strings.Cut(string(text), opening)
	_, tail, _ = strings.Cut(tail, "```")
	if fresh := head + want + "```" + tail; flag.Lookup("rewrite").Value.String() == "true" {
		if err := os.WriteFile(page, []byte(fresh), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if fresh != string(text) {
		t.Errorf("%s is stale: run go test ./cep -run Diagram -rewrite", page)
	}
}
