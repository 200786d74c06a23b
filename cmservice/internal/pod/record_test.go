package cmservice

import (
	"encoding/hex"
	"fmt"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// These are clients as journal version 1 stores them, and must never be edited.
func TestVersion1SessionsOpenWhole(t *testing.T) {
	const (
		verbs    = "0807060504030201" + "01" + "09000000" + "0c000000" + "00" + "00000000" + "0d000000" + "0e000000" + "0200676f"
		commands = "1817161514131211" + "02" + "00000000" + "00000000" + "03" + "04000000" + "05000000" + "06000000" + "05007270696e67"
		frames   = "0100aa" + "0200bbcc"
		lastLine = "07000000" + "16" + "ddee"
	)
	raw := func(s string) []byte { return Must(hex.DecodeString(s))(t) }
	p := barePod(bareAgent())
	OK(t, p.restoreSessions(&journal.Records{journal.Session: {1: raw(verbs), 2: raw(commands)},
		journal.Frames: {1<<32 | 10: raw(frames)}, journal.Line: {2<<32 | 8: raw(lastLine)}}))

	v, c := p.byToken[0x0102030405060708], p.byToken[0x1112131415161718]
	Equal(t, "the dialects", []podproto.Dialect{v.dialect, c.dialect}, []podproto.Dialect{podproto.Verbs, podproto.Commands})
	Equal(t, "the processes", []nodeapi.Process{v.process, c.process}, []nodeapi.Process{{PID: 13, UID: 14, Command: "go"}, {PID: 5, UID: 6, Command: "rping"}})
	Equal(t, "the Go client", fmt.Sprintf("%d %d %v %x", v.owner, v.lastSeq, v.frames.chunks, v.frames.bytes), "1 9 [{10 2 7}] "+frames)
	Equal(t, "the channel", fmt.Sprintf("%d %d %d %x", c.owner, c.lent, c.taken, *c.lines[8]), "2 3 4 {8 7 16ddee}")
	for want, s := range map[string]*session{verbs: v, commands: c} {
		w := codec.Writer(nil)
		s.walk(&w)
		Equal(t, "the record, stored again", hex.EncodeToString(w.Buf), want)
	}
}
