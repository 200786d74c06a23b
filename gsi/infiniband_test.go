package gsi

import (
	"encoding/binary"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// fakePort is an InfiniBand port's sysfs that counts its reads.
type fakePort struct {
	active     bool
	lid, sm    mad.LID
	gid        mad.GID
	table      []mad.PKey
	pkeysAsked int
}

func (p *fakePort) Active() bool         { return p.active }
func (p *fakePort) LID() mad.LID         { return p.lid }
func (p *fakePort) SM() (mad.LID, uint8) { return p.sm, 0 }
func (p *fakePort) GID(uint8) mad.GID    { return p.gid }
func (p *fakePort) PKeyTableSize() int   { return 128 }

func (p *fakePort) PKey(index uint16) mad.PKey {
	p.pkeysAsked++
	if int(index) >= len(p.table) {
		return 0
	}
	return p.table[index]
}

func activePort() *fakePort {
	return &fakePort{active: true, lid: 5, sm: 1, gid: mad.GID{0xfe, 0xc0, 15: 7}, table: []mad.PKey{0x8001, 0x7fff, 0x8002}}
}

func (p *fakePort) describe(spec Spec, child mad.PKey, known *Link) (*Link, error) {
	l := &Link{Spec: spec}
	return l, l.readInfiniBand(p, &netdev{childPKey: child}, known)
}

func TestPKeyTableIsSearchedOnlyAfterAChange(t *testing.T) {
	p, spec := activePort(), Spec{PKey: 0x8002}
	first := Must(p.describe(spec, 0x8002, nil))(t)
	p.pkeysAsked = 0
	Equal(t, "the link again", Must(p.describe(spec, 0x8002, first))(t), first)
	Equal(t, "the entries read", p.pkeysAsked, 1)
	p.table = []mad.PKey{0x8001, 0x8002}
	Equal(t, "the index in a new table", Must(p.describe(spec, 0x8002, first))(t).PKeyIndex, 1)
	p.table = p.table[:1]
	Is(t, Err(p.describe(spec, 0x8002, first)), ErrNotReady)
}

// administrator is a umad file that counts the queries written to it. Each is answered with a path to lid, unless that is zero.
type administrator struct {
	*io.PipeReader
	answers      *io.PipeWriter
	lid, queries atomic.Uint32
}

func (a *administrator) Write(b []byte) (int, error) {
	a.queries.Add(1)
	if a.lid.Load() == 0 {
		return len(b), nil
	}
	const dlidAt = 56 + 40
	packet := *(*umadPacket)(unsafe.Pointer(&b[0]))
	header := packet.mad.Header()
	header.Method = mad.MethodGetResp
	packet.mad.SetHeader(header)
	binary.BigEndian.PutUint16(packet.mad[dlidAt:], uint16(a.lid.Load()))
	return a.answers.Write(packet.bytes())
}

func newAdministrator(t *testing.T) (*administrator, *SA) {
	a := &administrator{}
	a.PipeReader, a.answers = io.Pipe()
	a.lid.Store(7)
	sa := newSA(a, 0, Must(activePort().describe(Spec{PKey: 0x8001}, 0, nil))(t), time.Second)
	t.Cleanup(sa.Close)
	return a, sa
}

func pathTo(peer int) mad.PathRequest {
	return mad.PathRequest{SGID: mad.GID{1}, DGID: mad.GID{byte(peer >> 8), byte(peer)}, PKey: 0x8001}
}

func TestPathFollowsALID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, sa := newAdministrator(t)
		var askers errgroup.Group
		for range 20 {
			askers.Go(func() error { return Err(sa.PathFor(t.Context(), pathTo(1))) })
		}
		OK(t, askers.Wait())
		Equal(t, "the queries for 20 askers", a.queries.Load(), 1)

		a.lid.Store(8)
		time.Sleep(saPathFresh)
		Equal(t, "the LID after it has changed", Must(sa.PathFor(t.Context(), pathTo(1)))(t).DLID, 8)
		a.lid.Store(0)
		time.Sleep(saPathFresh)
		Equal(t, "the LID without an administrator", Must(sa.PathFor(t.Context(), pathTo(1)))(t).DLID, 8)
		time.Sleep(saPathLife)
		Fails(t, Err(sa.PathFor(t.Context(), pathTo(1))), "did not answer 4 queries")
	})
}

func TestFullPathCacheKeepsWhatIsInUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, sa := newAdministrator(t)
		queriesFor := func(peer int) uint32 {
			before := a.queries.Load()
			Must(sa.PathFor(t.Context(), pathTo(peer)))(t)
			return a.queries.Load() - before
		}
		for peer := range maxSAPaths {
			queriesFor(peer)
		}
		Equal(t, "the queries for the first peer", queriesFor(0), 0)
		Equal(t, "the queries for one peer too many", queriesFor(maxSAPaths), 1)
		Equal(t, "the queries for the first peer, which was just used", queriesFor(0), 0)
		Equal(t, "the queries for the second, which was not", queriesFor(1), 1)
	})
}
