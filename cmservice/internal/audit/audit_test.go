package audit

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"strings"
	"syscall"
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
	go func() {
		l.Close()
		<-l.done
		_ = to.Close()
	}()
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

// fullDisk takes so many bytes more.
type fullDisk struct {
	bytes.Buffer
	room int
}

func (d *fullDisk) Write(b []byte) (int, error) {
	n := min(len(b), d.room)
	d.room -= n
	d.Buffer.Write(b[:n])
	if n < len(b) {
		return n, syscall.ENOSPC
	}
	return n, nil
}

func TestStreamTellsOfItsGap(t *testing.T) {
	_, three := entries("pod", 3)
	disk := &fullDisk{room: len(encode(three[:1])) + 10}
	l := &Log{out: &stream{to: struct{ io.Writer }{disk}}}
	l.write(three)
	l.write(three)
	disk.room = 1 << 20
	l.write(three[:1])
	lines := strings.Split(disk.String(), "\n")
	Equal(t, "the lines: one, a half, the gap, one, and the end", len(lines), 5)
	Contains(t, lines[2], `"event":"lost"`, `"count":5`)
	lost, failure := l.Health()
	OK(t, failure)
	Equal(t, "lost", lost, 5)
}

func TestFileEndsInAWholeLine(t *testing.T) {
	for before, want := range map[string]string{
		"one\n" + `{"version":1,"ti`: "one\nnew\n",
		`{"ver`:                      "new\n",
		"somebody's note":            "somebody's note\nnew\n",
	} {
		path := t.TempDir() + "/audit"
		OK(t, os.WriteFile(path, []byte(before), 0o600))
		f := Must(openFile(path))(t)
		Must(f.Write([]byte("new\n")))(t)
		Equal(t, "the file", string(Must(os.ReadFile(path))(t)), want)
		OK(t, os.Remove(path))
		Must(f.Write([]byte("again\n")))(t)
		Equal(t, "the file after its deletion", string(Must(os.ReadFile(path))(t)), "again\n")
	}
}

func TestUnreadOutputIsToldAndHoldsNothingUp(t *testing.T) {
	from, to := io.Pipe()
	defer from.Close()
	l := start(to)
	l.Add(entries("pod", 1))
	l.Close()
	Eventually(t, "the failure shows", func() bool { return Err(l.Health()) != nil })
}
