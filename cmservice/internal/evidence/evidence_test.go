package evidence

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var (
	trainer  = nodeapi.Identity{Pod: "trainer", Namespace: "team"}
	everyPod = Search{Match: func(nodeapi.Identity) bool { return true }}
)

func save(t *testing.T, s *Store, ns netns.ID, reason string) *File {
	f := s.Open(trainer, ns)
	OK(t, f.Save([]nodeapi.Failure{{Identity: trainer, Reason: reason}}, nil))
	return f
}

func reasons(s *Store, search Search) (all []string) {
	for _, f := range s.Failures(search) {
		all = append(all, f.Reason)
	}
	return all
}

func age(t *testing.T, f *File, by time.Duration) {
	OK(t, os.Chtimes(filepath.Join(f.store.dir, f.name), time.Time{}, time.Now().Add(-by)))
}

func TestPodSeesOnlyItsOwnPast(t *testing.T) {
	s := NewStore(t.TempDir(), time.Hour)
	save(t, s, 1, "of an earlier pod of the name").Close()
	own := save(t, s, 2, "its own")
	search := Search{Owner: OwnerOf(trainer, 2), Match: everyPod.Match}
	Equal(t, "while its worker can tell more", reasons(s, search), nil)
	own.Close()
	Equal(t, "afterwards", reasons(s, search), []string{"its own"})
	Equal(t, "the operator's", len(reasons(s, everyPod)), 2)
}

func TestRetention(t *testing.T) {
	dir := t.TempDir()
	s := NewStore(dir, time.Hour)
	old, served, young := save(t, s, 1, "old"), save(t, s, 2, "served"), save(t, s, 3, "young")
	old.Close()
	young.Close()
	age(t, old, 61*time.Minute)
	age(t, served, 2*time.Hour)
	age(t, young, 59*time.Minute)
	Equal(t, "before the old file is removed", reasons(s, everyPod), []string{"young"})
	s.Prune()
	Equal(t, "the files", len(s.files("")), 2)
	served.Close()
	Equal(t, "a pod's past counts from when it has gone", reasons(s, everyPod), []string{"served", "young"})

	off := NewStore(dir, 0)
	off.Prune()
	Equal(t, "with nothing to be kept", fmt.Sprint(off.Open(trainer, 4), len(off.files(""))), "<nil> 0")
}

func TestBounds(t *testing.T) {
	for what, c := range map[string]struct{ files, size, want int }{"files": {maxFiles + 5, 1, maxFiles}, "bytes": {20, maxBytes / 16, 16}} {
		s := NewStore(t.TempDir(), time.Hour)
		for i := range c.files {
			path := filepath.Join(s.dir, fmt.Sprintf("%05d", i))
			OK(t, atomicfile.Write(path, nil, 0o600))
			OK(t, os.Truncate(path, int64(c.size)))
		}
		save(t, s, 1, "newest").Close()
		Equal(t, "too many "+what, len(s.files("")), c.want)
		Equal(t, "what stays", reasons(s, everyPod), []string{"newest"})
	}
}

const version1 = `{"version":1,"pod":"trainer","namespace":"team"}
[{"time":"2026-01-31T08:00:00Z","pod":"trainer","namespace":"team","id":"0000002a","pkey":"0x8001","peer":"192.0.2.2:1","reason":"no answer","count":2,"cause":"no_answer"}]
[{"id":"0000002a","pod":"trainer","namespace":"team","state":"IDLE","ladder":[{"seconds":0,"message":"REQ","sent":true,"count":3}],"outcome":"no answer"}]
`

func TestVersion1OpensBesideDamage(t *testing.T) {
	s := NewStore(t.TempDir(), time.Hour)
	for name, content := range map[string]string{"whole": version1, "cut": version1[:90], "empty": "", "later": strings.Replace(version1, ":1,", ":2,", 1)} {
		OK(t, atomicfile.Write(filepath.Join(s.dir, name), []byte(content), 0o600))
	}
	Equal(t, "the failures", s.Failures(everyPod), []nodeapi.Failure{{Time: time.Date(2026, 1, 31, 8, 0, 0, 0, time.UTC), Identity: trainer,
		ID: "0000002a", PKey: 0x8001, Peer: "192.0.2.2:1", Reason: "no answer", Count: 2, Cause: nodeapi.CauseNoAnswer}})
	Equal(t, "the ladder", s.Describe(everyPod, "0000002a")[0].Ladder, []nodeapi.Rung{{Message: "REQ", Sent: true, Count: 3}})
	Equal(t, "damaged files", len(s.Damaged()), 3)
	Contains(t, strings.Join(s.Damaged(), "\n"), "later: it has format version 2")
}

func FuzzFile(f *testing.F) {
	f.Add([]byte(version1))
	f.Fuzz(func(t *testing.T, content []byte) {
		r, err := newReader(bytes.NewReader(content))
		if err != nil {
			return
		}
		found, _ := r.connections("0000002a")
		for _, d := range found {
			Equal(t, "the ID", d.ID, "0000002a")
		}
	})
}
