package ucma

import "github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"

// Some programs tell their peer to connect, and only then listen: qperf on the port that
// BIND has just chosen, and perftest on one that it has just closed. With the kernel
// they win that race, and a trip to the agent can lose it. So the pod expects such listeners.

const maxClosedListeners = 64

// ExpectsListener reports a service that has no listener, and may be about to get one.
func (s *Space) ExpectsListener(service mad.ServiceID) bool {
	likely := s.closedListeners[service] != 0 || s.chosenPorts[service] != 0
	return likely && !s.cm.HasListener(service)
}

// expectOnChosenPort follows a BIND that left the port to us.
func (s *Space) expectOnChosenPort(i *id) {
	service := i.service(&i.src)
	s.chosenPorts[service] = i.number
	s.host.StartExpecting(i.channel, service)
}

// expectOnClosedPort follows the end of a listener.
func (s *Space) expectOnClosedPort(i *id) {
	if len(s.closedListeners) < maxClosedListeners {
		s.closedListeners[i.service(&i.src)] = i.channel
	}
}

// stopExpecting follows whatever an ID does with its port: it listens, resolves or lets go.
func (s *Space) stopExpecting(i *id) {
	service := i.service(&i.src)
	if s.chosenPorts[service] == i.number {
		delete(s.chosenPorts, service)
		s.host.StopExpecting(service)
	}
}
