// Package policy decides who may connect to whom. It is pure: a request goes
// in and a verdict comes out. docs/security.md describes the format.
package policy

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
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
	// Disconnect applies the policy to the connections that already exist.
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
	if p.Prefix, err = netip.ParsePrefix(s); err != nil || p.Addr().Is4In6() {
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

// Parse reads a policy in JSON. An unknown key is an error: a misspelt
// condition would otherwise match everything.
func Parse(b []byte) (*Policy, error) {
	var p Policy
	d := json.NewDecoder(bytes.NewReader(b))
	d.DisallowUnknownFields()
	if err := d.Decode(&p); err != nil {
		return nil, err
	}
	if p.Default != "" && p.Default != Allow && p.Default != Deny {
		return nil, fmt.Errorf("default is %q: write allow or deny", p.Default)
	}
	entries := 0
	for i, r := range p.Rules {
		if r.Action != Allow && r.Action != Deny {
			return nil, fmt.Errorf("rule %d: action is %q: write allow or deny", i+1, r.Action)
		}
		if r.Direction != "" && r.Direction != In && r.Direction != Out {
			return nil, fmt.Errorf("rule %d: direction is %q: write in or out, or leave it out for both", i+1, r.Direction)
		}
		// An empty list, as a template may leave, must not be read as "anyone".
		if empty(r.Peers) || empty(r.Ports) || empty(r.Namespaces) || slices.Contains(r.Peers, Peers{}) {
			return nil, fmt.Errorf("rule %d has an empty list or entry: fill it, or leave the condition out to match everything", i+1)
		}
		entries += 1 + len(r.Peers) + len(r.Ports) + len(r.Namespaces)
	}
	for i, part := range p.Partitions {
		if part.PKey == 0 || empty(part.Addresses) || slices.Contains(slices.Concat(part.Addresses, part.DefaultPartitionPeers), Peers{}) {
			return nil, fmt.Errorf("partition %d has no pkey, or an empty list or entry", i+1)
		}
		entries += 1 + len(part.Addresses) + len(part.DefaultPartitionPeers)
	}
	if entries > MaxEntries {
		return nil, fmt.Errorf("the policy has %d rules and conditions, over the limit of %d", entries, MaxEntries)
	}
	return &p, nil
}

func empty[T any](list []T) bool { return list != nil && len(list) == 0 }

// Request is what a policy judges.
type Request struct {
	Direction Direction
	// Namespace is the local pod's, and PKey its partition.
	Namespace string
	PKey      mad.PKey
	ServiceID mad.ServiceID
	GID       mad.GID
	// IP is optional.
	IP netip.Addr
	// Default means that the request is made in the default partition, which is not the pod's.
	Default bool
}

func (r *Request) within(peers []Peers) bool {
	return slices.ContainsFunc(peers, func(p Peers) bool { return p.Contains(r.GID.IP()) || p.Contains(r.IP) })
}

func (rule *Rule) matches(r *Request) bool {
	_, port, hasPort := r.ServiceID.Port()
	return (rule.Direction == "" || rule.Direction == r.Direction) &&
		(len(rule.Peers) == 0 || r.within(rule.Peers)) &&
		(len(rule.Namespaces) == 0 || slices.Contains(rule.Namespaces, r.Namespace)) &&
		(len(rule.Ports) == 0 || hasPort && slices.ContainsFunc(rule.Ports, func(p PortRange) bool { return p.From <= port && port <= p.To }))
}

// Denial names what denies a request, or is empty if nothing does.
func (p *Policy) Denial(r *Request) string {
	if p == nil {
		return ""
	}
	for _, part := range p.Partitions {
		if !r.Default && part.PKey.Partition() == r.PKey.Partition() && len(part.Addresses) > 0 && !r.within(part.Addresses) {
			return fmt.Sprintf("the address ranges of partition %v", r.PKey)
		}
	}
	for i := range p.Rules {
		if rule := &p.Rules[i]; rule.matches(r) {
			if rule.Action == Allow {
				return ""
			}
			return fmt.Sprintf("rule %d", i+1)
		}
	}
	if p.Default == Deny {
		return "the default"
	}
	return ""
}

// GrantsDefault reports whether a partition may reach a peer in the default one.
func (p *Policy) GrantsDefault(pkey mad.PKey, peer mad.GID) bool {
	r := Request{GID: peer}
	return p != nil && slices.ContainsFunc(p.Partitions, func(part Partition) bool {
		return part.PKey.Partition() == pkey.Partition() && r.within(part.DefaultPartitionPeers)
	})
}
