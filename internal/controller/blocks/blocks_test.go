package blocks

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// A real API server checks the rest, in make e2e.

func TestFreeBlocks(t *testing.T) {
	cidr := netip.MustParsePrefix
	for _, c := range []struct {
		subnet string
		taken  []netip.Prefix
		want   string
	}{
		{"192.0.2.0/26", []netip.Prefix{cidr("192.0.2.17/32")}, "[192.0.2.0/28 192.0.2.32/28 192.0.2.48/28]"},
		{"192.0.2.0/26", []netip.Prefix{cidr("192.0.0.0/16")}, "[]"},
		{"255.255.255.240/28", nil, "[255.255.255.240/28]"},
		{"2001:db8::/64", []netip.Prefix{cidr("2001:db8::/65")}, "[2001:db8:0:0:8000::/124 2001:db8::8000:0:0:10/124 2001:db8::8000:0:0:20/124]"},
	} {
		want := &nodeapi.BlockRequest{Subnet: cidr(c.subnet), AddressesPerNode: 16}
		Equal(t, c.subnet, fmt.Sprint(freeBlocks(want, c.taken, 3)), c.want)
	}
}

func FuzzRequest(f *testing.F) {
	f.Add([]byte(`{"subnet": "192.0.2.0/24", "addressesPerNode": 16, "exclude": ["192.0.2.1/25"]}`))
	f.Fuzz(func(t *testing.T, b []byte) {
		var want nodeapi.BlockRequest
		if json.Unmarshal(b, &want) != nil || want.Check() != nil {
			return
		}
		for _, block := range freeBlocks(&want, want.Exclude, 8) {
			if !want.Subnet.Contains(block.Addr()) || block != block.Masked() || overlapsAny(block, want.Exclude) {
				t.Errorf("%s gives %v", b, block)
			}
		}
	})
}
