//go:build lab

package lab

import (
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// tenant is partition 1, with some flags of OpenSM's.
func tenant(flags string, ports ...mad.GUID) string {
	return fmt.Sprintf("tenant=0x0001,ipoib%s:%s;", flags, members(ports...))
}

func interfacesOf(t *testing.T, h *host) int {
	return strings.Count(Sh(t, h.ns, "ip -o link"), "link/infiniband")
}

// ib-kubernetes has the manager put a pod's partition at index 0, which takes longer than ADD's first steps.
func TestInfiniBandPartitionComesLate(t *testing.T) {
	kernelPort := portGUID(2)
	s := newSubnet(t, site{partitions: closedDefault + tenant(",indx0", kernelPort), managerFlags: []string{"--subnet_prefix", "0xfec0000000000007"}})
	k, granted := s.kernel(t, 1, 0), []mad.GUID{kernelPort}
	const fromIBKubernetes = `"ibKubernetesEnabled": true, "args": {"cni": {"guid": "%v", "pkey": "0x8001", "mellanox.infiniband.app": "configured"}},`
	for vf, keys := range []string{inTenant + guidKey(0), fmt.Sprintf(fromIBKubernetes, vfGUID(1))} {
		granted = append(granted, vfGUID(vf))
		var granting sync.WaitGroup
		granting.Go(func() {
			// The port is active by then, with only the default partition.
			Eventually(t, "the manager knows the VF", func() bool {
				return exec.Command("sh", "-c", "ibnetdiscover -C "+managerAdapter+" | grep -q "+forOpenSM(vfGUID(vf))[3:]).Run() == nil
			})
			time.Sleep(2 * time.Second)
			s.setPartitions(t, closedDefault+tenant(",indx0", granted...))
		})
		pod := s.lab.pod(t, 0, vf, keys)
		granting.Wait()
		Equal(t, "the partition, its index, and the interfaces", fmt.Sprint(pod.scope(t).PKey, pod.scope(t).PKeyIndex, interfacesOf(t, pod)), "0x8001 0 1")
		hasCarrier(t, pod, "net1")
		rpingBetween(t, k, pod, k.ip, pod.ip)
		rpingBetween(t, pod, k, pod.ip, k.ip)
	}
}

func TestInfiniBandPartitions(t *testing.T) {
	const full, changing, limited, stranger = 0, 1, 2, 3
	table := func(membership string) string {
		list := members(portGUID(2), vfGUID(full)) + "," + forOpenSM(vfGUID(limited)) + "=limited"
		if membership != "" {
			list += "," + forOpenSM(vfGUID(changing)) + "=" + membership
		}
		return closedDefault + "tenant=0x0001,ipoib:" + list + "; other=0x0002,ipoib:" + members(vfGUID(stranger)) + ";"
	}
	s := newSubnet(t, site{partitions: table("full")})
	a, b, k := s.pod(t, 0, full, inTenant), s.pod(t, 1, changing, inTenant), s.kernel(t, 1, 0x8001)
	l, x := s.pod(t, 0, limited, inTenant), s.pod(t, 1, stranger, `"pkey": "0x8002",`)
	Equal(t, "the P_Keys", fmt.Sprint(a.scope(t).PKey, l.scope(t).PKey, x.scope(t).PKey, interfacesOf(t, a)), "0x8001 0x0001 0x8002 2")
	Contains(t, s.doctor(0), "its P_Key is at index 1, and NVSHMEM always uses index 0")
	recovers(t, "the start", [2]*host{a, l}, [2]*host{l, a}, [2]*host{l, k}, [2]*host{k, l})
	Fails(t, Err(Client(t, x.pod).ResolveGID(Context(t), gidOf(vfGUID(stranger)), gidOf(vfGUID(full)))), "no path", "both ports must be members")

	// A listener and a connection outlast a moment without the partition.
	bound := b.trace(t, "create 0 tcp; bind 0 own4 5000; listen 0; next")
	connection := hold(t, a, b, 6000)
	s.setPartitions(t, table(""))
	Eventually(t, "the partition is gone", func() bool { return !b.scope(t).Up })
	Contains(t, b.scope(t).Problem, "is not in partition 0x8001", "add GUID "+vfGUID(changing).String())
	Equal(t, "a dial meanwhile works", dials(t, a, b.ip), false)
	s.setPartitions(t, table("full"))
	hasCarrier(t, b, "net1")
	recovers(t, "a partition came back", [2]*host{a, b}, [2]*host{b, a}, [2]*host{k, b})
	k.trace(t, dialScript, "tcp", b.ip, 5000)
	bound.Await(t, "CONNECT_REQUEST")
	Equal(t, "the connection has ended", strings.Contains(connection.server.Output()+connection.client.Output(), "DISCONNECTED"), false)

	s.setPartitions(t, table("limited"))
	Eventually(t, "the pod is a limited member", func() bool { return b.scope(t).PKey == 1 })
	Fails(t, Err(Client(t, b.pod).ResolveGID(Context(t), gidOf(vfGUID(changing)), gidOf(vfGUID(limited)))), "one a full member")
	Equal(t, "a full member reaches it", dials(t, a, b.ip), true)
}

func TestInfiniBandServiceLevels(t *testing.T) {
	s := newSubnet(t, site{partitions: closedDefault + "tenant=0x0001,ipoib,sl=1:ALL=full;", managerFlags: []string{"--qos", "--qos_policy_file", "testdata/qos-policy.conf"}})
	a, k := s.pod(t, 0, 0, inTenant), s.kernel(t, 1, 0x8001)
	Contains(t, a.env(t), "NCCL_IB_SL=1", "UCX_IB_SL=1", "NVSHMEM_IB_SL=1", "NCCL_IB_PKEY=1", "UCX_IB_PKEY=0x1")
	// The manager's policy goes by the service, and by the class.
	for level, choice := range map[int][2]int{1: {0, 1}, 2: {0, 4420}, 3: {104, 1}} {
		for from, to := range map[*host]*host{a: k, k: a} {
			out := from.traced(t, "create 0 tcp; tos 0 %d; resolve 0 %s %d; next; route 0; next; names 0", choice[0], to.ip, choice[1]).Wait(t)
			Contains(t, out, fmt.Sprint(" sl ", level))
		}
	}
}

func TestInfiniBandRailsAndLabels(t *testing.T) {
	s := newSubnet(t, site{partitions: oneTenant, agentFlags: []string{"--network-policy"}})
	first, peer, k := s.pod(t, 0, 0, inTenant), s.pod(t, 1, 2, inTenant), s.kernel(t, 1, 0x8001)
	second := s.rail(t, first, "net2", 1, inTenant+guidKey(1), "")
	const network = "default/rdma"
	send := func(h *host, policies []labelpolicy.Policy, ifNames ...string) {
		table := labelpolicy.Table{Version: 1, Policies: policies, PeerSets: []labelpolicy.PeerSet{labelpolicy.NewPeerSet([]labelpolicy.PeerIndex{0})},
			Peers: []labelpolicy.Peer{{Name: "default/first", Addresses: []labelpolicy.Address{{Network: network, IP: netip.MustParseAddr(first.ip)}}}}}
		for _, name := range ifNames {
			table.Interfaces = append(table.Interfaces, labelpolicy.Interface{Pod: nodeapi.Identity{Namespace: h.pod.Namespace, Pod: h.pod.Name},
				Name: name, Network: network, Policies: make([]int, len(policies))})
		}
		Must(nodeapi.Put[struct{}](t.Context(), h.pod.Node.Agent, "label-policy", table))(t)
		h.scope(t) // the pod answers this after it has taken the table
	}
	send(first, nil, "net1", "net2")
	send(peer, nil, "net1")
	for _, rail := range []*host{first, second} {
		for _, other := range []*host{peer, k} {
			rpingBetween(t, rail, other, rail.ip, other.ip)
			rpingBetween(t, other, rail, other.ip, rail.ip)
		}
	}
	rpingBetween(t, second, first, second.ip, first.ip)
	Equal(t, "the devices for a job", strings.Count(strings.Fields(first.env(t))[0], ":1"), 2)

	onlyFirst := &labelpolicy.Restriction{Rules: []labelpolicy.Rule{{PeerSets: []int{0}}}}
	send(peer, []labelpolicy.Policy{{Name: "default/only-first", Networks: []nodeapi.NetworkName{network}, Ingress: onlyFirst}}, "net1")
	Serve(t, Client(t, peer.pod), ":7")
	first.run(t, "ping", "--source", first.ip, peer.ip+":7")
	Fails(t, Err(first.pod.Run(Context(t), "ping", "--source", second.ip, peer.ip+":7")), "denied by policy")
	Contains(t, k.traced(t, dialScript+"; next", "tcp", peer.ip, 7).Wait(t), "REJECTED")
	Contains(t, peer.run(t, "why"), "default/only-first", k.ip)
}
