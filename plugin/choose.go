package plugin

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// planVF picks the VF and notes how it is now. It runs under the node's lock.
func (j *job) planVF() error {
	candidates, err := j.candidates()
	if err != nil {
		return err
	}
	// A VF whose record is damaged is not on the host, and so is not chosen either.
	records, err := j.store.Readable()
	if err != nil {
		return fmt.Errorf("cannot tell which VFs are taken: %w", err)
	}
	holders := map[sysfs.PCI]*record.Record{}
	for _, r := range records {
		if r.VF != nil {
			holders[r.VF.PCI] = r
		}
	}
	var taken []string
	for _, vf := range candidates {
		if holder := holders[vf]; holder != nil && !j.reclaim(holder) {
			taken = append(taken, fmt.Sprintf("%s is held by %s as %s", vf, holder.Owner(), holder.IfName))
		} else if err := j.noteVF(vf); err == nil || j.Device != "" || errors.Is(err, ErrConfig) && j.sys.Netdev(vf) != "" {
			return err
		} else {
			taken = append(taken, err.Error())
		}
	}
	return fmt.Errorf("%w: %s", ErrTaken, strings.Join(taken, "; "))
}

func (j *job) candidates() (vfs []sysfs.PCI, err error) {
	if j.Device != "" {
		if !j.sys.Exists(j.Device) {
			return nil, misconfigured("deviceID: this node has no PCI device %s", j.Device)
		} else if j.sys.PF(j.Device) == "" {
			return nil, misconfigured(`deviceID: %s is not a virtual function; to take one of a physical function's, name it as "master"`, j.Device)
		} else if j.sys.LacksIPoIB(j.Device) {
			return nil, misconfigured("VF %s: %v", j.Device, sysfs.ErrNoIPoIB)
		}
		return []sysfs.PCI{j.Device}, nil
	}
	for _, master := range j.Masters {
		pf, err := sysfs.ParsePCI(master)
		if err != nil {
			pf = j.sys.DeviceOf(master)
		}
		// Without the module, an InfiniBand function has no name to be found by.
		if j.sys.LacksIPoIB(pf) || pf == "" && slices.ContainsFunc(j.sys.PFs(), j.sys.LacksIPoIB) {
			return nil, misconfigured("master: %q: %v", master, sysfs.ErrNoIPoIB)
		}
		if pf == "" || len(j.sys.VFs(pf)) == 0 {
			return nil, misconfigured("master: %q is not a physical function with VFs; check its name, and its sriov_numvfs", master)
		}
		vfs = append(vfs, j.sys.VFs(pf)...)
	}
	return vfs, nil
}

// reclaim restores and frees a VF whose pod is gone. The record stays, without
// its devices, for the DEL or GC that has yet to release its address.
func (j *job) reclaim(holder *record.Record) bool {
	ns, err := holder.OpenNetns()
	if err == nil {
		ns.Close()
	}
	if !errors.Is(err, netns.ErrGone) {
		return false
	}
	unlock, err := j.store.Lock(holder.Key, false)
	if err != nil {
		return false
	}
	defer unlock()
	holder, err = j.store.Read(holder.Key)
	if holder == nil {
		return err == nil
	}
	err = j.Undo(holder)
	if err == nil {
		holder.VF, holder.RDMAMove, holder.SoftRoCE, holder.Served = nil, nil, "", false
		err = j.store.Write(holder)
	}
	if err != nil {
		j.log.Warn("cannot reclaim a VF from a pod that is gone", zap.String("pod", holder.Owner()), zap.Error(err))
		return false
	}
	j.log.Info("reclaimed a VF from a pod that is gone", zap.String("pod", holder.Owner()))
	return true
}

