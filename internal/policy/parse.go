package policy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// Parse reads a policy in JSON. A condition that is left out matches everything, so
// whatever could be one that got lost is an error: an unknown, repeated or blank key.
// So is a rule that can match nothing.
func Parse(b []byte) (*Policy, error) {
	p, err := ParseStored(b)
	if err != nil {
		return nil, err
	}
	if err := p.checkMatchable(); err != nil {
		return nil, err
	}
	return p, nil
}

// ParseStored is Parse for a policy that is already in force, whose rules may match nothing.
func ParseStored(b []byte) (*Policy, error) {
	if !json.Valid(b) {
		return nil, json.Unmarshal(b, new(json.RawMessage))
	}
	if err := checkFilled(json.NewDecoder(bytes.NewReader(b)), nil); err != nil {
		return nil, err
	}
	var p Policy
	d := json.NewDecoder(bytes.NewReader(b))
	d.DisallowUnknownFields()
	if err := d.Decode(&p); err != nil {
		return nil, err
	}
	if err := p.validate(); err != nil {
		return nil, err
	}
	return &p, nil
}

// place is the way to a value, as people count: "rule 2", "peers".
type place []string

func (p place) String() string {
	if len(p) == 0 {
		return "it"
	}
	return text.Safe(strings.Join(p, ": "))
}

func (p place) key(name string) place { return append(slices.Clone(p), name) }

func (p place) entry(n int) place {
	if len(p) == 1 {
		return place{fmt.Sprint(strings.TrimSuffix(p[0], "s"), " ", n)}
	}
	return p.key(fmt.Sprint("entry ", n))
}

// maxDepth is that of an address in a rule.
const maxDepth = 4

// checkFilled reads one value of valid JSON.
func checkFilled(d *json.Decoder, at place) error {
	token, err := d.Token()
	switch {
	case err != nil:
		return fmt.Errorf("%v: %w", at, err)
	case token == nil || token == "":
		return fmt.Errorf("%v is blank or empty, perhaps because its entries are commented out: fill it, or remove it", at)
	case len(at) > maxDepth:
		return fmt.Errorf("%v is nested too deeply", at)
	case token == json.Delim('['):
		return checkList(d, at)
	case token == json.Delim('{'):
		return checkObject(d, at)
	}
	return nil
}

func checkList(d *json.Decoder, at place) error {
	if len(at) == 0 {
		return errors.New(`it is a list; put the rules under "rules"`)
	}
	for n := 1; d.More(); n++ {
		if err := checkFilled(d, at.entry(n)); err != nil {
			return err
		}
	}
	_, err := d.Token()
	return err
}

func checkObject(d *json.Decoder, at place) error {
	seen := map[string]bool{}
	for d.More() {
		token, _ := d.Token() // in valid JSON a key comes next
		key := fmt.Sprint(token)
		// The decoder ignores case, and would let the second replace the first.
		if seen[strings.ToUpper(key)] {
			return fmt.Errorf("%v is given twice: keep one", at.key(key))
		}
		seen[strings.ToUpper(key)] = true
		if err := checkFilled(d, at.key(key)); err != nil {
			return err
		}
	}
	_, err := d.Token()
	return err
}

func (p *Policy) validate() error {
	if p.Default != "" && p.Default != Allow && p.Default != Deny {
		return fmt.Errorf("default is %q: write allow or deny", p.Default)
	}
	entries := 0
	for i, r := range p.Rules {
		if r.Action != Allow && r.Action != Deny {
			return fmt.Errorf("rule %d: action is %q: write allow or deny", i+1, r.Action)
		}
		if r.Direction != "" && r.Direction != In && r.Direction != Out {
			return fmt.Errorf("rule %d: direction is %q: write in or out, or leave it out for both", i+1, r.Direction)
		}
		// An empty list, as a template may leave, must not be read as "anyone".
		if empty(r.Peers) || empty(r.Ports) || empty(r.Namespaces) || slices.Contains(r.Peers, Peers{}) {
			return fmt.Errorf("rule %d has an empty list or entry: fill it, or leave the condition out to match everything", i+1)
		}
		entries += 1 + len(r.Peers) + len(r.Ports) + len(r.Namespaces)
	}
	for i, part := range p.Partitions {
		if part.PKey == 0 || empty(part.Addresses) || slices.Contains(slices.Concat(part.Addresses, part.DefaultPartitionPeers), Peers{}) {
			return fmt.Errorf("partition %d has no pkey, or an empty list or entry", i+1)
		}
		entries += 1 + len(part.Addresses) + len(part.DefaultPartitionPeers)
	}
	if entries > MaxEntries {
		return fmt.Errorf("the policy has %d rules and conditions, over the limit of %d", entries, MaxEntries)
	}
	return nil
}

func empty[T any](list []T) bool { return list != nil && len(list) == 0 }
