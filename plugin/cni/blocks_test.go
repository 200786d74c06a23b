package cni

import (
	"fmt"
	"strings"
	"testing"
)

func TestNodeBlocksKeys(t *testing.T) {
	for keys, want := range map[string]string{
		`"subnet": "192.0.2.0/24", "addressesPerNode": 16, "routes": []`:              "<nil>",
		`"subnet": "192.0.2.0/24"`:                                                    "addressesPerNode is 0",
		`"subnet": "192.0.2.0/24", "addressesPerNode": 10`:                            "a power of two",
		`"subnet": "192.0.2.0/28", "addressesPerNode": 32`:                            "more than 192.0.2.0/28 has",
		`"subnet": "192.0.2.1/24", "addressesPerNode": 16`:                            "write 192.0.2.0/24",
		`"range": "192.0.2.0/24", "addressesPerNode": 16`:                             "give a CIDR",
		`"subnet": "192.0.2.0/24", "addressesPerNode": 16, "rangeStart": "192.0.2.9"`: `no key "rangeStart"`,
		`"subnet": "192.0.2.0/24", "addressesPerNode": 16, "exclude": ["::/0"]`:       "is outside",
	} {
		c, err := parseConfig(fmt.Appendf(nil, `{"name": "n", "ipam": {"type": "node-blocks", %s}}`, keys), "")
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: %v", keys, err)
		}
		if !strings.Contains(string(c.raw["ipam"]), `"type":"host-local"`) {
			t.Errorf("DEL would run %s", c.raw["ipam"])
		}
	}
}
