package flows

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var trainer = nodeapi.Identity{Namespace: "team", Pod: "trainer"}

func flowTo(peer string, port int, verdict nodeapi.Verdict, second int) nodeapi.Flow {
	at := time.Unix(int64(1+second), 0).UTC()
	return nodeapi.Flow{Identity: trainer, Peer: peer, ServiceID: mad.SpaceTCP.Service(uint16(port)), Verdict: verdict, First: at, Last: at, QPs: 1}
}

func all(t *testing.T, s *Store) (found []nodeapi.Flow) {
	OK(t, s.Each(Search{HasPod: func(nodeapi.Identity) bool { return true }, HasFlow: anyFlow}, func(some []nodeapi.Flow) error {
		found = append(found, some...)
		return nil
	}))
	slices.SortFunc(found, func(a, b nodeapi.Flow) int { return a.Compare(&b) })
	return found
}

func countsOf(flows []nodeapi.Flow) (lines, qps map[nodeapi.Verdict]int) {
	lines, qps = map[nodeapi.Verdict]int{}, map[nodeapi.Verdict]int{}
	for _, f := range flows {
		lines[f.Verdict]++
		qps[f.Verdict] += int(f.QPs)
	}
	return lines, qps
}

func newStore(dir string) *Store { return NewStore(dir, time.Hour, zap.NewNop()) }

func TestOneFlowOutlivesItsAgentsAndItsPod(t *testing.T) {
	dir := t.TempDir()
	for run := range 3 {
		p := newStore(dir).Open(trainer, "owner")
		f := flowTo("192.0.2.2", 1, nodeapi.Allowed, run)
		f.Rule, f.Labels = fmt.Sprint("rule ", run), map[string]string{"run": fmt.Sprint(run)}
		p.Add([]nodeapi.Flow{f, f})
		p.Close()
	}
	want := flowTo("192.0.2.2", 1, nodeapi.Allowed, 2)
	want.First, want.QPs, want.Rule, want.Labels = time.Unix(1, 0).UTC(), 6, "rule 2", map[string]string{"run": "2"}
	Equal(t, "the flows", fmt.Sprintf("%#v", all(t, newStore(dir))), fmt.Sprintf("%#v", []nodeapi.Flow{want}))
}

func TestExistingQPsAreCountedOnce(t *testing.T) {
	p := newStore(t.TempDir()).Open(trainer, "owner")
	p.Add([]nodeapi.Flow{flowTo("192.0.2.2", 1, nodeapi.Allowed, 0)})
	named := flowTo("192.0.2.2", 1, nodeapi.WouldDeny, 1)
	named.PeerPod = "team/storage"
	Equal(t, "what a QP adds that was counted under other rules", len(p.AddExisting([]nodeapi.Flow{named})), 0)
	Equal(t, "what three add", p.AddExisting([]nodeapi.Flow{named, named, named})[0].QPs, 2)
}

func TestNoQPIsDroppedUncounted(t *testing.T) {
	p := newStore(t.TempDir()).Open(trainer, "owner")
	random := rand.New(rand.NewPCG(1, 1))
	const added = 60000
	for i := range added {
		verdict := []nodeapi.Verdict{nodeapi.Allowed, nodeapi.Denied}[random.IntN(2)]
		p.Add([]nodeapi.Flow{flowTo(fmt.Sprint("peer ", random.IntN(500)), 1+random.IntN(500), verdict, i)})
		if i == added/10 {
			p.Halve()
		}
	}
	lines, qps := countsOf(p.List(anyFlow))
	Equal(t, "the QPs", qps[nodeapi.Allowed]+qps[nodeapi.Denied]+qps[nodeapi.Lost], added)
	Equal(t, "whether the limits hold", lines[nodeapi.Allowed] <= maxPassed && lines[nodeapi.Denied] <= maxDenied, true)
	Equal(t, "the reasons for losses", lines[nodeapi.Lost], 2)
	Equal(t, "the metric", int(p.Totals()[nodeapi.Lost]), qps[nodeapi.Lost])
}

func TestAScanPushesOutNothing(t *testing.T) {
	p := newStore(t.TempDir()).Open(trainer, "owner")
	p.Add([]nodeapi.Flow{flowTo("friend", 1, nodeapi.Allowed, 0), flowTo("other", 1, nodeapi.Denied, 0)})
	for port := range 5000 {
		p.Add([]nodeapi.Flow{flowTo("scanner", 1+port, nodeapi.Denied, port)})
	}
	lines, qps := countsOf(p.List(anyFlow))
	Equal(t, "the lines", lines, map[nodeapi.Verdict]int{nodeapi.Allowed: 1, nodeapi.Denied: 1 + maxDeniedServices + 1})
	Equal(t, "the denials", qps[nodeapi.Denied], 5001)
}

type fakeFile struct {
	fs.FileInfo
	name string
	size int64
}

func (f fakeFile) Name() string { return f.name }
func (f fakeFile) Size() int64  { return f.size }

func TestOnlyTheLargestTenantLosesFiles(t *testing.T) {
	for name, c := range map[string]struct{ count, size, going int }{"many": {maxFiles + 9, 1, 10}, "large": {70, 4 << 20, 7}} {
		files := []fs.FileInfo{fakeFile{name: "quiet-oldest", size: 100}}
		for i := range c.count {
			files = append(files, fakeFile{name: fmt.Sprint("busy-", i), size: int64(c.size)})
		}
		going := overLimits(files)
		Equal(t, name, len(going), c.going)
		for _, file := range going {
			Contains(t, file.Name(), "busy-")
		}
	}
}

func TestFilesThatCannotBeRead(t *testing.T) {
	s := newStore(t.TempDir())
	p := s.Open(trainer, "owner")
	p.Add([]nodeapi.Flow{flowTo("a", 1, nodeapi.Allowed, 0), flowTo("b", 1, nodeapi.Allowed, 0)})
	p.Close()
	path := s.path(p.name)
	whole := string(Must(os.ReadFile(path))(t))

	OK(t, os.WriteFile(path, []byte(strings.Join(strings.SplitAfter(whole, "\n")[:2], "")), 0o600))
	lines, _ := countsOf(all(t, s))
	Equal(t, "what a cut file gives", lines, map[nodeapi.Verdict]int{nodeapi.Allowed: 1, nodeapi.Lost: 1})

	later := strings.Replace(whole, `"version":1`, `"version":2`, 1)
	OK(t, os.WriteFile(path, []byte(later), 0o600))
	p = s.Open(trainer, "owner")
	p.Add([]nodeapi.Flow{flowTo("c", 1, nodeapi.Allowed, 0)})
	Contains(t, all(t, s)[0].Rule, "format version 2")
	p.Close()
	s.retention = time.Nanosecond
	s.Prune()
	Equal(t, "a later release's file", string(Must(os.ReadFile(path))(t)), later)

	OK(t, os.WriteFile(path, []byte(whole), 0o600))
	s.Prune()
	Is(t, Err(os.Stat(path)), fs.ErrNotExist)
}

func FuzzFile(f *testing.F) {
	f.Add(`{"version":1,"pod":"a","count":1}` + "\n" + `{"peer":"192.0.2.1","verdict":"denied","qps":1}`)
	f.Fuzz(func(t *testing.T, content string) {
		flows, _ := decode(strings.NewReader(content), func(nodeapi.Identity) bool { return true })
		table := newTable()
		for _, flow := range flows {
			table.add(flow)
		}
		if len(table.byKey) > len(flows) {
			t.Errorf("%d flows gave %d", len(flows), len(table.byKey))
		}
	})
}
