//go:build kubernetes

package kubernetes

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy/policyfile"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestChartGivesPartitionsTheirAddresses(t *testing.T) {
	c := newCluster(t)
	render := func(values string) (partitions string, err error) {
		out, err := c.try("helm", "", "template", "deploy/helm", "-s", "templates/configmap.yaml", "-f", c.write("values.yaml", values))
		if err != nil {
			return "", err
		}
		var files corev1.ConfigMap
		OK(t, yaml.Unmarshal([]byte(out), &files))
		for _, p := range Must(policyfile.Read(c.write("policy.yaml", files.Data["policy.yaml"])))(t).Partitions {
			partitions += fmt.Sprint(p.PKey, p.Addresses)
		}
		return partitions, nil
	}
	networks := func(configs ...string) string {
		var entries []string
		for i, config := range configs {
			entries = append(entries, fmt.Sprintf("{name: n%d, resourceName: rdma-cm-plugin.io/roce, config: {%s}}", i, config))
		}
		return "networks: [" + strings.Join(entries, ", ") + "]\n"
	}
	blocks := func(keys, subnet string) string {
		return fmt.Sprintf(`%s, ipam: {type: node-blocks, subnet: "%s", addressesPerNode: 4}`, keys, subnet)
	}
	const one, two, low, high = `pkey: "0x8001"`, "pkey: 0x8002", "192.0.2.0/25", "192.0.2.128/25"

	for _, want := range []struct{ what, values, partitions string }{
		{"no VLAN", networks(blocks(one, low), blocks(two, high)), "0x8001 [" + low + "]0x8002 [" + high + "]"},
		{"one VLAN", networks(blocks(one+", vlan: 7", low), blocks(two+", vlan: 7", high)), "0x8001 [" + low + "]0x8002 [" + high + "]"},
		{"a VLAN each", networks(blocks(one+", vlan: 7", low), blocks(two+", vlan: 8", low)), ""},
		{"the default partition", networks(blocks("mtu: 9000", low)), ""},
		{"two rails, one limited", networks(blocks(one, low), blocks("pkey: 1", "2001:db8::/64")), "0x8001 [" + low + " 2001:db8::/64]"},
		{"a rail on DHCP", networks(blocks(one, low), one+", ipam: {type: dhcp}"), ""},
		{"stated addresses", networks(blocks(one, low)) + `policy: {partitions: [{pkey: 1, addresses: [10.0.0.0/8]}]}`, "0x0001 [10.0.0.0/8]"},
		{"InfiniBand", c.example("infiniband.yaml"), ""},
		{"parts of one subnet", networks(one+", ipam: {type: whereabouts, range: 192.0.2.3-192.0.2.16/24}",
			two+", ipam: {type: host-local, ranges: [[{subnet: 192.0.2.0/24, rangeStart: 192.0.2.96}]]}"),
			"0x8001 [192.0.2.3/32 192.0.2.4/30 192.0.2.8/29 192.0.2.16/32]0x8002 [192.0.2.96/27 " + high + "]"},
		{"a chain", networks("plugins: [{type: macvlan, ipam: {type: whereabouts, range: " + low + "}}, {" + one + "}]"), "0x8001 [" + low + "]"},
	} {
		Equal(t, want.what, Must(render(want.values))(t), want.partitions)
	}
	for _, overlapping := range []string{
		networks(blocks(one, "192.0.2.0/24"), blocks(two, high)),
		networks(blocks(one+", vlan: 7", low), blocks("vlan: 7", low)),
		networks(blocks(one, "2001:db8::/32"), blocks(two, "2001:db8:0:1::/64")),
	} {
		Fails(t, Err(render(overlapping)), "overlap in one VLAN")
	}
}
