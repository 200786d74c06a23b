// Package policy decides who may connect to whom. A request goes in and a
// verdict comes out. docs/policy.md describes the format.
package policy

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// MaxEntries bounds a policy's rules, partitions and addresses, all together.
const MaxEntries = 4096

// Policy is a list of rules, of which the first match decides. Nil allows everything.
type Policy struct {
	Default Action `json:"default,omitempty"`
	// Audit has Default, Rules and Disconnect refuse nothing. Partitions hold all the same.
	Audit bool `json:"audit,omitempty"`
	// Disconnect applies every kind of policy to the connections and QPs that already exist.
	Disconnect bool        `json:"disconnect,omitempty"`
	Rules      []Rule      `json:"rules,omitempty"`
	Partitions []Partition `json:"partitions,omitempty"`
}

type (
	// Action is "allow" or "deny".
	Action string
	// Direction is "in" or "out".
	Direction string
)

// The actions and directions.
const (
	Allow Action    = "allow"
	Deny  Action    = "deny"
	In    Direction = "in"
	Out   Direction = "out"
)

// DirectionOf is In for a peer's request.
func DirectionOf(inbound bool) Direction {
	if inbound {
		return In
	}
	return Out
}

// Rule matches a request that meets every condition it states.
type Rule struct {
	Action     Action      `json:"action"`
	Direction  Direction   `json:"direction,omitempty"`
	Peers      []Peers     `json:"peers,omitempty"`
	Ports      []PortRange `json:"ports,omitempty"`
	Namespaces []string    `json:"namespaces,omitempty"`
}

// Partition is what RoCE's wire cannot say about a partition.
type Partition struct {
	PKey mad.PKey `json:"pkey"`
	// Addresses, if given, are the only peers that may be in the partition.
	Addresses []Peers `json:"addresses,omitempty"`
	// DefaultPartitionPeers are reached in the default partition instead.
	DefaultPartitionPeers []Peers `json:"defaultPartitionPeers,omitempty"`
}

// Peers is a CIDR, or one IP address or GID.
type Peers struct{ netip.Prefix }

// UnmarshalText reads either form.
func (p *Peers) UnmarshalText(b []byte) (err error) {
	s := strings.TrimSpace(string(b))
	if ip, err := netip.ParseAddr(s); err == nil {
		p.Prefix = netip.PrefixFrom(ip.Unmap().WithZone(""), ip.Unmap().BitLen())
		return nil
	}
	p.Prefix, err = netip.ParsePrefix(s)
	if err != nil || p.Addr().Is4In6() {
		return fmt.Errorf("%q is not a CIDR, an IP address or a GID; write IPv4 ranges as 192.0.2.0/24", b)
	}
	return nil
}

// PortRange is inclusive.
type PortRange struct{ From, To uint16 }

// UnmarshalJSON reads 4420, "4420" or "4420-4429".
func (r *PortRange) UnmarshalJSON(b []byte) error {
	first, last, ranged := strings.Cut(strings.Trim(string(b), `"`), "-")
	if !ranged {
		last = first
	}
	from, err1 := strconv.ParseUint(strings.TrimSpace(first), 10, 16)
	to, err2 := strconv.ParseUint(strings.TrimSpace(last), 10, 16)
	if err1 != nil || err2 != nil || from > to {
		return fmt.Errorf("%s is not a port or a range such as 4420-4429, within 0 to 65535", text.Safe(string(b)))
	}
	*r = PortRange{uint16(from), uint16(to)}
	return nil
}

// MarshalText gives the range form.
func (r PortRange) MarshalText() ([]byte, error) { return fmt.Appendf(nil, "%d-%d", r.From, r.To), nil }
