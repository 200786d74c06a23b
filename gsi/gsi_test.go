package gsi

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(Main(m, false)) }

func TestPoolGrowsToItsMaximum(t *testing.T) {
	p := NewPool(PoolConfig{Preallocated: 4, LowWater: 1, Increment: 3, Maximum: 9})
	var sizes []int
	var out []*Datagram
	for d := p.Get(); d != nil; d = p.Get() {
		size, _ := p.Usage()
		sizes, out = append(sizes, size), append(out, d)
	}
	Equal(t, "the sizes", sizes, []int{4, 4, 4, 7, 7, 7, 9, 9, 9})
	p.Put(out...)
	Equal(t, "size and use", fmt.Sprint(p.Usage()), "9 0")
}

func TestScreen(t *testing.T) {
	for h, want := range map[mad.Header]string{
		{Version: 2, Method: mad.MethodSend, Attr: mad.AttrREQ}:              "pass",
		{Version: 1, Method: mad.MethodSend, Attr: mad.AttrREQ}:              "drop",
		{Version: 2, Method: mad.MethodGetResp, Attr: mad.AttrClassPortInfo}: "drop",
		{Version: 2, Method: mad.MethodGet, Attr: mad.AttrClassPortInfo}:     "0x81 0x0 tid 9 capabilities 0x3200",
		{Version: 2, Method: mad.MethodSet, Attr: mad.AttrClassPortInfo}:     "0x81 0xc tid 9 capabilities 0x0",
		{Version: 1, Method: mad.MethodGet, Attr: mad.AttrClassPortInfo}:     "0x81 0x4 tid 9 capabilities 0x0",
	} {
		var msg mad.MAD
		h.BaseVersion, h.Class, h.TID = 1, mad.ClassCM, 9
		msg.SetHeader(h)
		reply, ok := Screen(&msg, 20)
		got := map[bool]string{true: "pass", false: "drop"}[ok]
		if reply != nil {
			var info mad.ClassPortInfo
			info.Decode(reply)
			got = fmt.Sprintf("%#x %#x tid %d capabilities %#x", reply.Header().Method, reply.Header().Status, reply.Header().TID, info.CapabilityMask)
		}
		Equal(t, fmt.Sprintf("%+v", h), got, want)
	}
}

// Soft-RoCE has neither v1 GIDs nor VLANs here, so this table is laid out as an HCA's.
func TestGIDChoice(t *testing.T) {
	port := sysfs.RDMAPort{FS: sysfs.FS(t.TempDir()), Device: "mlx5_0", Num: 1}
	for index, entry := range map[int][3]string{
		0: {"::ffff:192.0.2.1", "RoCE v2", "net1.7"}, 2: {"::ffff:192.0.2.1", "IB/RoCE v1", "net1"}, 3: {"::ffff:192.0.2.1", "RoCE v2", "net1"},
		4: {"::ffff:192.0.2.9", "RoCE v2", "net1"}, 20: {"2001:db8::1", "IB/RoCE v1", "net1"},
	} {
		for i, dir := range []string{"gids", "gid_attrs/types", "gid_attrs/ndevs"} {
			OK(t, atomicfile.Write(fmt.Sprintf("%s/class/infiniband/mlx5_0/ports/1/%s/%d", port.FS, dir, index), []byte(entry[i]+"\n"), 0o600))
		}
	}
	link := Link{Spec: Spec{IfName: "net1"}}
	link.readGIDs(port, []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("192.0.2.2")})
	Equal(t, "the GIDs", fmt.Sprint(link.Addresses, link.Missing), "[{192.0.2.1 3 192.0.2.1} {2001:db8::1 20 2001:db8::1}] [192.0.2.2]")
	gid, _ := GIDOfNeighbour(Must(net.ParseMAC("80:00:00:48:fe:80:00:00:00:00:00:00:02:00:00:00:00:00:00:07"))(t))
	Equal(t, "an IPoIB neighbour's GID", gid.String(), "fe80::200:0:0:7")
}

// simulated is a port of ibsim's fabric, reached through testdata/relay.c.
type simulated struct {
	link    Link
	table   []mad.PKey
	gid     mad.GID
	socket  *os.File
	process *Process
}

func simulate(t *testing.T, ns *netns.NS, relay, host string) *simulated {
	ends := Must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0))(t)
	OK(t, unix.SetNonblock(ends[0], true))
	cmd := exec.Command("ibsim-run", relay)
	cmd.Dir, cmd.Env, cmd.ExtraFiles = t.TempDir(), append(os.Environ(), "SIM_HOST="+host), []*os.File{os.NewFile(uintptr(ends[1]), "relay")}
	s := &simulated{socket: os.NewFile(uintptr(ends[0]), "umad"), process: Start(t, ns, cmd)}
	s.process.Await(t, "ready")
	// The simulator writes the port's sysfs under its client's folder.
	port := sysfs.FS(Must(filepath.Glob(cmd.Dir + "/sys-*/sys"))(t)[0]).RDMAPorts("")[0]
	s.link.Device, s.link.LID, s.gid = port.Device, port.LID(), port.GID(0)
	s.link.SMLID, s.link.SMSL = port.SM()
	query := exec.Command("ibsim-run", "smpquery", "pkeys", fmt.Sprint(s.link.LID))
	query.Dir = cmd.Dir
	for _, word := range regexp.MustCompile(`0x[0-9a-f]{4}\b`).FindAllString(Must(testnet.Output(ns, query))(t), -1) {
		s.table = append(s.table, mad.PKey(Must(strconv.ParseUint(word, 0, 16))(t)))
	}
	return s
}

