package plugin

import (
	"errors"
	"fmt"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// Each test is something that real adapters do, by the kernel's source.

// udev's rename falls between every two of the plugin's calls in turn.
func TestRenameRace(t *testing.T) {
	onEachKernel(t, func(t *testing.T, k linux) {
		f := newFakeHCA(t, k, true)
		for _, exclusive := range []bool{true, false} {
			for delay := 1; delay <= 10; delay++ {
				f.isExclusive, f.udevDelay = exclusive, delay
				start := f.state()
				a := Must(f.add(Request{GUID: 7}))(t)
				Equal(t, "the device on record", fmt.Sprint(*a.rec.RDMAIndex, a.rec.RDMAFunction), fmt.Sprint(f.device.Index, vfAddress))
				Equal(t, "the pod's interfaces", a.links(), []string{"net1 veth true"})
				if exclusive {
					Equal(t, "the device in the pod", fmt.Sprint(f.device.Name, f.device.in.ID()), fmt.Sprint(persistentName, a.pod.ID()))
				}
				a.del()
				Equal(t, fmt.Sprint("after DEL, with delay ", delay), f.state(), start)
			}
		}
	})
}

func TestNameTakenOnTheOtherSide(t *testing.T) {
	f := newFakeHCA(t, kernels["7.3"], false)
	// Another rail has brought the same name into the pod.
	a := f.newPod()
	f.others = []fakeDevice{{rdmadev.Device{Index: 100, Name: persistentName}, a.pod}}
	OK(t, a.add(Request{}))
	Equal(t, "the device", fmt.Sprint(a.rec.RDMADevice, f.device.in.ID()), fmt.Sprint(f.device.Name, a.pod.ID()))
	a.del()
	Equal(t, "the name after DEL", f.device.Name, persistentName)

	// Another function's device has got both of its names on the host meanwhile.
	a = Must(f.add(Request{RDMAName: "pod0"}))(t)
	f.others = []fakeDevice{{rdmadev.Device{Index: 100, Name: "pod0"}, f.host}, {rdmadev.Device{Index: 101, Name: persistentName}, f.host}}
	a.del()
	Equal(t, "where the device is after DEL", f.device.in.ID(), f.host.ID())
}

func TestNameOfAnotherPod(t *testing.T) {
	onEachKernel(t, func(t *testing.T, k linux) {
		f := newFakeHCA(t, k, true)
		f.others = []fakeDevice{{rdmadev.Device{Index: 100, Name: "pod0"}, f.newPod().pod}}
		start := f.state()
		a, err := f.add(Request{RDMAName: "pod0"})
		if k.namesPerNamespace {
			OK(t, err)
		} else {
			Is(t, err, ErrConfig)
		}
		a.del()
		Equal(t, "after DEL", f.state(), start)
	})
}

// A record of version 1 knows the device only by its names.
func TestUndoByName(t *testing.T) {
	onEachKernel(t, func(t *testing.T, k linux) {
		f := newFakeHCA(t, k, true)
		start := f.state()
		a := Must(f.add(Request{RDMAName: "pod0"}))(t)
		a.rec.RDMAIndex = nil
		OK(t, a.store.Write(a.rec))
		a.del()
		Equal(t, "after DEL", f.state(), start)
	})
}

func TestPartitionGetsAChildInterface(t *testing.T) {
	onEachKernel(t, func(t *testing.T, k linux) {
		f := newFakeHCA(t, k, true)
		f.firstPKey = 0x8001
		start := f.state()
		for pkey, wantsChild := range map[mad.PKey]bool{0: false, 0x8001: false, 0x0002: true} {
			a := f.newPod()
			if pkey != 0 {
				a.rec.PKey, a.rec.OwnPKey = pkey, false
			}
			OK(t, a.add(Request{MTU: 1400}))
			if wantsChild {
				Equal(t, "the pod's interfaces", a.links(), []string{a.rec.IPoIBParent + " veth true", "net1 macvlan true"})
				Equal(t, "the child's P_Key", f.childPKey, 0x8002)
			} else {
				Equal(t, "the pod's interfaces", a.links(), []string{"net1 veth true"})
			}
			a.del()
			Equal(t, "the pod after DEL", len(a.links()), 0)
			Equal(t, "the host after DEL", f.state(), start)
		}
	})
}

// A namespace that dies hands an IPoIB child to the host, along with its parent.
func TestChildOfADeadPod(t *testing.T) {
	f := newFakeHCA(t, kernels["7.3"], true)
	f.isExclusive, f.guids = false, record.GUIDs{Node: 1, Port: 1}
	OK(t, f.rebind(f.sys, vfAddress, "mlx5_core"))
	a := f.newPod()
	a.rec.PKey, a.rec.OwnPKey = 0x8002, false
	OK(t, a.add(Request{}))
	OK(t, a.pod.Do(func() error {
		links, err := netlink.LinkList()
		for i, l := range links[1:] {
			err = errors.Join(err, f.host.TakeLink(l, fmt.Sprint("dev", i)))
		}
		return err
	}))
	f.tick()
	a.rec.Netns = "/gone"
	OK(t, a.store.Write(a.rec))
	a.del()
	for _, l := range Must(netlink.LinkList())(t) {
		Equal(t, "a child is left: "+l.Attrs().Name, l.Type() == "macvlan", false)
	}
}

// chained has an earlier plugin give a pod the VF, and with isolate its RDMA device too.
func (f *fakeHCA) chained(isolate bool) *attachment {
	a := f.newPod()
	if isolate {
		OK(f.t, f.moveRDMA(f.device.Index, a.pod))
	}
	j := &job{Host: a.Host, rec: &record.Record{VF: &record.VF{PCI: vfAddress}, RDMAMove: &record.RDMAMove{}, Attachment: a.rec.Attachment}, pod: a.pod}
	OK(f.t, j.takeVF())
	f.tick()
	return a
}

func TestChainedInExclusiveMode(t *testing.T) {
	onEachKernel(t, func(t *testing.T, k linux) {
		t.Run("a device in the pod is adopted", func(t *testing.T) {
			f := newFakeHCA(t, k, true)
			a := f.chained(true)
			generation := f.generation
			OK(t, a.add(Request{Chained: true, Isolate: true}))
			Equal(t, "the device", fmt.Sprint(a.rec.RDMADevice, *a.rec.RDMAIndex), fmt.Sprint(f.device.Name, f.device.Index))
			a.del()
			Equal(t, "the interface and the device, after ADD and DEL", fmt.Sprint(f.generation, f.device.in.ID()), fmt.Sprint(generation, a.pod.ID()))
		})
		t.Run("IPoIB would not survive a move", func(t *testing.T) {
			a := newFakeHCA(t, k, true).chained(false)
			Fails(t, a.add(Request{Chained: true}), "would destroy net1", "rdmaIsolation")
			Equal(t, "the pod's interfaces", len(a.links()), 1)
		})
		t.Run("Ethernet does", func(t *testing.T) {
			f := newFakeHCA(t, k, false)
			a := f.chained(false)
			OK(t, a.add(Request{Chained: true}))
			Equal(t, "where the device is", f.device.in.ID(), a.pod.ID())
			a.del()
			Equal(t, "where it is after DEL", f.device.in.ID(), f.host.ID())
		})
	})
}

func TestVFWithoutAUsableDevice(t *testing.T) {
	f := newFakeHCA(t, kernels["7.3"], false)
	f.iWARP = true
	Fails(t, Err(f.add(Request{})), "iWARP", "switch the adapter to RoCE")

	f.iWARP, f.noRDMA = false, true
	Fails(t, Err(f.add(Request{Isolate: true})), "rdmaIsolation: VF "+string(vfAddress)+" has no RDMA device")
	Fails(t, Err(f.add(Request{RequireRDMA: true})), "requireRDMA: VF "+string(vfAddress)+" has no RDMA device")
	Fails(t, Err(f.add(Request{})), "VF "+string(vfAddress)+" has no RDMA device", `"allowUDP": true`)
	a := Must(f.add(Request{AllowUDP: true}))(t)
	Equal(t, "the device without either key", a.rec.RDMADevice, "")
	a.del()
}

// ib-kubernetes writes the partition in the pod's annotation, as the pod's author could.
func TestPartitionOfIBKubernetes(t *testing.T) {
	for _, c := range []struct {
		what                string
		infiniBand, chained bool
		networks, want      mad.PKey
	}{
		{"after ib-sriov", true, true, 0, 0x8006},
		{"alone", true, false, 0, 0x8006},
		{"against the network's", true, true, 0x8001, 0x8001},
		{"on RoCE, after sriov", false, true, 0, mad.DefaultPKey},
		{"on RoCE, alone", false, false, 0, mad.DefaultPKey},
	} {
		t.Run(c.what, func(t *testing.T) {
			f := newFakeHCA(t, kernels["7.3"], c.infiniBand)
			f.firstPKey = 0x8006
			a := f.newPod()
			if c.chained {
				a = f.chained(true)
			}
			if c.networks != 0 {
				a.rec.PKey, a.rec.OwnPKey = c.networks, false
			}
			OK(t, a.add(Request{Chained: c.chained, GrantedPKey: 0x8006}))
			Equal(t, "the partition", a.rec.PKey, c.want)
			Equal(t, "the pod's interfaces", len(a.links()), 1)
			a.del()
		})
	}
}

func TestRebindsTakeTurns(t *testing.T) {
	f := newFakeHCA(t, kernels["7.3"], true)
	a := f.newPod()
	rebinds := 0
	f.onRebind = func() {
		rebinds++
		Is(t, Err(a.store.Lock(record.RebindKey, false)), record.ErrBusy)
	}
	OK(t, a.add(Request{GUID: 7}))
	a.del()
	Equal(t, "the rebinds of ADD and DEL", rebinds, 2)
}
