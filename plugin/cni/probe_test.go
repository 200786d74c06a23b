package cni

import (
	"net"
	"net/netip"
	"testing"
)

func FuzzClaimedBy(f *testing.F) {
	p := probe{nic: &net.Interface{HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 1}}}
	for _, text := range []string{"192.0.2.1", "2001:db8::1"} {
		frame, err := p.question(netip.MustParseAddr(text))
		if err != nil {
			f.Fatal(err)
		}
		question := frame.Payload
		// Two pods that probe at once must not take each other for holders.
		if claimedBy(question).String() == text {
			f.Fatalf("a probe for %s claims it", text)
		}
		f.Add(question)
	}
	f.Fuzz(func(_ *testing.T, payload []byte) { claimedBy(payload) })
}
