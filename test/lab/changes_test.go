//go:build lab

package lab

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// held is an idle connection between two cmtraces, of which each prints its next event.
type held struct{ client, server *trace }

func hold(t *testing.T, client, server *host, port int) held {
	h := held{server: server.trace(t, "create 0 tcp; bind 0 own4 %d; listen 0; next; accept 10 0; next; next", port)}
	h.server.Await(t, "listen 0 = 0")
	h.client = client.trace(t, dialScript+"; next; establish 0; next", "tcp", server.ip, port)
	h.server.Await(t, "ESTABLISHED")
	return h
}

// dials reports whether a new connection reaches a listener that refuses it. A dial that is lost takes a few seconds.
func dials(t *testing.T, from *host, to string) bool {
	dial := from.start(t, "timeout 3 rping -c -a %s -p 1 -C 1", to)
	dial.Status(t)
	return strings.Contains(dial.Output(), "RDMA_CM_EVENT_REJECTED")
}

// recovers waits until the first of each pair can dial the second, and logs how long that took.
func recovers(t *testing.T, after string, pairs ...[2]*host) {
	t.Helper()
	began := time.Now()
	for _, pair := range pairs {
		Eventually(t, pair[0].ip+" reaches "+pair[1].ip, func() bool { return dials(t, pair[0], pair[1].ip) })
	}
	t.Logf("RESULT after %s, %d dials worked within %.1f s", after, len(pairs), time.Since(began).Seconds())
	for _, pair := range pairs {
		rpingBetween(t, pair[1], pair[0], pair[1].ip, pair[0].ip)
	}
}

// moveLIDs restarts the manager, which then gives some ports other LIDs.
func (s *subnet) moveLIDs(t *testing.T, lids map[mad.GUID]mad.LID) {
	s.stopManager()
	for port, lid := range lids {
		Sh(t, s.root, `sed -i 's/^%s .*/%[1]s %#04x %#04[2]x/' %[3]s/guid2lid`, forOpenSM(port), uint16(lid), s.dir)
	}
	s.startManager(t)
}

func TestInfiniBandLIDsChange(t *testing.T) {
	const pfPort = 8
	for name, c := range map[string]struct {
		parameters string
		moved      mad.GUID
	}{"own LIDs": {"", vfGUID(1)}, "shared LID": {sharedLID, portGUID(pfPort)}} {
		t.Run(name, func(t *testing.T) {
			s := newSubnet(t, site{parameters: c.parameters})
			a, b, k, still := s.pod(t, 0, 0, ""), s.pod(t, 1, 1, ""), s.kernel(t, 1, 0), s.kernel(t, 2, 0)
			pairs := [][2]*host{{a, b}, {b, a}, {a, k}, {b, k}}
			recovers(t, "the start", pairs...)
			connections := []held{hold(t, b, still, 6001)}
			// With a shared LID both pods move. Neither then hears the other's DREQ, and each DEL takes its whole wait.
			if c.parameters != sharedLID {
				connections = append(connections, hold(t, a, b, 6000))
			}

			s.moveLIDs(t, map[mad.GUID]mad.LID{c.moved: 0x41, portGUID(2): 0x42})
			for _, connection := range connections {
				connection.client.Await(t, "DISCONNECTED")
				connection.server.Await(t, "DISCONNECTED")
				connection.client.Kill()
				connection.server.Kill()
			}
			Equal(t, "the pod's LID", b.scope(t).LID, 0x41)
			recovers(t, "a change of LIDs", pairs...)
		})
	}
}

