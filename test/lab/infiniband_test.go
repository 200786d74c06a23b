//go:build lab

package lab

import (
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// Every port is in the tenant's partition, which is not at index 0, and nobody can use the default one.
const (
	oneTenant = closedDefault + "tenant=0x0001,ipoib:ALL=full;"
	inTenant  = `"pkey": "0x8001", `
)

func TestInfiniBandPrograms(t *testing.T) {
	s := newSubnet(t, site{partitions: oneTenant})
	a, b, k := s.pod(t, 0, 0, inTenant), s.pod(t, 1, 1, inTenant), s.kernel(t, 1, 0x8001)
	runInEachRole(t, a, b, k)
	runNewerPrograms(t, "rdma-core-65/pod-to-pod", a, b)
	runNewerPrograms(t, "rdma-core-65/pod-to-kernel", k, a)
	runNewerPrograms(t, "rdma-core-65/kernel-to-pod", b, k)
	t.Run("rdma-core's suite", func(t *testing.T) { runRdmaCoreSuite(t, a) })
	t.Run("Open MPI over libfabric", func(t *testing.T) { runMPIOverLibfabric(t, a, b) })
	t.Run("Open MPI over UCX", func(t *testing.T) { runMPIOverUCX(t, a, b) })
	t.Run("Open MPI with a kernel peer", func(t *testing.T) {
		runMPI(t, a, k, mpiOverLibfabric)
		runMPI(t, k, b, mpiOverLibfabric)
	})
}

func TestInfiniBandSites(t *testing.T) {
	for name, site := range map[string]site{
		"own LIDs, exclusive":   {exclusive: true},
		"shared LID":            {parameters: sharedLID},
		"shared LID, exclusive": {parameters: sharedLID, exclusive: true},
	} {
		t.Run(name, func(t *testing.T) {
			site.partitions = oneTenant
			s := newSubnet(t, site)
			k := s.kernel(t, 1, 0x8001)
			start := s.state(t)
			t.Run("programs", func(t *testing.T) {
				a, b := s.pod(t, 0, 0, inTenant), s.pod(t, 1, 1, inTenant)
				runInEachRole(t, a, b, k, "rping", "rping-ipv6", "udaddy", "cmtime", "ib_write_bw")
			})
			t.Run("a pod whose namespace goes first", func(t *testing.T) {
				pod := Must(s.nodes[0].NewPod("doomed"))(t)
				keys := fmt.Sprintf(`%s "deviceID": %q`, inTenant, s.vfs[0])
				Must(pod.CNI("ADD", "net1", keys))(t)
				pod.NS.Close()
				Must(pod.CNI("DEL", "net1", keys))(t)
			})
			Contains(t, Sh(t, s.root, `%s -test.v -pf %s -keys '%s'`, Bin("hardware.test"), s.pf, inTenant), "--- PASS: TestAdapter ")
			Equal(t, "the host after DEL", s.state(t), start)
		})
	}
}

// gidOf is the GID of a port, with the default subnet prefix.
func gidOf(port mad.GUID) mad.GID {
	return mad.GID(binary.BigEndian.AppendUint64([]byte{0xfe, 0x80, 7: 0}, uint64(port)))
}

// The kernel's CM serves a listener of AF_IB only in the host's namespace.
func TestInfiniBandByGID(t *testing.T) {
	s := newSubnet(t, site{})
	a, b, onHost := s.pod(t, 0, 0, ""), s.pod(t, 1, 1, ""), &host{ns: s.root}
	for server, gid := range map[*host]mad.GID{b: gidOf(vfGUID(1)), onHost: gidOf(portGUID(2))} {
		for _, program := range []string{"ucmatose -P ib", "ucmatose", "udaddy"} {
			listener := server.start(t, "%s -f gid -b %v", program, gid)
			// iproute2 does not list such a listener.
			Eventually(t, program+" reaches "+gid.String(), func() bool {
				return a.start(t, "%s -f gid -b %v -s %v", program, gidOf(vfGUID(0)), gid).Status(t) == 0
			})
			listener.Wait(t)
		}
	}
	Equal(t, "the connections of each CM", [2]int{a.established(t, nodeapi.CEP), a.established(t, nodeapi.Kernel)}, [2]int{2, 2})
}

// ib_ipoib loads ib_cm on a stock kernel, so the class is kept from it here, as if IPoIB had no connected mode.
func TestInfiniBandStandardMode(t *testing.T) {
	s := newSubnet(t, site{})
	s.giveGUID(t, 0)
	s.giveGUID(t, 1)
	Sh(t, s.root, "rmmod ib_ipoib")
	unloadKernelCM(t)
	var ports []gsi.Port
	for _, vf := range s.vfs[:2] {
		device := Must(rdmadev.ByName(sysfs.Host.RDMADevice(vf)))(t)
		link := &gsi.Link{UmadNode: Must(rdmadev.UmadNode(device.Index, 1))(t)}
		ports = append(ports, Must(gsi.OpenUmad(s.root, link, true, gsi.NewPool(gsi.PoolConfig{})))(t))
	}
	Sh(t, s.root, "modprobe -a ib_ipoib rdma_ucm")
	for _, port := range ports {
		port.Close()
	}
	a, b, k := s.pod(t, 0, 0, ""), s.pod(t, 1, 1, ""), s.kernel(t, 1, 0)
	Equal(t, "the modes", a.scope(t).WireMode+" "+b.scope(t).WireMode, "standard standard")
	some := []string{"rping", "rping-ipv6", "ucmatose", "udaddy", "cmtime"}
	runPrograms(t, "pod-to-pod", a, b, some...)
	runPrograms(t, "pod-to-kernel", k, a, some...)
	runPrograms(t, "kernel-to-pod", b, k, some...)
	c := Client(t, a.pod)
	testRefusals(t, c, a, k)
	Equal(t, "connections that the kernel carried", a.established(t, nodeapi.Kernel)+b.established(t, nodeapi.Kernel), 0)
}
