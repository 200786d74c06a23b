package ucma

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// These are an ID and its event as journal version 1 stores them, and must never be edited.
const (
	version1ID = "010000000200000000000000060102040200080004c0000201000000000000000000000000000000000000000000001b0009" +
		"001020010db80000000000000000000000020a0000000b000c000000000000000d0000000000000001000000010000000000" +
		"0000000000ffffc000020120010db80000000000000000000000020e000000000000000000030000000f0010001100000000" +
		"000000120000000000000001000001000100131415000000160000001700000018000000"
	version1Event = "07000000100002000000000000000700000002000000"
)

func TestVersion1RecordsOpenWhole(t *testing.T) {
	peer := netip.MustParseAddr("2001:db8::2")
	want := id{number: 7, channel: 1, uid: 2, space: mad.SpaceTCP, qpType: ucmabi.QPRC, state: routeResolved,
		src: sockaddr{family: unix.AF_INET, port: 8, address: pack(own)}, dst: sockaddr{unix.AF_IB, 9, 11, pack(peer), 10, 12, 13},
		bound: true, port: 1, path: cm.Path{LocalGID: own.As16(), RemoteGID: peer.As16(), FlowLabel: 14, MTU: mad.MTU1024, HopLimit: 15},
		pathErr: 16, timeout: 17, handle: 18, afOnly: true, tosSet: true, tos: 19, ackTimeout: 20, qkey: 21, psn: 22, reported: 23, backlog: 24, previous: 7, next: 7}
	stored := func(text string) []byte {
		b, _ := hex.DecodeString(text)
		return b
	}
	l := newLoopback()
	records := journal.Records{journal.CMID: {7: stored(version1ID)}, journal.CMEvent: {25: stored(version1Event)}}
	if err := l.Restore(&records); err != nil || *l.ids.unpacked[7] != want {
		t.Fatalf("the ID came back as %+v: %v", l.ids.unpacked[7], err)
	}
	if e := l.channels.eventsOf[7][0]; e.about != l.ids.unpacked[7] || e.ID != 7 || e.Kind != ucmabi.RouteResolved || e.User != want.uid {
		t.Errorf("the event came back as %+v", e)
	}
	l.SaveAll(func() bool { return true })
	if got := fmt.Sprintf("%x %x", l.records[journal.CMID][7], l.records[journal.CMEvent][25]); got != version1ID+" "+version1Event {
		t.Errorf("they were stored again as %s", got)
	}
}
