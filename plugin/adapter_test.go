package plugin

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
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

// chained has an earlier plugin give a pod the VF.
func (f *fakeHCA) chained() *attachment {
	a := f.newPod()
	j := &job{Host: a.Host, rec: &record.Record{VF: &record.VF{PCI: vfAddress}, RDMAMove: &record.RDMAMove{}, Attachment: a.rec.Attachment}, pod: a.pod}
	OK(f.t, j.takeVF())
	f.tick()
	return a
}

func TestChainedRoCEInExclusiveMode(t *testing.T) {
	onEachKernel(t, func(t *testing.T, k linux) {
		f := newFakeHCA(t, k, false)
		a := f.chained()
		OK(t, a.add(Request{Chained: true}))
		Equal(t, "where the device is", f.device.in.ID(), a.pod.ID())
		a.del()
		Equal(t, "where it is after DEL", f.device.in.ID(), f.host.ID())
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
func TestPartitionOfIBKubernetesIsNotForRoCE(t *testing.T) {
	for _, chained := range []bool{true, false} {
		f := newFakeHCA(t, kernels["7.3"], false)
		a := f.newPod()
		if chained {
			a = f.chained()
		}
		OK(t, a.add(Request{Chained: chained, GrantedPKey: 0x8006}))
		Equal(t, "the partition", a.rec.PKey, mad.DefaultPKey)
		a.del()
	}
}

// In switchdev mode mlx5 has a switch ID, and refuses a VF's VLAN as mlx5_eswitch_set_vport_vlan does.
func TestSwitchdevIsExplained(t *testing.T) {
	sys := sysfs.FS(t.TempDir())
	Fails(t, explainRefusal(sys, "pf0", "vlan", unix.EOPNOTSUPP), "vlan: the driver of pf0 refused it")
	OK(t, atomicfile.Write(string(sys)+"/class/net/pf0/phys_switch_id", []byte("7cfe900003a1420c\n"), 0o600))
	OK(t, os.Symlink(string(pfAddress), string(sys)+"/class/net/pf0/device"))
	err := explainRefusal(sys, "pf0", "vlan", unix.EOPNOTSUPP)
	Is(t, err, ErrConfig)
	Fails(t, err, "vlan: pf0 is in switchdev mode", "representor", "devlink dev eswitch set pci/0000:3b:00.0 mode legacy")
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