func TestInfiniBandOutlivesAgentsAndManagers(t *testing.T) {
	s := newSubnet(t, site{})
	a, b, k := s.pod(t, 0, 0, ""), s.pod(t, 1, 1, ""), s.kernel(t, 1, 0)
	var callers []*Process
	for _, pair := range [][2]*host{{a, b}, {k, a}} {
		pair[0].listening(t, pair[0].start(t, "nice -n 19 rping -s -p 9000 -V"))
		callers = append(callers, pair[1].start(t, "nice -n 19 stdbuf -oL rping -c -a %s -p 9000 -V -v", pair[0].ip))
	}
	goOn := func() {
		t.Helper()
		for _, caller := range callers {
			pingsOn(t, caller)
		}
	}
	goOn()
	for _, n := range s.nodes {
		n.Stop(syscall.SIGKILL)
	}
	goOn()
	for _, n := range s.nodes {
		OK(t, n.Start())
	}

	standby := s.openSM(t, portGUID(3), "--config", "testdata/standby.conf")
	standby.Await(t, "STANDBY")
	s.stopManager()
	goOn()
	standby.Await(t, "SUBNET UP")
	s.manager = standby
	goOn()
	Equal(t, "the established connections", len(a.conns(t, "state=ESTABLISHED"))+len(b.conns(t, "state=ESTABLISHED")), 3)
	for _, caller := range callers {
		caller.Kill()
	}
	recovers(t, "a standby took over", [2]*host{a, b}, [2]*host{a, k}, [2]*host{k, b})

	t.Run("a link that is down while the agent restarts", func(t *testing.T) {
		connection, lid := hold(t, a, b, 6000), a.scope(t).LID
		Sh(t, s.root, "ip link set %s vf 0 state disable", s.pf)
		Eventually(t, "the scope is down", func() bool { return !a.scope(t).Up })
		s.nodes[0].Stop(syscall.SIGKILL)
		OK(t, s.nodes[0].Start())
		Equal(t, "the LID meanwhile", a.scope(t).LID, lid)
		Sh(t, s.root, "ip link set %s vf 0 state auto", s.pf)
		hasCarrier(t, a, "net1")
		recovers(t, "a link came back", [2]*host{a, b}, [2]*host{k, a})
		Equal(t, "the connection has ended", strings.Contains(connection.server.Output(), "DISCONNECTED"), false)
	})
}

func setParameter(t *testing.T, name string, value int) {
	OK(t, os.WriteFile("/sys/module/softib/parameters/"+name, fmt.Append(nil, value), 0))
}

func TestInfiniBandLoss(t *testing.T) {
	s := newSubnet(t, site{})
	a, b := s.pod(t, 0, 0, ""), s.pod(t, 1, 1, "")
	Serve(t, Client(t, b.pod), ":1")
	dialer := &client.Dialer{Client: Client(t, a.pod)}
	setParameter(t, "loss", 10)
	var dialling errgroup.Group
	for range 100 {
		dialling.Go(func() error { return Err(dialer.Dial(Context(t), b.ip+":1")) })
	}
	OK(t, dialling.Wait())
	Eventually(t, "the server has them all", func() bool { return len(b.conns(t, "state=ESTABLISHED")) == 100 })
	setParameter(t, "loss", 0)
	Equal(t, "some were lost", Sh(t, s.root, "cat /sys/module/softib/parameters/dropped") != "0\n", true)
	Equal(t, "connections that the kernel carried", a.established(t, nodeapi.Kernel), 0)
	Equal(t, "whether a receipt came", Totals(t, a.pod.Node).Received["receipt"] > 0, true)
}

// Each neighbour has the address under the first pod's GID, and is not asked to check that.
func TestInfiniBandReusedAddress(t *testing.T) {
	s := newSubnet(t, site{partitions: oneTenant})
	a, k := s.pod(t, 0, 0, inTenant), s.kernel(t, 1, 0x8001)
	ipam := `"ipam": {"type": "static", "addresses": [{"address": "192.0.2.50/24"}, {"address": "2001:db8::50/64"}]}`
	for _, vf := range []int{1, 2} {
		pod := Must(s.nodes[1].NewPod(fmt.Sprint("holder-", vf)))(t)
		keys := fmt.Sprintf(`%s %s "deviceID": %q, %s`, inTenant, guidKey(vf), s.vfs[vf], ipam)
		Must(pod.CNI("ADD", "net1", keys))(t)
		for _, neighbour := range []*host{a, k} {
			for _, ip := range []string{"192.0.2.50", "2001:db8::50"} {
				Eventually(t, "the neighbour has no earlier address", func() bool {
					return !strings.Contains(Sh(t, neighbour.ns, "ip neigh show %s", ip), vfGUID(vf-1).String())
				})
				Eventually(t, "the pod is reached", func() bool { return dials(t, neighbour, ip) })
			}
			Sh(t, neighbour.ns, "ip ntable change name arp_cache dev net1 base_reachable 900000; ip ntable change name ndisc_cache dev net1 base_reachable 900000")
		}
		Must(pod.CNI("DEL", "net1", keys))(t)
	}
}