// noteVF records the VF as it is: once, and before any change.
func (j *job) noteVF(pci sysfs.PCI) error {
	vf := &record.VF{PCI: pci, Driver: j.sys.Driver(pci)}
	if vf.Driver == "" || vf.Driver == "vfio-pci" || strings.Contains(vf.Driver, "uio") {
		return misconfigured("VF %s is bound to %s, so it has no QP 1 for the agent to serve: bind it to its network driver", pci, cmp.Or(vf.Driver, "no driver"))
	}
	// A VF that another plugin's pod has just left takes a moment to come back.
	wait := time.Duration(0)
	if j.Device != "" {
		wait = deviceWait
	}
	link, err := j.hostLink(pci, wait)
	if err != nil {
		return err
	}
	a := link.Attrs()
	vf.Name, vf.AltNames, vf.Alias, vf.MTU, vf.Up = a.Name, a.AltNames, a.Alias, a.MTU, a.Flags&net.FlagUp != 0
	vf.Admin, err = j.hw.admin(j.sys, pci)
	if err != nil {
		return fmt.Errorf("reading the settings of VF %s: %w", pci, err)
	}
	device, err := j.readHCA(j.sys, pci)
	if err != nil {
		return err
	}
	_, infiniBand := j.hw.pkeyOf(link)
	if infiniBand {
		vf.IPoIBMode = modeOf(link)
		err = j.planGUID(vf, device)
	} else {
		vf.MAC = a.HardwareAddr.String()
		err = j.planMAC(vf, device)
	}
	if err != nil {
		return err
	}
	j.rec.VF, j.rec.DeviceID = vf, cmp.Or(j.rec.DeviceID, string(pci))
	j.useHCA(device)
	if infiniBand {
		j.useGrantedPKey()
	}
	if infiniBand && !j.rec.OwnPKey {
		j.rec.IPoIBParent = j.shortName("ibp")
	}
	return nil
}

// noGUID is how drivers, and the plugins before us, say that a VF has none.
func noGUID(g mad.GUID) bool { return g == 0 || g == math.MaxUint64 }

func (j *job) planGUID(vf *record.VF, device *hca) error {
	if ethernet := slices.DeleteFunc(slices.Clone(j.AdminKeys), func(key string) bool { return key == "link_state" }); len(ethernet) > 0 || j.MAC != nil {
		return misconfigured("%s: VF %s is InfiniBand, and that is an Ethernet setting", append(ethernet, "mac")[0], vf.PCI)
	}
	if device == nil {
		return fmt.Errorf("InfiniBand VF %s has no RDMA device in the host's namespace", vf.PCI)
	}
	now := device.guids
	if j.GUID == 0 && (noGUID(now.Node) || noGUID(now.Port)) {
		j.GUID = mad.GUID(binary.BigEndian.Uint64(j.stableAddress(vf.PCI)))
	}
	if j.GUID != 0 && now != (record.GUIDs{Node: j.GUID, Port: j.GUID}) {
		vf.GUIDs = &now
	}
	return nil
}

// A RoCE adapter derives its GUIDs from the MAC that the PF gives it, and has none without one.
func (j *job) planMAC(vf *record.VF, device *hca) error {
	if j.GUID != 0 {
		return misconfigured("guid: VF %s is Ethernet, and takes its GUIDs from its MAC", vf.PCI)
	}
	if j.MAC == nil && device != nil && noGUID(device.guids.Node) {
		j.MAC = j.stableAddress(vf.PCI)[:6]
	}
	return nil
}

// stableAddress is a locally administered address that is always the same for
// a VF. It hashes the PF's own, which its maker made unique.
func (j *job) stableAddress(vf sysfs.PCI) []byte {
	pf := j.sys.PF(vf)
	identity := fmt.Sprint(j.sys.NodeGUID(j.sys.RDMADevice(pf)), slices.Index(j.sys.VFs(pf), vf))
	if link, err := j.hostLink(pf, 0); err == nil {
		// A bond overwrites the current address, and an IPoIB one begins with a QP number.
		address := link.Attrs().PermHWAddr
		if len(address) == 0 {
			address = link.Attrs().HardwareAddr
		}
		identity += address[max(len(address)-8, 0):].String()
	}
	hash := sha256.Sum256([]byte(identity))
	hash[0] = hash[0]&^1 | 2
	return hash[:8]
}
