package podproto

import (
	"bytes"
	"encoding/hex"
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
		"0f00010201080706050403020109000000":                     &Hello{Version, Commands, true, 0x0102030405060708, 9},
		"19001301010000000200000003000000000000000000000001007a": &Request{Op: OpDisconnect, Quiet: true, Seq: 1, Ack: 2, Handle: 3, Request: cm.Request{Offer: cm.Offer{PrivateData: []byte("z")}}},
		"110001010000000201007a0300000000000000":                 &Frame{Kind: Reply, Seq: 1, Failure: Failure{cm.ErrState, "z"}, Event: cm.Event{Endpoint: 3}},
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
			for _, pair := range [][2]message{{new(Hello), new(Hello)}, {new(Request), new(Request)}, {new(Frame), new(Frame)}} {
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
