// Package audit writes the audit log. No pod waits for it: lines are queued, and those
// that find no room are counted, in a line of their own.
package audit

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

const (
	// One pod may have podQueue lines waiting, so that a flood costs only its own. All have nodeQueue.
	podQueue, nodeQueue = 8192, 65536
	// A write that takes patience counts as a failure, and Close waits no longer.
	patience = 2 * time.Second
	// pause lets lines gather between two writes.
	pause = 20 * time.Millisecond
)

// Log is safe for concurrent use.
type Log struct {
	// out takes whole lines. After an error, the next line it takes starts on a line of its own.
	out io.Writer
	// wake has a value while there may be work. stop asks the writer to end, and done says that it has.
	wake, stop, done chan struct{}
	lost             atomic.Uint64
	failure          atomic.Pointer[error]
	// writeBegan is nil between writes.
	writeBegan atomic.Pointer[time.Time]
	// unwritten counts the lines whose write has failed, until a line has said so. It is the writer's.
	unwritten uint64

	mu    sync.Mutex
	queue []nodeapi.AuditEntry
	// shares has the pods that have added to queue.
	shares map[nodeapi.Identity]share
}

type share struct{ queued, lost uint64 }

// Open appends to a file, or with "-" writes to standard output.
func Open(path string) (*Log, error) {
	if path == "-" {
		return start(&stream{to: os.Stdout}), nil
	}
	out, err := openFile(path)
	if err != nil {
		return nil, fmt.Errorf("setting audit-log: %w", err)
	}
	return start(out), nil
}

func start(out io.Writer) *Log {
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
	if began := l.writeBegan.Load(); began != nil && time.Since(*began) > patience {
		failure = errors.New("its output takes no more lines; see that something reads it")
	}
	return l.lost.Load(), failure
}

// Close writes what is queued, unless the output hangs: the next agent waits for this one to end.
func (l *Log) Close() {
	close(l.stop)
	select {
	case <-l.done:
	case <-time.After(patience):
	}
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
	for batch := range slices.Chunk(entries, linesAtOnce) {
		lines := encode(batch)
		if l.unwritten > 0 {
			gap := nodeapi.AuditEntry{Time: time.Now(), Event: nodeapi.AuditLost, Count: l.unwritten}
			lines = append(encode([]nodeapi.AuditEntry{gap}), lines...)
		}
		l.writeBegan.Store(new(time.Now()))
		n, err := l.out.Write(lines)
		l.writeBegan.Store(nil)
		l.account(batch, bytes.Count(lines[:n], []byte("\n")), err)
	}
}

// account notes the outcome of a write, of which so many lines were whole.
func (l *Log) account(batch []nodeapi.AuditEntry, whole int, err error) {
	if l.unwritten > 0 && whole > 0 {
		l.unwritten = 0
		whole--
	}
	for _, e := range batch[whole:] {
		// What such a line tells of has been counted as lost.
		if e.Event == nodeapi.AuditLost {
			l.unwritten += e.Count
			continue
		}
		l.unwritten++
		l.lost.Add(1)
	}
	if err != nil {
		l.failure.Store(&err)
	} else {
		l.failure.Store(nil)
	}
}

func encode(entries []nodeapi.AuditEntry) []byte {
	var lines bytes.Buffer
	encoder := json.NewEncoder(text.JSONWriter{To: &lines})
	for i := range entries {
		entries[i].Version = nodeapi.AuditVersion
		_ = encoder.Encode(&entries[i]) // the type always encodes
	}
	return lines.Bytes()
}
