package history

import (
	"net/netip"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Sighting is a connection at one moment. Formatting it is left to another goroutine.
type Sighting struct {
	Info     cm.Info
	version  mad.Version
	started  time.Time
	identity *nodeapi.Identity
	ifName   string
}

// Sight takes a connection on an interface.
func (h *History) Sight(snap *cep.Snapshot, ifName string) Sighting { return h.cfg.sight(snap, ifName) }

func (c *Config) sight(snap *cep.Snapshot, ifName string) Sighting {
	v := Sighting{Info: snap.Info, version: snap.Version, started: c.wallClock(snap.Born), identity: &c.Identity, ifName: ifName}
	if snap.Version == cep.Delegated {
		v.Info.RemoteID = 0 // it only stands in for the peer's
	}
	return v
}

// Interface names the scope that the connection is on.
func (s *Sighting) Interface() string { return s.ifName }

// Conn is the sighting as the node API has it.
func (s *Sighting) Conn() nodeapi.Conn {
	i, role := &s.Info, "passive"
	if i.Active {
		role = "active"
	}
	return nodeapi.Conn{ID: nodeapi.ConnID(i.LocalID), Identity: *s.identity, Interface: s.ifName, State: i.State, Role: role,
		Transport: i.Transport.String(), PKey: i.Primary.PKey,
		Local: addressOf(i.Local, i.Primary.LocalGID), Remote: addressOf(i.Remote, i.Primary.RemoteGID),
		LocalQPN: i.LocalQPN, RemoteQPN: i.RemoteQPN, LocalCommID: i.LocalID, RemoteCommID: i.RemoteID, Started: s.started,
		CM: carrierName(s.version)}
}

func addressOf(ip netip.AddrPort, gid mad.GID) string {
	if ip.IsValid() {
		return ip.String()
	}
	return gid.String()
}

func carrierName(v mad.Version) nodeapi.CM {
	if v == cep.Delegated {
		return nodeapi.Kernel
	}
	return nodeapi.CEP
}

func (c *Config) wallClock(t cep.Time) time.Time { return c.Epoch.Add(time.Duration(t)) }
