package jobenv

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func address(ip string, index uint8) nodeapi.Address {
	return nodeapi.Address{IP: netip.MustParseAddr(ip), GIDIndex: index}
}

func roce(ifName, device string, addresses ...nodeapi.Address) nodeapi.Scope {
	return nodeapi.Scope{Interface: ifName, RDMADevice: device, Port: 1, PKey: 0x8001, Addresses: addresses}
}

func TestVariables(t *testing.T) {
	classed := roce("net1", "mlx5_1", address("fe80::1", 1), address("2001:db8::1", 5), address("192.0.2.1", 3))
	classed.TrafficClass = new(uint8(104))
	infiniBand := nodeapi.Scope{Interface: "net1", RDMADevice: "mlx5_4", Port: 1, InfiniBand: true, PKey: 0x8005, PKeyIndex: 2}
	unanswered := infiniBand
	infiniBand.ServiceLevel = new(uint8(3))
	devices := func(list string) string {
		return "NCCL_IB_HCA==" + list + " UCX_NET_DEVICES=" + list + " NVSHMEM_HCA_LIST=" + list + " "
	}
	const index3 = "NCCL_IB_GID_INDEX=3 UCX_IB_GID_INDEX=3 NVSHMEM_IB_GID_INDEX=3 "
	for what, c := range map[string]struct {
		scopes      []nodeapi.Scope
		want, notes string
	}{
		"RoCE":       {[]nodeapi.Scope{classed}, devices("mlx5_1:1") + index3 + "NCCL_IB_TC=104 UCX_IB_TRAFFIC_CLASS=104 NVSHMEM_IB_TRAFFIC_CLASS=104 NCCL_IB_PKEY=0", ""},
		"InfiniBand": {[]nodeapi.Scope{infiniBand}, devices("mlx5_4:1") + "NCCL_IB_SL=3 UCX_IB_SL=3 NVSHMEM_IB_SL=3 NCCL_IB_PKEY=2 UCX_IB_PKEY=0x5", ""},
		"no level": {[]nodeapi.Scope{unanswered}, devices("mlx5_4:1") + "NCCL_IB_PKEY=2 UCX_IB_PKEY=0x5",
			"the service level of net1 is not known: the subnet administrator has not said"},
		"rails with IPv6": {[]nodeapi.Scope{roce("net2", "mlx5_10", address("2001:db8::2", 3)), roce("net1", "mlx5_1", address("2001:db8::1", 3))},
			devices("mlx5_1:1,mlx5_10:1") + index3 + "NCCL_IB_PKEY=0", ""},
		"rails that differ": {[]nodeapi.Scope{classed, roce("net2", "mlx5_2", address("192.0.2.2", 7))}, devices("mlx5_1:1,mlx5_2:1") + "NCCL_IB_PKEY=0",
			"NCCL_IB_GID_INDEX, UCX_IB_GID_INDEX, NVSHMEM_IB_GID_INDEX not set: the interfaces differ in their GID index (net1 has 3, net2 has 7); " +
				"NCCL_IB_TC, UCX_IB_TRAFFIC_CLASS, NVSHMEM_IB_TRAFFIC_CLASS not set: the interfaces differ in their traffic class (net1 has 104, net2 has none)"},
		"no device":   {[]nodeapi.Scope{{Interface: "net1"}}, "", "net1 is left out: it has no RDMA device"},
		"an odd name": {[]nodeapi.Scope{roce("net1", "a,^b")}, "", `net1 is left out: its device's name, "a,^b", cannot stand in a list`},
	} {
		env := For(&nodeapi.Pod{Scopes: c.scopes})
		var got []string
		for _, v := range env.Variables {
			got = append(got, v.Name+"="+v.Value)
		}
		Equal(t, what, [2]string{strings.Join(got, " "), strings.Join(env.Notes, "; ")}, [2]string{c.want, c.notes})
	}
}

func TestContainersOwnStay(t *testing.T) {
	ours := []nodeapi.Variable{{Name: "NCCL_IB_HCA"}, {Name: "NCCL_IB_TC"}, {Name: "NCCL_IB_PKEY"}}
	Equal(t, "what is added", Missing(ours, []string{"NCCL_IB_HCA=mine", "NCCL_IB_TC=", "NCCL_IB_PKEY_X=1"}), ours[2:])
}

func TestStaleVariables(t *testing.T) {
	pod := &nodeapi.Pod{Scopes: []nodeapi.Scope{roce("net1", "mlx5_1", address("2001:db8::1", 5), address("192.0.2.1", 3))}}
	for entry, want := range map[string]string{
		"NCCL_IB_GID_INDEX=7":           "NCCL_IB_GID_INDEX names the GID index 7, and the pod has 5, 3",
		"NCCL_IB_PKEY=1":                "NCCL_IB_PKEY names the P_Key index 1, and the pod has 0",
		"NCCL_IB_HCA==mlx5_2:1":         "NCCL_IB_HCA names the device mlx5_2, and the pod has mlx5_1",
		"UCX_NET_DEVICES=eth0,mlx5_2:1": "UCX_NET_DEVICES names the device mlx5_2, and the pod has mlx5_1",
		"UCX_IB_GID_INDEX=5":            "", "UCX_IB_GID_INDEX=auto": "", "NCCL_IB_GID_INDEX=-1": "",
		"NCCL_IB_HCA=mlx5:1": "", "NVSHMEM_HCA_LIST=^mlx5_2:1": "", "OTHER=mlx5_2:1": "",
	} {
		Equal(t, entry, strings.Join(Stale(pod, []string{entry}), "; "), want)
	}
}

// Whatever else the environment holds, the variables of For are never stale.
func FuzzStale(f *testing.F) {
	f.Add("UCX_NET_DEVICES", "a:1,,:")
	pod := &nodeapi.Pod{Scopes: []nodeapi.Scope{roce("net1", "mlx5_1", address("192.0.2.1", 3))}}
	f.Fuzz(func(t *testing.T, name, value string) {
		other := []string{name + "=" + value}
		all := other
		for _, v := range For(pod).Variables {
			all = append(all, v.Name+"="+v.Value)
		}
		Equal(t, "the problems", Stale(pod, all), Stale(pod, other))
	})
}
