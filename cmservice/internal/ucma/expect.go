package ucma

// Some programs tell their peer to connect, and only then listen: qperf on the port that
// BIND has just chosen, and perftest on one that it has just closed. With the kernel
// they win that race, and a trip to the agent can lose it. So the pod expects such listeners.

const maxClosedListeners = 64

// expectOnChosenPort follows a BIND that left the port to us.
func (b *binder) expectOnChosenPort(i *id) (isBurst bool) {
	service := i.service(&i.src)
	b.chosenPorts[service] = i.number
	return b.host.StartExpecting(i.channel, service)
}

// expectOnClosedPort follows the end of a listener.
func (b *binder) expectOnClosedPort(i *id) {
	if len(b.closedListeners) < maxClosedListeners {
		b.closedListeners[i.service(&i.src)] = i.channel
	}
}

// stopExpecting follows whatever an ID does with its port: it listens, resolves or lets go.
func (b *binder) stopExpecting(i *id) {
	service := i.service(&i.src)
	if b.chosenPorts[service] == i.number {
		delete(b.chosenPorts, service)
		b.host.StopExpecting(service)
	}
}
