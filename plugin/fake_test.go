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
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(Main(m, false)) }

// fakeHCA is an adapter with one VF, for what the lab cannot emulate. Its
// interfaces are real veths in real namespaces. As in Linux:
//   - a driver reads the GUIDs and the MAC that the PF holds only when it is bound;
//   - binding makes the interface and the RDMA device anew, under the next free names;
//   - moving an RDMA device makes its IPoIB interface anew, in the host's namespace;
//   - an RDMA device shows only in its own namespace's sysfs.
type fakeHCA struct {
	t            *testing.T
	sys          sysfs.FS
	host         *netns.NS
	infiniBand   bool
	isExclusive  bool
	refusesZero  bool
	failMove     bool
	held         record.VFAdmin
	guids, bound record.GUIDs
	generation   int
	device       string
	deviceIn     netns.ID
}

const pfAddress, vfAddress sysfs.PCI = "0000:3b:00.0", "0000:3b:00.4"

func (f *fakeHCA) put(path, content string) {
	OK(f.t, atomicfile.Write(string(f.sys)+"/"+path, []byte(content), 0o600))
}

func (f *fakeHCA) link(path, target string) {
	_ = os.Remove(string(f.sys) + "/" + path)
	OK(f.t, os.Symlink(target, string(f.sys)+"/"+path))
}

func newFakeHCA(t *testing.T, infiniBand bool) *fakeHCA {
	Need(t)
	f := &fakeHCA{t: t, sys: sysfs.FS(t.TempDir()), host: Must(netns.Current())(t), infiniBand: infiniBand, isExclusive: true, held: record.VFAdmin{MAC: "00:00:00:00:00:00"}}
	f.put("bus/pci/devices/"+string(pfAddress)+"/sriov_numvfs", "1")
	f.put("bus/pci/devices/"+string(vfAddress)+"/vendor", "0x15b3")
	f.link("bus/pci/devices/"+string(pfAddress)+"/virtfn0", "../"+string(vfAddress))
	f.link("bus/pci/devices/"+string(vfAddress)+"/physfn", "../"+string(pfAddress))
	OK(t, f.rebind(f.sys, vfAddress, "mlx5_core"))
	t.Cleanup(f.deleteNetdev)
	return f
}

// publish writes what the host's sysfs would show now.
func (f *fakeHCA) publish() {
	dir := "bus/pci/devices/" + string(vfAddress)
	for _, stale := range []string{dir + "/net", dir + "/infiniband", "class"} {
		OK(f.t, os.RemoveAll(string(f.sys)+"/"+stale))
	}
	links, _ := netlink.LinkList()
	for _, l := range links {
		if f.busAddress(l) != "" {
			f.put(dir+"/net/"+l.Attrs().Name+"/ifindex", fmt.Sprint(l.Attrs().Index))
			f.put(dir+"/net/"+l.Attrs().Name+"/iflink", fmt.Sprint(l.Attrs().Index))
			f.put("class/net/"+l.Attrs().Name+"/type", map[bool]string{true: "32", false: "1"}[f.infiniBand])
		}
	}
	if f.deviceIn == f.host.ID() {
		f.put(dir+"/infiniband/"+f.device+"/node_type", "")
		f.put("class/infiniband/"+f.device+"/node_guid", f.bound.Node.String())
		f.put("class/infiniband/"+f.device+"/ports/1/gids/0", mad.GID(binary.BigEndian.AppendUint64([]byte{0xfe, 0x80, 7: 0}, uint64(f.bound.Port))).String())
	}
}

func (f *fakeHCA) deleteNetdev() {
	if peer, err := netlink.LinkByName("fabric"); err == nil {
		OK(f.t, netlink.LinkDel(peer))
	}
}

func (f *fakeHCA) makeNetdev() {
	f.deleteNetdev()
	f.generation++
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Group = fmt.Sprint("vf", f.generation), 7
	if mac, _ := net.ParseMAC(f.held.MAC); slices.Max(mac) != 0 {
		attrs.HardwareAddr = mac
	}
	veth := netlink.NewVeth(attrs)
	veth.PeerName = "fabric"
	OK(f.t, netlink.LinkAdd(veth))
}

func (f *fakeHCA) admin(sysfs.FS, sysfs.PCI) (record.VFAdmin, error) {
	f.publish()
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
	f.link("bus/pci/devices/"+string(vf)+"/driver", driver)
	f.makeNetdev()
	f.bound, f.device, f.deviceIn = f.guids, fmt.Sprint("mlx5_", f.generation), f.host.ID()
	f.publish()
	return nil
}

func (f *fakeHCA) busAddress(l netlink.Link) sysfs.PCI {
	if l.Attrs().Group != 7 {
		return ""
	}
	return vfAddress
}

func (f *fakeHCA) moveRDMA(from, to *netns.NS, name, newName string) error {
	if f.device != name || f.deviceIn != from.ID() {
		return errNoDevice
	} else if f.failMove {
		return unix.EBUSY
	}
	if f.device, f.deviceIn = newName, to.ID(); f.infiniBand {
		f.makeNetdev()
	}
	f.publish()
	return nil
}

// attachment is one ADD against the fake.
type attachment struct {
	*Host
	fake *fakeHCA
	pod  *netns.NS
	rec  *record.Record
}

func (f *fakeHCA) add(r Request) (*attachment, error) {
	a := &attachment{&Host{record.Store(f.sys + "/state"), zap.NewNop(), f.sys, f}, f, Must(netns.New())(f.t), nil}
	f.t.Cleanup(a.pod.Close)
	a.rec = &record.Record{BootID: record.BootID(), Attachment: record.Attachment{Key: record.Key{ContainerID: fmt.Sprint("pod-", f.generation), IfName: "net1"}, PKey: mad.DefaultPKey, Netns: a.pod.Path(), NetnsID: a.pod.ID()}}
	r.Device = vfAddress
	err := a.Plan(a.rec, a.pod, &r)
	if err == nil {
		err = a.Apply(a.rec, a.pod, &r)
	}
	f.publish()
	return a, err
}

// del undoes from the stored record, as a later process would.
func (a *attachment) del() {
	OK(a.fake.t, errors.Join(a.Undo(Must(a.store.Read(a.rec.Key))(a.fake.t)), a.store.Remove(a.rec.Key)))
	a.fake.publish()
}

func (f *fakeHCA) state() string {
	return fmt.Sprint(f.sys.Netdev(vfAddress), f.deviceIn == f.host.ID(), f.bound, f.held)
}
