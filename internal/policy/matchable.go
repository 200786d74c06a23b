package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// checkMatchable finds a rule that no request can meet. If that rule denies, it is a hole.
func (p *Policy) checkMatchable() error {
	for i := range p.Rules {
		if err := p.Rules[i].checkConditions(); err != nil {
			return fmt.Errorf("rule %d: %w", i+1, err)
		}
		if err := p.checkReached(i); err != nil {
			return err
		}
	}
	for i, partition := range p.Partitions {
		if err := checkPeers(slices.Concat(partition.Addresses, partition.DefaultPartitionPeers)); err != nil {
			return fmt.Errorf("partition %d: %w", i+1, err)
		}
	}
	return nil
}

func (rule *Rule) checkConditions() error {
	for _, name := range rule.Namespaces {
		if err := checkNamespace(name); err != nil {
			return fmt.Errorf("no namespace can have the name %.80q: %w", name, err)
		}
	}
	if slices.Contains(rule.Ports, PortRange{}) {
		return errors.New("nothing listens on port 0: leave ports out to match every port")
	}
	return checkPeers(rule.Peers)
}

// isLabel reports an RFC 1123 label, which Kubernetes demands of a namespace's name.
func isLabel(name string) bool {
	const longest, alphabet = 63, "abcdefghijklmnopqrstuvwxyz0123456789-"
	hasOnlyAlphabet := strings.Trim(name, alphabet) == ""
	return hasOnlyAlphabet && name != "" && len(name) <= longest && strings.Trim(name, "-") == name
}

func checkNamespace(name string) error {
	switch {
	case isLabel(name):
		return nil
	case name == "*":
		return errors.New("leave namespaces out to match all of them")
	case strings.ContainsAny(name, "*?["):
		return errors.New("there are no patterns, so list each namespace")
	case strings.ContainsAny(name, ", "):
		return errors.New("give each name an entry of its own, without spaces")
	case isLabel(strings.ToLower(name)):
		return fmt.Errorf("write %q", strings.ToLower(name))
	}
	return errors.New("a name has up to 63 lower-case letters, digits and hyphens")
}

func checkPeers(peers []Peers) error {
	for _, p := range peers {
		if p.Addr().IsUnspecified() && p.IsSingleIP() {
			return fmt.Errorf("no peer has the address %v: write %[1]v/0 to match all of its family", p.Addr())
		}
	}
	return nil
}

// checkReached fails for a denial whose requests an earlier rule allows. The opposite is
// let through: it is how an operator shuts everything for a while.
func (p *Policy) checkReached(index int) error {
	rule := &p.Rules[index]
	if rule.Action != Deny {
		return nil
	}
	for i := range p.Rules[:index] {
		earlier := &p.Rules[i]
		if !earlier.covers(rule) {
			continue
		}
		if earlier.Action == Deny {
			return nil
		}
		return fmt.Errorf("rule %d can deny nothing, since rule %d allows all that it matches: "+
			"the first match decides, so move it up", index+1, i+1)
	}
	return nil
}

// covers reports whether a rule matches every request that the other does.
func (rule *Rule) covers(other *Rule) bool {
	sameName := func(a, b string) bool { return a == b }
	holdsPeers := func(a, b Peers) bool { return a.Bits() <= b.Bits() && a.Contains(b.Addr()) }
	holdsPorts := func(a, b PortRange) bool { return a.From <= b.From && b.To <= a.To }
	hasDirection := rule.Direction == "" || rule.Direction == other.Direction
	return hasDirection && coversAll(rule.Peers, other.Peers, holdsPeers) &&
		coversAll(rule.Ports, other.Ports, holdsPorts) && coversAll(rule.Namespaces, other.Namespaces, sameName)
}

// coversAll compares two conditions, of which an empty one matches everything.
func coversAll[T any](outer, inner []T, holds func(outer, inner T) bool) bool {
	if len(outer) == 0 || len(inner) == 0 {
		return len(outer) == 0
	}
	for _, entry := range inner {
		if !slices.ContainsFunc(outer, func(o T) bool { return holds(o, entry) }) {
			return false
		}
	}
	return true
}
