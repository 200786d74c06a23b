package policy

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

const sample = `{"default": "deny", "partitions": [{"pkey": 1, "addresses": ["192.0.2.0/24", "fe80::/64"]}], "rules": [
	{"action": "deny", "direction": "in", "ports": [22, "30-39"]}, {"action": "allow", "peers": ["192.0.2.0/25", "fe80::7"], "namespaces": ["a"]}]}`

func TestVerdicts(t *testing.T) {
	p, err := Parse([]byte(sample))
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		direction       Direction
		namespace, peer string
		port            uint16
		want            string
	}{
		{In, "a", "192.0.2.1", 39, "rule 1"}, {In, "a", "192.0.2.1", 40, ""}, {Out, "a", "fe80::7", 22, ""}, {Out, "b", "192.0.2.1", 1, "the default"},
		{Out, "a", "192.0.2.128", 1, "the default"}, {Out, "a", "198.51.100.1", 1, "the address ranges of partition 0x8001"},
	} {
		r := Request{Direction: c.direction, Namespace: c.namespace, PKey: 0x8001, ServiceID: mad.SpaceUDP.Service(c.port), GID: mad.GIDFromIP(netip.MustParseAddr(c.peer))}
		if got := p.Denial(&r); got != c.want {
			t.Errorf("%+v: %q", c, got)
		}
	}
	for bad, want := range map[string]string{`{"rules": [{"action": "deny", "peer": []}]}`: `"peer"`, `{"rules": [{}]}`: "rule 1", `{"default": "no"}`: "default",
		`{"rules": [{"ports": ["9-1"]}]}`: "9-1", `{"rules": [{"peers": ["::ffff:192.0.2.0/120"]}]}`: "192.0.2.0/24", `{"partitions": [{"pkey": "1"}]}`: "ambiguous",
		`{"rules": [{"action": "allow", "peers": []}]}`: "empty", `{"rules": [{"action": "deny", "peers": [null]}]}`: "empty"} {
		if _, err := Parse([]byte(bad)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: %v", bad, err)
		}
	}
}

// A policy goes from the CNI plugin to the agent, and into a record, as JSON.
func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Fuzz(func(t *testing.T, b []byte) {
		if p, err := Parse(b); err == nil {
			first, _ := json.Marshal(p)
			back, err := Parse(first)
			if second, _ := json.Marshal(back); err != nil || !bytes.Equal(first, second) {
				t.Errorf("%s came back as %s: %v", first, second, err)
			}
		}
	})
}
