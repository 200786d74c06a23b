package policyfile

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

func TestNothingIsLeftOutInSilence(t *testing.T) {
	const allow = "default: deny\nrules:\n  - action: allow\n"
	for content, want := range map[string]string{
		allow + "    peers:\n    # - 192.0.2.7\n":                  "rule 1: peers is blank",
		allow + "    namespaces:\n":                                "rule 1: namespaces is blank",
		allow + "    ports: ~\n":                                   "rule 1: ports is blank",
		allow + "    direction: ''\n":                              "rule 1: direction is blank",
		allow + "    namespaces:\n    - a\n    -\n":                "rule 1: namespaces: entry 2 is blank",
		allow + "    peers: [192.0.2.7]\n    Peers: [192.0.2.8]\n": "given twice",
		allow + "  -\n":                                            "rule 2 is blank",
		"partitions:\n  - pkey: 0xffff\n    addresses:\n":          "partition 1: addresses is blank",
		"default:\n":                 "default is blank",
		"rules:\n# - action: deny\n": "rules is blank",
		"disconnect:\n":              "disconnect is blank",
		"default: allow\n---\nrules: [{action: deny}]\n": "document 2",
		"default: allow\n---\n---\ndefault: deny\n":      "document 3",
		"# nothing\n":                          "it is empty",
		"- action: deny\n":                     "it is a list",
		"---\ndefault: deny\n---\n# the end\n": "<nil>",
	} {
		if _, err := readText(t, content); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: %v", content, err)
		}
	}
}

func readText(t *testing.T, content string) (*policy.Policy, error) {
	path := filepath.Join(t.TempDir(), "policy.yaml")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return Read(path)
}

func TestRuleThatCannotMatch(t *testing.T) {
	const deny, allowSome = "rules:\n- action: deny\n  ", "rules:\n- {action: allow, peers: [192.0.2.0/24], ports: [1-99]}\n"
	for content, want := range map[string]string{
		deny + `namespaces: ["*"]`:                   "leave namespaces out",
		deny + `namespaces: ["train*"]`:              "no patterns",
		deny + "namespaces:\n  - training, dev":      "an entry of its own",
		deny + "namespaces: [Training]":              `write "training"`,
		deny + "namespaces: [team_a]":                "lower-case letters",
		deny + "ports: [0443]":                       "line 3: YAML reads 0443 as octal",
		deny + "ports: [0]":                          "port 0",
		deny + "peers: [0.0.0.0]":                    "write 0.0.0.0/0",
		deny + `ports: ["0443", 0-9]`:                "<nil>",
		"partitions: [{pkey: 8001}]":                 `write "0x8001"`,
		"partitions: [{pkey: 1, addresses: ['::']}]": "write ::/0",
		allowSome + "- {action: deny, peers: [192.0.2.7], ports: [22], direction: in}": "rule 2 can deny nothing",
		allowSome + "- {action: deny, peers: [192.0.2.7]}":                             "<nil>",
		"rules: [{action: deny}, {action: allow}, {action: deny, ports: [22]}]":        "<nil>",
	} {
		if _, err := readText(t, content); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: %v", content, err)
		}
	}
}

func TestPKeysAsPeopleWriteThem(t *testing.T) {
	for written, want := range map[string]mad.PKey{"0x8001": 0x8001, "0x0010": 0x10, `"0x10"`: 0x10, "32769": 0x8001, "9": 9} {
		p, err := readText(t, "disconnect: yes\npartitions:\n- pkey: "+written)
		if err != nil || p.Partitions[0].PKey != want || !p.Disconnect {
			t.Errorf("%s: %+v, %v", written, p, err)
		}
	}
}
