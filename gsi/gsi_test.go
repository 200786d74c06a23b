package gsi

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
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
		4: {"::ffff:192.0.2.9", "RoCE v2", "net1"}, 200: {"2001:db8::1", "IB/RoCE v1", "net1"},
	} {
		for i, dir := range []string{"gids", "gid_attrs/types", "gid_attrs/ndevs"} {
			OK(t, atomicfile.Write(fmt.Sprintf("%s/class/infiniband/mlx5_0/ports/1/%s/%d", port.FS, dir, index), []byte(entry[i]+"\n"), 0o600))
		}
	}
	link := Link{Spec: Spec{IfName: "net1"}}
	link.readGIDs(port, []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("192.0.2.2")}, nil)
	Equal(t, "the GIDs", fmt.Sprint(link.Addresses, link.Missing), "[{192.0.2.1 3 192.0.2.1} {2001:db8::1 200 2001:db8::1}] [192.0.2.2]")
	gid, _ := GIDOfNeighbour(Must(net.ParseMAC("80:00:00:48:fe:80:00:00:00:00:00:00:02:00:00:00:00:00:00:07"))(t))
	Equal(t, "an IPoIB neighbour's GID", gid.String(), "fe80::200:0:0:7")
}
