package plugin

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(Main(m, false)) }

// linux is what differs between kernels, by their sources.
type linux struct {
	// ipoibFollows means that an IPoIB interface is made in its RDMA device's
	// namespace, as from 6.17 on, and not on the host (ipoib_add_port).
	ipoibFollows bool
	// namesPerNamespace means that an RDMA device's name need be unique only in
	// its namespace, and that a move fails if it is not (rdma_dev_change_netns).
	namesPerNamespace bool
}

var kernels = map[string]linux{"6.12": {}, "7.3": {ipoibFollows: true, namesPerNamespace: true}}

func onEachKernel(t *testing.T, test func(*testing.T, linux)) {
	for version, k := range kernels {
		t.Run(version, func(t *testing.T) { test(t, k) })
	}
}

type fakeDevice struct {
	rdmadev.Device
	in *netns.NS
}

// fakeHCA is an adapter with one VF, for what the lab cannot show: Linux 6.12, udev, a RoCE VF with a
// device of its own, and calls that fail. Its
// interfaces are real veths in real namespaces.
// As in Linux:
//   - a driver reads the GUIDs and the MAC that the PF holds only when it is bound;
//   - binding makes the interface and the RDMA device anew, under the next free names and a new index;
//   - moving an RDMA device makes its IPoIB interface anew;
//   - an RDMA device shows only in its own namespace's sysfs;
//   - udev renames an RDMA device some time after it has appeared on the host.
type fakeHCA struct {
	linux
	t           *testing.T
	sys         sysfs.FS
	host        *netns.NS
	infiniBand  bool
	isExclusive bool
	refusesZero bool
	failMove    bool
	// noRDMA is a VF whose driver has no RDMA device.
	noRDMA, iWARP bool
	held          record.VFAdmin
	guids, bound  record.GUIDs
	generation    int
	device        fakeDevice
	// others belong to other functions.
	others []fakeDevice
	// udev renames the device in the udevDelay-th call after its arrival; udevIn counts down to that.
	udevDelay, udevIn int
	onRebind          func()
}

// persistentName is udev's for the VF's RDMA device.
const persistentName = "ibp59s0v2"

const vfGroup = 7

const pfAddress, vfAddress sysfs.PCI = "0000:3b:00.0", "0000:3b:00.4"

func (f *fakeHCA) put(path, content string) {
	OK(f.t, atomicfile.Write(string(f.sys)+"/"+path, []byte(content), 0o600))
}

func (f *fakeHCA) link(path, target string) {
	_ = os.Remove(string(f.sys) + "/" + path)
	OK(f.t, os.Symlink(target, string(f.sys)+"/"+path))
}

func newFakeHCA(t *testing.T, k linux, infiniBand bool) *fakeHCA {
	Need(t)
	f := &fakeHCA{linux: k, t: t, sys: sysfs.FS(t.TempDir()), host: Must(netns.Current())(t), infiniBand: infiniBand, isExclusive: true,
		udevDelay: 1, held: record.VFAdmin{MAC: "00:00:00:00:00:00"}}
	f.put("bus/pci/devices/"+string(pfAddress)+"/sriov_numvfs", "1")
	f.put("bus/pci/devices/"+string(vfAddress)+"/vendor", "0x15b3")
	f.link("bus/pci/devices/"+string(pfAddress)+"/virtfn0", "../"+string(vfAddress))
	f.link("bus/pci/devices/"+string(vfAddress)+"/physfn", "../"+string(pfAddress))
	OK(t, f.rebind(f.sys, vfAddress, "mlx5_core"))
	f.awaitUdev()
	t.Cleanup(f.deleteNetdev)
	return f
}

// tick lets time pass, around each call.
func (f *fakeHCA) tick() {
	f.udevIn--
	if f.udevIn == 0 && f.device.in.ID() == f.host.ID() && !f.nameTaken(persistentName, f.host) {
		f.device.Name = persistentName
	}
	f.publish(f.sys, f.host)
}

func (f *fakeHCA) awaitUdev() {
	f.udevIn = min(f.udevIn, 1)
	f.tick()
}

