package ucma

import (
	"fmt"
	"slices"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// The lab cannot compare these three with the kernel: AF_IB, a path that the
// program supplies, and enhanced connection establishment.
func TestConnectOverAFIB(t *testing.T) {
	l := newLoopback()
	run := func(cmd ucmabi.Command, size int, fields map[int]uint32, edit func(in []byte) []byte) []byte {
		t.Helper()
		var r Result
		b := written(cmd, size, fields)[2:]
		if edit != nil {
			b = append(b, edit(b[8:])...)
		}
		l.Execute(1, 0, b, &r)
		if r.Errno != 0 {
			t.Fatalf("command %d: %v", cmd, r.Errno)
		}
		l.settle()
		return r.Response
	}
	next := func() *ucmabi.EventResponse {
		defer l.Taken(1, 1)
		return ucmabi.View[ucmabi.EventResponse](slices.Collect(l.Waiting(1))[0].Bytes())
	}
	address := ibAddress(own.As16(), mad.DefaultPKey, mad.SpaceIB.Service(7))
	addressAt := func(offset int) func([]byte) []byte {
		return func(in []byte) []byte { address.put(in[offset:]); return nil }
	}
	for range 2 {
		run(ucmabi.CreateID, 24, map[int]uint32{0: 1, 16: uint32(mad.SpaceIB) | uint32(ucmabi.QPUC)<<16}, nil)
	}
	run(ucmabi.Bind, 136, map[int]uint32{0: 1, 4: 48}, addressAt(8))
	run(ucmabi.Listen, 8, map[int]uint32{0: 1}, nil)
	run(ucmabi.ResolveAddr, 272, map[int]uint32{0: 2, 8: 48 << 16}, addressAt(144))
	run(ucmabi.SetOption, 24, map[int]uint32{8: 2, 12: 1, 16: 1}, func([]byte) []byte {
		record := (&mad.PathRecord{SGID: own.As16(), DGID: own.As16(), MTU: mad.MTU512, TrafficClass: 9}).Bytes()
		return append(le.AppendUint64(nil, ucmabi.PrimaryPath), record[:]...)
	})
	const oneByte, valid = 1, 1 << 24
	run(ucmabi.Connect, 288, map[int]uint32{0: 5, 8: 'x', 264: oneByte, 268: valid, 272: 2, 280: 0x15b3, 284: 0xaa}, nil)
	resolved, routed, request := next(), next(), next()
	run(ucmabi.Accept, 296, map[int]uint32{0: 1, 8: 6, 276: valid, 280: 3, 288: 0x15b3, 292: 0xbb}, nil)
	reply, attr := next(), run(ucmabi.InitQPAttr, 16, map[int]uint32{8: 3, 12: ucmabi.StateRTR}, nil)
	local := parseSockaddr(run(ucmabi.Query, 16, map[int]uint32{8: 3}, nil)[16:])

	got := fmt.Sprintf("events %d %d %d %d, data %c of %d, ECE %x %x, MTU %d class %d, %v", resolved.Kind, routed.Kind, request.Kind, reply.Kind,
		request.Conn().Private[0], request.Conn().PrivateSize, ucmabi.Bytes(&request.ECE), ucmabi.Bytes(&reply.ECE), attr[12], attr[62], local.sid)
	if want := "events 0 2 4 5, data x of 92, ECE b3150000aa000000 b3150000bb000000, MTU 2 class 9, IB port 7"; got != want {
		t.Errorf("got %s", got)
	}
}
