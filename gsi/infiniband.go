package gsi

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// infiniBandPort is a port's files in sysfs.
type infiniBandPort interface {
	Active() bool
	LID() mad.LID
	SM() (mad.LID, uint8)
	GID(index uint8) mad.GID
	PKeyTableSize() int
	PKey(index uint16) mad.PKey
}

func (l *Link) readInfiniBand(port infiniBandPort, nic *netdev, known *Link) error {
	l.MTU = mad.MTU4096
	l.LID, l.Up = port.LID(), port.Active()
	l.SMLID, l.SMSL = port.SM()
	// A port that is down has no valid LID, GID prefix or P_Keys. It usually gets
	// the same ones back, and its connections are to outlast that.
	if !l.Up || l.LID == 0 || l.LID == mad.PermissiveLID || l.SMLID == 0 {
		if known == nil {
			return fmt.Errorf("%w: port %d of %s is not active: check the cable, the VF's link_state, and that a subnet manager runs", ErrNotReady, l.PortNum, l.Device)
		}
		l.Up, l.LID, l.SMLID, l.SMSL = false, known.LID, known.SMLID, known.SMSL
		l.keepPKeys(known)
		l.setGID(known.Addresses[0].GID, nic)
		return nil
	}
	gid := port.GID(0)
	l.setGID(gid, nic)
	// IPoIB's parent interface always has the table's first entry.
	l.InterfacePKey = nic.childPKey
	if l.InterfacePKey == 0 {
		l.InterfacePKey = port.PKey(0)
	}
	if l.OwnPKey {
		l.PKey = l.InterfacePKey | mad.FullMember
	}
	// Each entry costs a firmware command, so the table is searched only after a change.
	if known != nil && known.Up && known.PKey == l.PKey && known.SMLID == l.SMLID && port.PKey(known.PKeyIndex) == known.Granted {
		l.Granted, l.PKeyIndex, l.SAPKeyIndex = known.Granted, known.PKeyIndex, known.SAPKeyIndex
		return nil
	}
	table := make([]mad.PKey, port.PKeyTableSize())
	for i := range table {
		table[i] = port.PKey(uint16(i))
	}
	return l.findPKey(table, mad.GUID(binary.BigEndian.Uint64(gid[8:])))
}

func (l *Link) keepPKeys(known *Link) {
	l.PKey, l.InterfacePKey = known.PKey, known.InterfacePKey
	l.Granted, l.PKeyIndex, l.SAPKeyIndex = known.Granted, known.PKeyIndex, known.SAPKeyIndex
}

// setGID gives each IP address the port's one GID.
func (l *Link) setGID(gid mad.GID, nic *netdev) {
	for _, ip := range nic.ips {
		l.Addresses = append(l.Addresses, Address{GID: gid, IP: ip})
	}
	if len(nic.ips) == 0 {
		l.Addresses = []Address{{GID: gid}}
	}
}

// findPKey takes the membership that the subnet manager granted, full if both.
func (l *Link) findPKey(table []mad.PKey, port mad.GUID) error {
	indexOf := func(pkey mad.PKey) int {
		if i := slices.Index(table, pkey|mad.FullMember); i >= 0 {
			return i
		}
		return slices.Index(table, pkey.Partition())
	}
	l.SAPKeyIndex = uint16(max(indexOf(mad.DefaultPKey), 0))
	if i := indexOf(l.PKey); i >= 0 && l.PKey.Partition() != 0 {
		l.Granted, l.PKeyIndex = table[i], uint16(i)
		return nil
	}
	table = slices.DeleteFunc(table, func(p mad.PKey) bool { return p.Partition() == 0 })
	return fmt.Errorf("%w: %s is not in partition %v (its table has %v): add GUID %v to that partition in the subnet manager",
		ErrNotReady, l.Device, l.PKey, table, port)
}