// publish writes what a namespace's sysfs would show now.
func (f *fakeHCA) publish(sys sysfs.FS, ns *netns.NS) {
	put := func(path, content string) { OK(f.t, atomicfile.Write(string(sys)+"/"+path, []byte(content), 0o600)) }
	dir := "bus/pci/devices/" + string(vfAddress)
	for _, stale := range []string{dir + "/net", dir + "/infiniband", "class"} {
		OK(f.t, os.RemoveAll(string(sys)+"/"+stale))
	}
	var links []netlink.Link
	OK(f.t, ns.Do(func() (err error) {
		links, err = netlink.LinkList()
		return ignore(err, netlink.ErrDumpInterrupted)
	}))
	for _, l := range links {
		if f.busAddress(l) != "" {
			put(dir+"/net/"+l.Attrs().Name+"/ifindex", fmt.Sprint(l.Attrs().Index))
			put(dir+"/net/"+l.Attrs().Name+"/iflink", fmt.Sprint(l.Attrs().Index))
		}
	}
	if name := f.device.Name; f.sees(ns.ID(), &f.device) {
		put(dir+"/infiniband/"+name+"/node_type", "")
		put("class/infiniband/"+name+"/node_type", map[bool]string{true: "4: RNIC", false: "1: CA"}[f.iWARP])
		put("class/infiniband/"+name+"/node_guid", f.bound.Node.String())
		put("class/infiniband/"+name+"/ports/1/gids/0", mad.GID(binary.BigEndian.AppendUint64([]byte{0xfe, 0x80, 7: 0}, uint64(f.bound.Port))).String())
	}
}

func (f *fakeHCA) sysfsOf(ns *netns.NS) (sysfs.FS, func(), error) {
	sys := sysfs.FS(f.t.TempDir())
	f.publish(sys, ns)
	return sys, func() {}, nil
}

func (f *fakeHCA) deleteNetdev() {
	OK(f.t, f.host.Do(func() error {
		if peer, err := netlink.LinkByName("fabric"); err == nil {
			// A pod's namespace dies in the background, and takes the pair with it.
			return ignore(netlink.LinkDel(peer), unix.ENODEV)
		}
		return nil
	}))
}

func (f *fakeHCA) makeNetdev(in *netns.NS) {
	f.deleteNetdev()
	f.generation++
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Group = fmt.Sprint("vf", f.generation), vfGroup
	if mac, _ := net.ParseMAC(f.held.MAC); slices.Max(mac) != 0 {
		attrs.HardwareAddr = mac
	}
	veth := netlink.NewVeth(attrs)
	veth.PeerName = "fabric"
	OK(f.t, f.host.Do(func() error {
		if err := netlink.LinkAdd(veth); err != nil || in.ID() == f.host.ID() {
			return err
		}
		return in.TakeLink(veth, "ib0")
	}))
}

func (f *fakeHCA) admin(sysfs.FS, sysfs.PCI) (record.VFAdmin, error) {
	f.tick()
	return f.held, nil
}

func (f *fakeHCA) exclusive() (bool, error) { return f.isExclusive, nil }

func (f *fakeHCA) setAdmin(_ sysfs.FS, _ sysfs.PCI, from, to record.VFAdmin) error {
	if mac, _ := net.ParseMAC(to.MAC); from.MAC != to.MAC {
		f.guids.Node = mad.GUIDFromMAC(mac)
	}
	f.held = to
	return nil
}

func (f *fakeHCA) setGUIDs(_ sysfs.FS, _ sysfs.PCI, g record.GUIDs) error {
	if f.refusesZero && g.Node == 0 {
		return unix.EINVAL
	}
	f.guids = g
	return nil
}

func (f *fakeHCA) rebind(_ sysfs.FS, vf sysfs.PCI, driver string) error {
	if f.onRebind != nil {
		f.onRebind()
	}
	f.link("bus/pci/devices/"+string(vf)+"/driver", driver)
	f.makeNetdev(f.host)
	f.bound, f.device = f.guids, fakeDevice{rdmadev.Device{Index: rdmadev.Index(f.generation), Name: fmt.Sprint("mlx5_", f.generation)}, f.host}
	f.udevIn = f.udevDelay
	f.publish(f.sys, f.host)
	return nil
}

func (f *fakeHCA) busAddress(l netlink.Link) sysfs.PCI {
	if l.Attrs().Group != vfGroup {
		return ""
	}
	return vfAddress
}

func (f *fakeHCA) pkeyOf(netlink.Link) (mad.PKey, bool) { return mad.DefaultPKey, f.infiniBand }

func (f *fakeHCA) here() netns.ID {
	ns := Must(netns.Current())(f.t)
	defer ns.Close()
	return ns.ID()
}

func (f *fakeHCA) sees(ns netns.ID, d *fakeDevice) bool {
	return !f.noRDMA && (!f.isExclusive || d.in.ID() == ns)
}

