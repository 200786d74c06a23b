package audit

import (
	"encoding/json"
	"io"
	"os"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func entries(pod string, n int) (nodeapi.Identity, []nodeapi.AuditEntry) {
	id, all := nodeapi.Identity{Pod: pod}, make([]nodeapi.AuditEntry, n)
	for i := range all {
		all[i] = nodeapi.AuditEntry{Identity: id, Event: nodeapi.AuditOpened}
	}
	return id, all
}

func TestFloodCostsOnlyItsOwnLines(t *testing.T) {
	// Nothing is read from the pipe until all is added, so Add cannot be waiting for the writer.
	from, to := io.Pipe()
	l := start(to)
	l.Add(entries("flood", podQueue+7))
	l.Add(entries("quiet", 3))
	go l.Close()
	lines := map[string]uint64{}
	for d := json.NewDecoder(from); d.More(); {
		var e nodeapi.AuditEntry
		OK(t, d.Decode(&e))
		lines[e.Pod+" "+string(e.Event)] += max(e.Count, 1)
	}
	Equal(t, "the lines", lines, map[string]uint64{"flood opened": podQueue, "flood lost": 7, "quiet opened": 3})
	lost, _ := l.Health()
	Equal(t, "lost", lost, 7)
}

func TestFullDiskIsTold(t *testing.T) {
	l := start(Must(os.OpenFile("/dev/full", os.O_WRONLY, 0))(t))
	l.Add(entries("pod", 2))
	l.Close()
	lost, failure := l.Health()
	Equal(t, "lost", lost, 2)
	Fails(t, failure, "no space")
}

func TestBadPath(t *testing.T) {
	dir := t.TempDir()
	OK(t, os.WriteFile(dir+"/file", nil, 0o600))
	Fails(t, Err(Open(dir)), "audit-log", "not a regular file")
	Fails(t, Err(Open(dir+"/file/audit.log")), "audit-log", "a folder that the agent can write")
}
