package discovery

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// story drives a table on a made-up clock, and writes down what it does.
type story struct {
	*Table
	now    cep.Time
	probes int
	log    []string
}

const start = cep.Time(time.Hour)

var peer = Peer{GID: mad.GID{1}}

func newStory() *story {
	return &story{Table: New(Config{FirstWait: 30 * time.Millisecond, RefusalWait: 400 * time.Millisecond}), now: start}
}

func (s *story) note(format string, args ...any) {
	s.log = append(s.log, fmt.Sprint(time.Duration(s.now-start), " ")+fmt.Sprintf(format, args...))
}

func (s *story) drain() {
	ready := s.Ready()
	s.probes += len(ready.Probes)
	for _, o := range ready.Outcomes {
		s.note("%d %s, agent %t", requestOf(&o.MAD), [...]string{"unsent", "refusal"}[o.Kind], o.HasAgent)
	}
}

func (s *story) wait(d time.Duration) {
	until := s.now + cep.Time(d)
	for s.Deadline() <= until {
		s.now = s.Deadline()
		s.Expire(s.now)
		s.drain()
	}
	s.now = until
}

func (s *story) dial(id mad.CommID) {
	var d cep.Datagram
	(&mad.REQ{LocalID: id}).Encode(&d.MAD)
	s.note("%d %s", id, [...]string{"to the agent", "the other way", "held"}[s.Route(s.now, peer, &d)])
	s.drain()
}

func (s *story) refuse(id mad.CommID) {
	var d cep.Datagram
	(&mad.REJ{IDPair: mad.IDPair{RemoteID: id}}).Encode(&d.MAD)
	if !s.Refused(s.now, peer, &d) {
		s.note("%d refused", id)
	}
	s.drain()
}

func (s *story) agentSpeaks() {
	s.AgentSpoke(s.now, peer)
	s.drain()
}

func (s *story) is(t *testing.T, want ...string) {
	t.Helper()
	Equal(t, "the story", strings.Join(s.log, "\n"), strings.Join(want, "\n"))
	Equal(t, "what is still held", s.held+len(s.searches), 0)
}

func TestOnlyTheFirstDialToAKernelWaits(t *testing.T) {
	s := newStory()
	s.dial(1)
	s.wait(10 * time.Millisecond)
	s.dial(2)
	s.wait(time.Hour - 10*time.Millisecond)
	s.dial(3)
	s.dial(4)
	s.is(t, "0s 1 held", "10ms 2 held", "30ms 1 unsent, agent false", "30ms 2 unsent, agent false", "1h0m0s 3 the other way", "1h0m0s 4 the other way")
	Equal(t, "the probes", s.probes, 3)

	// The last of them finds an agent that has come since.
	s.agentSpeaks()
	Equal(t, "the peer has an agent", s.HasAgent(s.now, peer), true)
}

func TestAnAgentEndsTheWait(t *testing.T) {
	s := newStory()
	s.dial(1)
	s.dial(1)
	s.wait(time.Millisecond)
	s.agentSpeaks()
	s.dial(2)
	s.is(t, "0s 1 held", "0s 1 held", "1ms 1 unsent, agent true", "1ms 2 to the agent")
}

func TestASilentAgentIsPassedOverAndAwaited(t *testing.T) {
	for _, returns := range []bool{true, false} {
		s := newStory()
		s.agentSpeaks()
		s.dial(2)
		s.wait(time.Second)
		s.dial(1)
		s.wait(time.Second)
		s.refuse(1)
		s.wait(20 * time.Second)
		end := "32s 1 refusal, agent false"
		if returns {
			s.agentSpeaks()
			end = "22s 1 refusal, agent true"
		}
		s.wait(time.Minute)
		s.is(t, "0s 2 to the agent", "1s 1 held", "2s 1 unsent, agent false", end)
	}
}

func TestRefusalsStandAfterASearch(t *testing.T) {
	s := newStory()
	s.refuse(1)
	s.wait(time.Second)
	s.refuse(2)
	s.wait(5 * time.Second)
	s.refuse(3)
	s.wait(time.Second)
	s.is(t, "400ms 1 refusal, agent false", "1s 2 refused", "6.4s 3 refusal, agent false")
}

func TestOnlyAnAnswerShowsAKernel(t *testing.T) {
	s := newStory()
	s.dial(1)
	s.wait(time.Second)
	Equal(t, "silence alone shows a kernel", s.KernelOnly(s.now, peer), false)
	s.KernelSpoke(peer)
	Equal(t, "its answer does", s.KernelOnly(s.now, peer), true)
}

func TestOurOwnStallIsNoSilence(t *testing.T) {
	s := newStory()
	s.refuse(1)
	s.now += cep.Time(time.Minute)
	s.Expire(s.now)
	s.drain()
	s.agentSpeaks()
	s.is(t, "1m0s 1 refusal, agent true")
}

func TestLimits(t *testing.T) {
	s := newStory()
	for id := range mad.CommID(maxHeld + 1) {
		s.dial(id + 1)
	}
	Contains(t, s.log[maxHeld], "to the agent")
	for lid := range mad.LID(maxPeers + 10) {
		s.AgentSpoke(s.now, Peer{LID: lid})
	}
	Equal(t, "the peers remembered", s.peers.Len(), maxPeers)
}
