// Package audit writes the audit log. No pod waits for it: lines are queued, and those
// that find no room are counted, in a line of their own.
package audit

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

const (
	// One pod may have podQueue lines waiting, so that a flood costs only its own. All have nodeQueue.
	podQueue, nodeQueue = 8192, 65536
	// The file is renamed when it has fileMiB, and oldFiles of those are kept.
	fileMiB, oldFiles = 100, 4
	// pause lets lines gather between two writes.
	pause = 20 * time.Millisecond
)

// Log is safe for concurrent use.
type Log struct {
	out io.WriteCloser
	// wake has a value while there may be work. stop asks the writer to end, and done says that it has.
	wake, stop, done chan struct{}
	lost             atomic.Uint64
	failure          atomic.Pointer[error]

	mu    sync.Mutex
	queue []nodeapi.AuditEntry
	// shares has the pods that have added to queue.
	shares map[nodeapi.Identity]share
}

type share struct{ queued, lost uint64 }

// stdout stays open when the log is closed.
type stdout struct{ io.Writer }

func (stdout) Close() error { return nil }

// Open appends to a file, or with "-" writes to standard output.
func Open(path string) (*Log, error) {
	if path == "-" {
		return start(stdout{os.Stdout}), nil
	}
	file := &lumberjack.Logger{Filename: path, MaxSize: fileMiB, MaxBackups: oldFiles}
	// It would take any other kind of file for one that it cannot append to, and rename it.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("setting audit-log: %s is not a regular file; name one, or write - for standard output", path)
	}
	// The first write opens the file.
	if _, err := file.Write(nil); err != nil {
		return nil, fmt.Errorf("setting audit-log: %w; name a file in a folder that the agent can write", err)
	}
	return start(file), nil
}

func start(out io.WriteCloser) *Log {
	l := &Log{out: out, wake: make(chan struct{}, 1), stop: make(chan struct{}), done: make(chan struct{}), shares: map[nodeapi.Identity]share{}}
	go l.run()
	return l
}

// Add queues one pod's entries.
func (l *Log) Add(pod nodeapi.Identity, entries []nodeapi.AuditEntry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := l.shares[pod]
	taken := min(len(entries), podQueue-int(s.queued), nodeQueue-len(l.queue))
	l.queue = append(l.queue, entries[:taken]...)
	lost := uint64(len(entries) - taken)
	l.shares[pod] = share{s.queued + uint64(taken), s.lost + lost}
	l.lost.Add(lost)
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// Health counts the lines that were lost, and says why the last write failed, if it did.
func (l *Log) Health() (lost uint64, failure error) {
	if err := l.failure.Load(); err != nil {
		failure = *err
	}
	return l.lost.Load(), failure
}

// Close writes what is queued.
func (l *Log) Close() {
	close(l.stop)
	<-l.done
	_ = l.out.Close() // every write has had its own result
}

func (l *Log) run() {
	defer close(l.done)
	for {
		select {
		case <-l.wake:
			l.write(l.take())
			time.Sleep(pause)
		case <-l.stop:
			l.write(l.take())
			return
		}
	}
}

func (l *Log) take() []nodeapi.AuditEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	entries := l.queue
	for pod, s := range l.shares {
		if s.lost > 0 {
			entries = append(entries, nodeapi.AuditEntry{Time: time.Now(), Event: nodeapi.AuditLost, Identity: pod, Count: s.lost})
		}
	}
	l.queue = nil
	clear(l.shares)
	return entries
}

// write gives the file whole lines, so that none is split when it is renamed.
func (l *Log) write(entries []nodeapi.AuditEntry) {
	const linesAtOnce = 256
	var lines bytes.Buffer
	encoder := json.NewEncoder(text.JSONWriter{To: &lines})
	for batch := range slices.Chunk(entries, linesAtOnce) {
		lines.Reset()
		for i := range batch {
			batch[i].Version = nodeapi.AuditVersion
			_ = encoder.Encode(&batch[i]) // the type always encodes
		}
		if _, err := l.out.Write(lines.Bytes()); err != nil {
			l.lost.Add(uint64(len(batch)))
			l.failure.Store(&err)
		} else {
			l.failure.Store(nil)
		}
	}
}