func TestAgainstOpenSM(t *testing.T) {
	Need(t, "ibsim", "ibsim-run", "opensm", "smpquery")
	ns, dir, ctx := Must(netns.New())(t), t.TempDir(), Context(t)
	defer ns.Close()
	Sh(t, ns, "cc -Wall -Wextra -Werror -o %s/relay testdata/relay.c -libumad", dir)
	Start(t, ns, exec.Command("ibsim", "-s", "-n", "testdata/fabric.net")).Await(t, "Network simulator ready")
	sm := exec.Command("ibsim-run", "opensm", "-P", Must(filepath.Abs("testdata/partitions.conf"))(t), "-f", "stdout",
		"--qos", "--qos_policy_file", Must(filepath.Abs("testdata/qos-policy.conf"))(t))
	sm.Dir, sm.Env = dir, append(os.Environ(), "OSM_CACHE_DIR="+dir, "OSM_TMP_DIR="+dir)
	manager := Start(t, ns, sm)
	manager.Await(t, "SUBNET UP")
	full, limited, other := simulate(t, ns, dir+"/relay", "full"), simulate(t, ns, dir+"/relay", "limited"), simulate(t, ns, dir+"/relay", "other")

	granted := func(s *simulated, pkey mad.PKey) (mad.PKey, error) {
		s.link.PKey = pkey
		err := s.link.findPKey(slices.Clone(s.table), mad.GUID(binary.BigEndian.Uint64(s.gid[8:])))
		if err == nil {
			Equal(t, "the entry at the index", s.table[s.link.PKeyIndex], s.link.Granted)
		}
		return s.link.Granted, err
	}
	Equal(t, "a full member's P_Key", Must(granted(full, 0x8001))(t), 0x8001)
	Equal(t, "a limited member's P_Key", Must(granted(limited, 0x8001))(t), 0x0001)
	Fails(t, Err(granted(other, 0x8001)), "is not in partition 0x8001", "0x8002", "add GUID 00:00:00:00:00:10:00:05")

	sa := newSA(full.socket, 0, &full.link, 300*time.Millisecond)
	defer sa.Close()
	queries := func() int { return strings.Count(full.process.Output(), "query") }
	var askers errgroup.Group
	for range 20 {
		askers.Go(func() error {
			return Err(sa.PathFor(ctx, mad.PathRequest{SGID: full.gid, DGID: limited.gid, PKey: 0x8001}))
		})
	}
	OK(t, askers.Wait())
	r := Must(sa.PathFor(ctx, mad.PathRequest{SGID: full.gid, DGID: limited.gid, PKey: 0x8001}))(t)
	Equal(t, "the path", fmt.Sprint(r.SLID, r.DLID, r.DGID, r.PKey.Partition(), r.MTU.Valid(), r.Reversible), fmt.Sprint(full.link.LID, limited.link.LID, limited.gid, mad.PKey(1), true, true))
	// This asker missed the cache, and got to ask only after the others' query had ended.
	Equal(t, "a latecomer's path", Must(sa.query(mad.PathRequest{SGID: full.gid, DGID: limited.gid, PKey: 0x8001}, sa.epoch))(t), r)
	Equal(t, "queries for 22 askers", sa.nextTID, 1)
	Is(t, Err(sa.PathFor(ctx, mad.PathRequest{SGID: full.gid, DGID: other.gid, PKey: 0x8001})), ErrNoPath)

	// The QoS policy chooses a service level by the service, and by the class.
	for level, q := range map[uint8]mad.PathRequest{0: {ServiceID: mad.SpaceTCP.Service(1)}, 2: {ServiceID: mad.SpaceTCP.Service(4420)}, 3: {QoSClass: 104, HasQoSClass: true}} {
		q.SGID, q.DGID, q.PKey = full.gid, limited.gid, 0x8001
		Equal(t, fmt.Sprintf("the level for %+v", q), Must(sa.PathFor(ctx, q))(t).SL, level)
	}

	// With the SM gone only the cache answers, until the port's LID changes.
	manager.Kill()
	Must(sa.PathFor(ctx, mad.PathRequest{SGID: full.gid, DGID: limited.gid, PKey: 0x8001}))(t)
	full.link.LID++
	sa.Follow(&full.link)
	Fails(t, Err(sa.PathFor(ctx, mad.PathRequest{SGID: full.gid, DGID: limited.gid, PKey: 0x8001})), "did not answer 4 queries")
	Eventually(t, "all were sent", func() bool { return queries() == 5+saTries })
}
