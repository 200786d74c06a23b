package suggest

import (
	"cmp"
	"maps"
	"math"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
)

// firstEphemeral begins the ports that a listener gets if it asks for any. Its next run will have another.
const firstEphemeral = 32768

// portRange is inclusive. The zero value is every service, also one without a port.
type portRange struct {
	protocol    labelpolicy.Protocol
	first, last uint16
}

func rangeFor(service mad.ServiceID) portRange {
	protocol, port, hasPort := labelpolicy.ProtocolOf(service)
	switch {
	case !hasPort:
		return portRange{}
	case port == 0:
		return portRange{protocol, 0, math.MaxUint16}
	case port >= firstEphemeral:
		return portRange{protocol, firstEphemeral, math.MaxUint16}
	}
	return portRange{protocol, port, port}
}

// inPolicy leaves the port out for all of a protocol, since a policy cannot name port 0.
func (r portRange) inPolicy() networkingv1.NetworkPolicyPort {
	port := networkingv1.NetworkPolicyPort{Protocol: new(corev1.Protocol(r.protocol))}
	if r.first == 0 {
		return port
	}
	port.Port = new(intstr.FromInt32(int32(r.first)))
	if r.last != r.first {
		port.EndPort = new(int32(r.last))
	}
	return port
}

// portsByPeer is one direction's needs. Its keys are the peers as text.
type portsByPeer map[string]*peerPorts

type peerPorts struct {
	peer   networkingv1.NetworkPolicyPeer
	ranges map[portRange]bool
}

func (all portsByPeer) add(peer networkingv1.NetworkPolicyPeer, service mad.ServiceID) {
	key := peer.String()
	if all[key] == nil {
		all[key] = &peerPorts{peer, map[portRange]bool{}}
	}
	all[key].ranges[rangeFor(service)] = true
}

// merged joins the ranges that touch. It is nil for every service.
func (p *peerPorts) merged() (ranges []portRange) {
	if p.ranges[portRange{}] {
		return nil
	}
	sorted := slices.SortedFunc(maps.Keys(p.ranges), func(a, b portRange) int {
		return cmp.Or(cmp.Compare(a.protocol, b.protocol), cmp.Compare(a.first, b.first))
	})
	ranges = sorted[:1]
	for _, r := range sorted[1:] {
		previous := &ranges[len(ranges)-1]
		if previous.protocol == r.protocol && int(r.first) <= int(previous.last)+1 {
			previous.last = max(previous.last, r.last)
		} else {
			ranges = append(ranges, r)
		}
	}
	return ranges
}

type rule struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

// rules has one for all peers that need the same ports.
func (all portsByPeer) rules() (rules []rule) {
	for _, key := range slices.Sorted(maps.Keys(all)) {
		var ports []networkingv1.NetworkPolicyPort
		for _, r := range all[key].merged() {
			ports = append(ports, r.inPolicy())
		}
		at := slices.IndexFunc(rules, func(r rule) bool { return reflect.DeepEqual(r.ports, ports) })
		if at < 0 {
			at, rules = len(rules), append(rules, rule{ports: ports})
		}
		rules[at].peers = append(rules[at].peers, all[key].peer)
	}
	return rules
}
