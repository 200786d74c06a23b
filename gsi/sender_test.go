package gsi

import (
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// fakeUmad is a device's umad files, as ib_umad_write has them: a write to a dead
// neighbour holds its file for a second, and fails.
type fakeUmad struct {
	mu       sync.Mutex
	open     int
	dead     map[mad.GID]bool
	inFlight int
	sent     []byte
}

type fakeFile struct{ *fakeUmad }

func (u *fakeUmad) sender(t *testing.T) *sender {
	return Must(newSender(NewPool(PoolConfig{Increment: 64, Maximum: 1 << 16}), func() (writer, error) {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.open++
		return fakeFile{u}, nil
	}))(t)
}

func (f fakeFile) Write(d *Datagram) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.dead[d.RemoteGID]:
		f.mu.Unlock()
		time.Sleep(time.Second)
		f.mu.Lock()
		return unix.ETIMEDOUT
	case f.inFlight > 0:
		f.inFlight--
		return unix.EINVAL
	}
	f.sent = append(f.sent, d.MAD[0])
	return nil
}

func (f fakeFile) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.open--
}

func (u *fakeUmad) state() (sent string, open int) {
	synctest.Wait()
	u.mu.Lock()
	defer u.mu.Unlock()
	return string(u.sent), u.open
}

func sendTo(s *sender, peer byte, marks string) (failed int) {
	var batch []*Datagram
	for _, mark := range []byte(marks) {
		d := s.pool.Get()
		*d = Datagram{RemoteGID: mad.GID{peer}, MAD: mad.MAD{mark}}
		batch = append(batch, d)
	}
	return s.Send(batch)
}

// The clock is synctest's, so the times are exact.
func TestDeadNeighboursHoldNobodyUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := &fakeUmad{dead: map[mad.GID]bool{}}
		s := u.sender(t)
		sendTo(s, 0, "a")
		synctest.Wait()
		u.mu.Lock()
		for peer := range byte(200) {
			u.dead[mad.GID{peer + 1}] = true
		}
		u.mu.Unlock()
		for peer := range byte(200) {
			sendTo(s, peer+1, "xx")
		}
		want := "a"
		for range 50 {
			sendTo(s, 0, "bc")
			want += "bc"
			time.Sleep(3 * stuckAfter)
			sent, _ := u.state()
			Equal(t, "what has left", sent, want)
			time.Sleep(50 * time.Millisecond)
		}
		time.Sleep(time.Minute)
		_, open := u.state()
		Equal(t, "the files in the end", open, 1)
		_, inUse := s.pool.Usage()
		Equal(t, "the datagrams out of the pool", inUse, 0)
		s.Close()
	})
}

func TestSenderRepeatsAndFlushes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := &fakeUmad{inFlight: 3, dead: map[mad.GID]bool{{9}: true}}
		s := u.sender(t)
		sendTo(s, 9, "xyz")
		time.Sleep(2 * time.Second)
		Equal(t, "the failures reported", sendTo(s, 1, "abc"), 3)
		s.Close()
		sent, open := u.state()
		Equal(t, "what has left", sent, "abc")
		Equal(t, "the files", open, 0)
	})
}

// One pod's dead neighbours fill the port's queues and take every worker that they may.
func TestPodsThatShareAPortDoNotWaitForEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := &fakeUmad{dead: map[mad.GID]bool{}}
		for peer := range byte(250) {
			u.dead[mad.GID{peer + 1}] = true
		}
		s := u.sender(t)
		defer s.Close()
		failed := 0
		for peer := range byte(250) {
			failed += sendTo(s, peer+1, strings.Repeat("x", 100))
		}
		Equal(t, "the queues have overflowed", failed > 0, true)
		time.Sleep(time.Second / 2)
		sendTo(s, 250, strings.Repeat("x", 100))
		first := s.pool.Get()
		*first = Datagram{GIDIndex: 1, MAD: mad.MAD{'a'}}
		s.Send([]*Datagram{first})
		time.Sleep(3 * stuckAfter)
		sent, _ := u.state()
		Equal(t, "the other pod's first message to a new peer", sent, "a")
	})
}