func (f *fakeHCA) nameTaken(name string, in *netns.NS) bool {
	return slices.ContainsFunc(f.others, func(d fakeDevice) bool { return d.Name == name && (!f.namesPerNamespace || d.in.ID() == in.ID()) })
}

// find lets time pass before and after, as udev may act on either side of a call.
func (f *fakeHCA) find(match func(rdmadev.Device) bool) (rdmadev.Device, error) {
	f.tick()
	defer f.tick()
	for _, d := range append([]fakeDevice{f.device}, f.others...) {
		if match(d.Device) && f.sees(f.here(), &d) {
			return d.Device, nil
		}
	}
	return rdmadev.Device{}, rdmadev.ErrNotFound
}

func (f *fakeHCA) rdmaByName(name string) (rdmadev.Device, error) {
	return f.find(func(d rdmadev.Device) bool { return d.Name == name })
}

func (f *fakeHCA) rdmaByIndex(index rdmadev.Index) (rdmadev.Device, error) {
	return f.find(func(d rdmadev.Device) bool { return d.Index == index })
}

// change fails the test if the plugin touches another function's device.
func (f *fakeHCA) change(index rdmadev.Index, how func() error) error {
	if _, err := f.rdmaByIndex(index); err != nil {
		return unix.EINVAL
	}
	if index != f.device.Index {
		f.t.Errorf("device %d is another function's", index)
	}
	defer f.publish(f.sys, f.host)
	return how()
}

func (f *fakeHCA) renameRDMA(index rdmadev.Index, name string) error {
	return f.change(index, func() error {
		if f.nameTaken(name, f.device.in) {
			return unix.EEXIST
		}
		f.device.Name = name
		return nil
	})
}

func (f *fakeHCA) moveRDMA(index rdmadev.Index, to *netns.NS) error {
	return f.change(index, func() error {
		switch {
		case f.failMove:
			return unix.EBUSY
		case f.nameTaken(f.device.Name, to):
			return unix.EEXIST
		}
		f.device.in, f.udevIn = Must(netns.Open(to.Path()))(f.t), f.udevDelay
		f.t.Cleanup(f.device.in.Close)
		if f.infiniBand && f.ipoibFollows {
			f.makeNetdev(to)
		} else if f.infiniBand {
			f.makeNetdev(f.host)
		}
		return nil
	})
}

// attachment is one ADD against the fake.
type attachment struct {
	*Host
	fake *fakeHCA
	pod  *netns.NS
	rec  *record.Record
}

func (f *fakeHCA) newPod() *attachment {
	a := &attachment{&Host{record.Store(f.sys + "/state"), zap.NewNop(), f.sys, f}, f, Must(netns.New())(f.t), nil}
	f.t.Cleanup(a.pod.Close)
	a.rec = &record.Record{BootID: record.BootID(), Attachment: record.Attachment{Key: record.Key{ContainerID: fmt.Sprint("pod-", f.generation), IfName: "net1"},
		PKey: mad.DefaultPKey, OwnPKey: true, Netns: a.pod.Path(), NetnsID: a.pod.ID()}}
	return a
}

func (f *fakeHCA) add(r Request) (*attachment, error) {
	a := f.newPod()
	return a, a.add(r)
}

func (a *attachment) add(r Request) error {
	if !r.Chained {
		r.Device = vfAddress
	}
	defer a.fake.tick()
	if err := a.Plan(a.rec, a.pod, &r); err != nil {
		return err
	}
	return a.Apply(a.rec, a.pod, &r)
}

// del undoes from the stored record, as a later process would.
func (a *attachment) del() {
	OK(a.fake.t, errors.Join(a.Undo(Must(a.store.Read(a.rec.Key))(a.fake.t)), a.store.Remove(a.rec.Key)))
	a.fake.awaitUdev()
}

// links lists the pod's interfaces, with their type and whether they are up.
func (a *attachment) links() (all []string) {
	OK(a.fake.t, a.pod.Do(func() error {
		links, err := netlink.LinkList()
		for _, l := range links[1:] {
			all = append(all, fmt.Sprint(l.Attrs().Name, " ", l.Type(), " ", l.Attrs().Flags&net.FlagUp != 0))
		}
		return err
	}))
	slices.Sort(all)
	return all
}

func (f *fakeHCA) state() string {
	return fmt.Sprint(f.sys.Netdev(vfAddress), " ", f.device.Name, f.device.in.ID() == f.host.ID(), f.bound, f.held)
}
