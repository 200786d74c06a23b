package podproto

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

type message interface{ Walk(*codec.Coder) }

func encode(m message) []byte {
	w, at := Begin(nil)
	m.Walk(&w)
	return End(&w, at)
}

// Released clients send these bytes, so they must not change.
func TestVersion1Bytes(t *testing.T) {
	for want, m := range map[string]message{
		"0f00010301080706050403020109000000":                        &Hello{Version, Queued, true, 0x0102030405060708, 9, 0, false},
		"170001030108070605040302010900000007" + "00000000000000":   &Hello{Version, Queued, true, 0x0102030405060708, 9, 7, false},
		"180001030108070605040302010900000007" + "0000000000000001": &Hello{Version, Queued, true, 0x0102030405060708, 9, 7, true},
		"1500010100000002000000000000000300000000000000":            &Call{Kind: Run, Seq: 1, Channel: 2, Argument: 3},
		"19001301010000000200000003000000000000000000000001007a":    &Request{Op: OpDisconnect, Quiet: true, Seq: 1, Ack: 2, Handle: 3, Request: cm.Request{Offer: cm.Offer{PrivateData: []byte("z")}}},
		"110001010000000201007a0300000000000000":                    &Frame{Kind: Reply, Seq: 1, Failure: Failure{cm.ErrState, "z"}, Event: cm.Event{Endpoint: 3}},
	} {
		if got := hex.EncodeToString(encode(m)); got != want {
			t.Errorf("%+v is %s", m, got)
		}
	}
}

func FuzzStream(f *testing.F) {
	for op := range OpRespond + 1 {
		f.Add(encode(&Request{Op: op}))
	}
	f.Add(encode(&Frame{Kind: Event, Event: cm.Event{MAD: mad.MAD{1}}}))
	f.Fuzz(func(t *testing.T, stream []byte) {
		for frame, rest, _ := Next(stream); frame != nil; frame, rest, _ = Next(rest) {
			for _, pair := range [][2]message{{new(Hello), new(Hello)}, {new(Request), new(Request)}, {new(Frame), new(Frame)}, {new(Call), new(Call)}} {
				r := codec.Reader(frame)
				if pair[0].Walk(&r); r.Err() != nil {
					continue
				}
				first := encode(pair[0])
				r = codec.Reader(first[2:])
				if pair[1].Walk(&r); r.Err() != nil || !bytes.Equal(encode(pair[1]), first) {
					t.Errorf("%+v came back as %+v", pair[0], pair[1])
				}
			}
		}
	})
}

// The journal keeps events in this form too.
func TestVersion1Event(t *testing.T) {
	const stored = "9a00040110000000000000001100000000000000071500000000000000160000000000000017000000000000001800000019" +
		"0000001a0000001b0000001c0000001d00000001010100000000000000000000000000000002000000000000000000000000" +
		"00000003000000040005000600010708090a0b0c000d0e0f0100011e1f20210004c0000201130004c0000202140008001200" +
		"000000000000"
	route := cm.Route{Path: cm.Path{LocalGID: mad.GID{1}, RemoteGID: mad.GID{2}, FlowLabel: 3, LocalLID: 4, RemoteLID: 5, PKey: 6, MTU: 1, Rate: 7,
		SL: 8, TrafficClass: 9, HopLimit: 10, PacketLife: 11}, PKeyIndex: 12, GIDIndex: 13, PortNum: 14, AckTimeout: 15, Global: true}
	want := Frame{Kind: Event, Event: cm.Event{Kind: cm.EventRequest, Endpoint: 16, Listener: 17, MAD: mad.MAD{18}, Info: cm.Info{State: cm.REQRcvd,
		Local: netip.MustParseAddrPort("192.0.2.1:19"), Remote: netip.MustParseAddrPort("192.0.2.2:20"),
		Connection: cm.Connection{ServiceID: 21, LocalGUID: 22, RemoteGUID: 23, LocalID: 24, RemoteID: 25, LocalQPN: 26, RemoteQPN: 27,
			ReceivePSN: 28, SendPSN: 29, Primary: route, Transport: mad.UC, ResponderResources: 30, InitiatorDepth: 31, RetryCount: 32, RNRRetryCount: 33}}}}
	b, _ := hex.DecodeString(stored)
	got, r := Frame{}, codec.Reader(b[2:])
	if got.Walk(&r); got.Event != want.Event || !bytes.Equal(encode(&want), b) {
		t.Errorf("%+v came back as %+v, and is stored as %x", want.Event, got.Event, encode(&want))
	}
}
