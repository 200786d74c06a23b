package plugin

import (
	"fmt"
	"math"
	"net"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// Each test is a fault that users of other plugins have reported. The lab has the rest.

func TestVFWithoutAGUIDGetsAStableOne(t *testing.T) { onEachKernel(t, testStableGUID) }

func testStableGUID(t *testing.T, k linux) {
	f := newFakeHCA(t, k, true)
	start := f.state()
	var given []mad.GUID
	for range 2 {
		a := Must(f.add(Request{Isolate: true, RDMAName: "pod0", MTU: 1400}))(t)
		Equal(t, "the device", fmt.Sprint(f.device.Name, f.device.in.ID(), a.rec.RDMADevice), fmt.Sprint("pod0", a.pod.ID(), "pod0"))
		// The interface was made anew twice on the way, under other names.
		OK(t, a.pod.Do(func() error {
			Equal(t, "the MTU", Must(netlink.LinkByName("net1"))(t).Attrs().MTU, 1400)
			return nil
		}))
		given = append(given, f.bound.Node, f.bound.Port)
		a.del()
		Equal(t, "after DEL", f.state(), start)
	}
	Equal(t, "the same, local, unicast GUID each time", fmt.Sprint(len(slices.Compact(slices.Clone(given))), uint64(given[0]>>56&3)), "1 2")

	f.refusesZero = true
	Must(f.add(Request{}))(t).del()
	Equal(t, "where zero is refused", f.bound.Node, math.MaxUint64)
}

func TestFailedADDDoesNotKeepItsGUID(t *testing.T) {
	f := newFakeHCA(t, kernels["7.3"], true)
	f.guids = record.GUIDs{Node: 1, Port: 2}
	OK(t, f.rebind(f.sys, vfAddress, "mlx5_core"))
	f.awaitUdev()
	start := f.state()
	f.failMove = true
	failed, err := f.add(Request{GUID: 7})
	Is(t, err, unix.EBUSY)
	Equal(t, "the GUID that the failed ADD left", f.bound.Port, 7)

	// Its pod goes without a DEL, and the next ADD must not take 7 for the original.
	f.failMove = false
	failed.rec.Netns = "/gone"
	OK(t, failed.store.Write(failed.rec))
	next := Must(f.add(Request{GUID: 8}))(t)
	failed.del()
	Equal(t, "the GUID after the late DEL", f.bound.Port, 8)
	next.del()
	Equal(t, "after DEL", f.state(), start)
}

func TestRoCEVFWithoutAMACGetsOne(t *testing.T) {
	f := newFakeHCA(t, kernels["7.3"], false)
	f.isExclusive = false
	name, admin := f.sys.Netdev(vfAddress), f.held
	Fails(t, Err(f.add(Request{Isolate: true})), "rdma system set netns exclusive")
	a := Must(f.add(Request{Admin: func(a *record.VFAdmin) { a.MaxTxRate, a.LinkState = 100, 1 }}))(t)
	Equal(t, "the GUID", f.bound.Node, mad.GUIDFromMAC(Must(net.ParseMAC(f.held.MAC))(t)))
	Equal(t, "in shared mode the device stays", fmt.Sprint(f.device.in.ID(), a.rec.RDMADevice, f.held.MaxTxRate), fmt.Sprint(f.host.ID(), f.device.Name, 100))
	a.del()
	Equal(t, "after DEL", fmt.Sprint(f.sys.Netdev(vfAddress), f.held), fmt.Sprint(name, admin))
}

func TestUndoGoesOnAfterAnError(t *testing.T) {
	f := newFakeHCA(t, kernels["7.3"], true)
	a := Must(f.add(Request{GUID: 7}))(t)
	f.failMove = true
	Is(t, a.Undo(a.rec), unix.EBUSY)
	Equal(t, "the GUIDs", f.bound, record.GUIDs{})
}

func TestRefusals(t *testing.T) {
	f := newFakeHCA(t, kernels["7.3"], true)
	Fails(t, Err(f.add(Request{AdminKeys: []string{"link_state", "vlan"}})), "vlan: ", "InfiniBand")
	OK(t, f.rebind(f.sys, vfAddress, "vfio-pci"))
	Fails(t, Err(f.add(Request{})), "vfio-pci", "no QP 1")
}
