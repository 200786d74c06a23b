package pod

import (
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session/native"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func newPod() *Pod {
	return New(Config{Settings: Settings{CM: cep.DefaultConfig(), MaxClients: 8, MaxUnread: 64, Slice: 4}, Rand: rand.NewPCG(1, 1), Log: zap.NewNop(),
		Budget: budget.New(budget.Limits{Pods: 1, Endpoints: 64, Memory: 1 << 30, Descriptors: 1024}).Open()})
}

func snapshotOf(p *Pod) *journal.Records {
	var records journal.Records
	for batch := range p.Snapshot() {
		records.Apply(batch)
	}
	return &records
}

// These are clients as journal version 1 stores them, and must never be edited.
func TestVersion1SessionsOpenWhole(t *testing.T) {
	const (
		verbs     = "0807060504030201" + "01" + "09000000" + "0c000000" + "00" + "00000000" + "0d000000" + "0e000000" + "0200676f"
		commands  = "1817161514131211" + "02" + "00000000" + "00000000" + "03" + "04000000" + "05000000" + "06000000" + "05007270696e67"
		frames    = "0100aa" + "0200bbcc"
		lastReply = "07000000" + "16" + "ddee"
	)
	raw := func(s string) []byte { return Must(hex.DecodeString(s))(t) }
	saved := &journal.Records{journal.Session: {1: raw(verbs), 2: raw(commands)},
		journal.Frames: {1<<32 | 10: raw(frames)}, journal.RetiredReply: {2<<32 | 8: raw(lastReply)}}
	p := newPod()
	OK(t, p.Restore(1, saved))

	v, c := p.clients.byToken[0x0102030405060708], p.clients.byToken[0x1112131415161718]
	Equal(t, "the dialects", []podproto.Dialect{v.dialect, c.dialect}, []podproto.Dialect{podproto.Verbs, podproto.Retired})
	Equal(t, "the processes", []nodeapi.Process{v.process, c.process}, []nodeapi.Process{{PID: 13, UID: 14, Command: "go"}, {PID: 5, UID: 6, Command: "rping"}})
	Equal(t, "the frames after the tenth", fmt.Sprintf("%x", Must(v.session.(*native.Session).Connect(11, func() {}))(t).Output()), "0200bbcc")
	// The library's last reply, and its count of prefetched events, were of use only to its dialect.
	saved[journal.RetiredReply] = nil
	saved[journal.Session][2] = raw(strings.Replace(commands, "0304", "0004", 1))
	Equal(t, "the records, stored again", snapshotOf(p), saved)
}

// This is a scope as journal version 3 stores it, and must never be edited.
const version3Scope = "01006301006e011314150102000000030069623006006d6c78355f310400756d6164010075010076000d0000000300000000000000040501000b0012000c0011000e000f00" +
	"10090a0100060000000000000000000000000000000704c0000208"

func TestVersion3ScopeOpensWhole(t *testing.T) {
	at := &record.Attachment{Key: record.Key{ContainerID: "c", IfName: "net1"}, Nonce: "n"}
	link := &gsi.Link{Spec: gsi.Spec{IfName: "ib0", Device: "mlx5_1", PKey: 1}, IfIndex: 2, Transport: gsi.Umad, Adapter: 3, PortNum: 4, MTU: 5,
		Addresses: []gsi.Address{{GID: [16]byte{6}, Index: 7, IP: netip.MustParseAddr("192.0.2.8")}}, HopLimit4: 9, HopLimit6: 10, Granted: 11, PKeyIndex: 12,
		UmadNode: "u", VerbsNode: "v", DeviceIndex: 13, LID: 14, SMLID: 15, SMSL: 16, SAPKeyIndex: 17, InterfacePKey: 18}
	want := &StoredScope{containerID: "c", nonce: "n", Link: link, limits: gsi.Limits{ResponderResources: 19, InitiatorDepth: 20, AckDelay: 21}, standard: true}
	p := newPod()
	p.Step(1, Attach{Attachment: at, Stored: want})
	saved := snapshotOf(p)
	Equal(t, "the record", hex.EncodeToString(saved[journal.Scope][uint64(PortOf(at.Key))]), version3Scope)
	Equal(t, "the scope", FindScope(saved, at), want)
	at.Nonce = "that of a later ADD"
	Equal(t, "the scope of another attachment of the same name", FindScope(saved, at), nil)
}
