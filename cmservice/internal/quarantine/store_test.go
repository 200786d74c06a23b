package quarantine

import (
	"os"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var suspect = nodeapi.Identity{Namespace: "team", Pod: "a", UID: "1"}

func TestAQuarantineIsOnePods(t *testing.T) {
	dir := t.TempDir()
	OK(t, NewStore(dir).Begin(suspect))
	s, successor := NewStore(dir), suspect
	successor.UID = "2"
	Equal(t, "the pod, and a later one of its name", [2]bool{s.Has(suspect), s.Has(successor)}, [2]bool{true, false})
	OK(t, s.End(suspect))
	OK(t, s.End(suspect))
	Equal(t, "the pod, once released", s.Has(suspect), false)
}

func TestADamagedFileStillHolds(t *testing.T) {
	s := NewStore(t.TempDir())
	OK(t, s.Begin(suspect))
	OK(t, os.Truncate(s.path(suspect), 5))
	Equal(t, "whether it holds", s.Has(suspect), true)
	OK(t, s.End(suspect))
	Equal(t, "whether it holds, once released", s.Has(suspect), false)
}

func TestALaterFileHoldsAndIsLeft(t *testing.T) {
	const later = `{"version": 2}`
	s, longAgo := NewStore(t.TempDir()), time.Now().Add(-2*keptFor)
	OK(t, s.Begin(suspect))
	OK(t, os.WriteFile(s.path(suspect), []byte(later), 0o600))
	OK(t, os.Chtimes(s.path(suspect), longAgo, longAgo))
	Fails(t, s.Begin(suspect), "version 2")
	Fails(t, s.End(suspect), "version 2")
	s.Tidy(nil)
	Equal(t, "whether it holds", s.Has(suspect), true)
	Equal(t, "the file", string(Must(os.ReadFile(s.path(suspect)))(t)), later)
}

func TestOnlyAPodThatIsLongGoneIsForgotten(t *testing.T) {
	s, longAgo := NewStore(t.TempDir()), time.Now().Add(-keptFor-time.Hour)
	OK(t, s.Begin(suspect))
	OK(t, os.Chtimes(s.path(suspect), longAgo, longAgo))
	s.Tidy([]nodeapi.Identity{suspect})
	s.Tidy(nil)
	Equal(t, "one that has just gone", s.Has(suspect), true)
	OK(t, os.Chtimes(s.path(suspect), longAgo, longAgo))
	s.Tidy(nil)
	Equal(t, "one that is long gone", s.Has(suspect), false)
}
