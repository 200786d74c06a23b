package gsi

import (
	"fmt"
	"io"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// fakePort is an InfiniBand port's sysfs, which no virtual device has.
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

func TestPartitionOfAnInterface(t *testing.T) {
	for want, c := range map[string]struct {
		spec  Spec
		child mad.PKey
	}{
		"0x8001 at 0, interface 0x8001": {Spec{PKey: mad.DefaultPKey, OwnPKey: true}, 0},
		"0x8002 at 2, interface 0x8002": {Spec{PKey: mad.DefaultPKey, OwnPKey: true}, 0x8002},
		"0x7fff at 1, interface 0x8001": {Spec{PKey: mad.DefaultPKey}, 0},
	} {
		l := Must(activePort().describe(c.spec, c.child, nil))(t)
		Equal(t, "the partition", fmt.Sprintf("%v at %d, interface %v", l.Granted, l.PKeyIndex, l.InterfacePKey), want)
	}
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

func TestPortThatIsDownKeepsItsAddress(t *testing.T) {
	spec := Spec{PKey: 0x8002}
	up := Must(activePort().describe(spec, 0, nil))(t)
	withoutManager := activePort()
	withoutManager.sm = 0
	for _, down := range []*fakePort{{lid: mad.PermissiveLID, gid: mad.GID{0xfe, 0x80, 15: 7}, table: []mad.PKey{0xffff}}, {}, withoutManager} {
		Is(t, Err(down.describe(spec, 0, nil)), ErrNotReady)
		during := Must(down.describe(spec, 0, up))(t)
		Equal(t, "up", during.Up, false)
		Equal(t, "the link afterwards", Must(activePort().describe(spec, 0, during))(t), up)
		during.Up = true
		Equal(t, "the link meanwhile, but for that", during, up)
	}
}

// grhPort is a umad file of a port that refuses an address without a global route
// header, as rdma_check_ah_attr does. Its administrator echoes each query.
type grhPort struct {
	*io.PipeReader
	answers *io.PipeWriter
	writes  []string
}

func (p *grhPort) Write(b []byte) (int, error) {
	packet := *(*umadPacket)(unsafe.Pointer(&b[0]))
	if packet.grhPresent == 0 {
		p.writes = append(p.writes, "refused")
		return 0, unix.EINVAL
	}
	p.writes = append(p.writes, packet.gid.String())
	header := packet.mad.Header()
	header.Method = mad.MethodGetResp
	packet.mad.SetHeader(header)
	return p.answers.Write(packet.bytes())
}

func TestAdministratorBehindAGRH(t *testing.T) {
	port := &grhPort{}
	port.PipeReader, port.answers = io.Pipe()
	sa := newSA(port, 0, Must(activePort().describe(Spec{PKey: 0x8001}, 0, nil))(t), time.Minute)
	defer sa.Close()
	for peer := range byte(2) {
		Must(sa.PathFor(Context(t), mad.PathRequest{SGID: mad.GID{1}, DGID: mad.GID{peer}, PKey: 0x8001}))(t)
	}
	Equal(t, "the writes", port.writes, []string{"refused", "fec0::200:0:0:2", "fec0::200:0:0:2"})
}

func TestFullPathCacheKeepsWhatIsInUse(t *testing.T) {
	port := &grhPort{}
	port.PipeReader, port.answers = io.Pipe()
	sa := newSA(port, 0, Must(activePort().describe(Spec{PKey: 0x8001}, 0, nil))(t), time.Minute)
	defer sa.Close()
	queriesFor := func(peer int) int {
		before := len(port.writes)
		Must(sa.PathFor(t.Context(), mad.PathRequest{SGID: mad.GID{1}, DGID: mad.GID{byte(peer >> 8), byte(peer)}, PKey: 0x8001}))(t)
		return len(port.writes) - before
	}
	for peer := range maxSAPaths {
		queriesFor(peer)
	}
	Equal(t, "the queries for the first peer", queriesFor(0), 0)
	Equal(t, "the queries for one peer too many", queriesFor(maxSAPaths), 1)
	Equal(t, "the queries for the first peer, which was just used", queriesFor(0), 0)
	Equal(t, "the queries for the second, which was not", queriesFor(1), 1)
}
