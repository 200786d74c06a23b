package cli

import (
	"fmt"
	"io"
	"slices"
	"time"
)

// maxLogWait is how long a pod's work may wait for the log's reader, once.
const maxLogWait = 100 * time.Millisecond

// lossyWriter drops lines while its output hangs, as a container's does while its runtime
// is stopped. The caller serialises the writes.
type lossyWriter struct {
	to io.Writer
	// hanging is closed when the write that outlasted maxLogWait has ended. It is nil if there is none.
	hanging chan struct{}
	dropped int
}

func (w *lossyWriter) Write(line []byte) (int, error) {
	if w.hanging != nil {
		select {
		case <-w.hanging:
			w.hanging = nil
		default:
			w.dropped++
			return len(line), nil
		}
	}
	lines := slices.Clone(line)
	if w.dropped > 0 {
		lines = fmt.Appendf(lines, `{"level":"warn","ts":%q,"msg":"lines were dropped while nothing read the log","count":%d}`+"\n",
			time.Now().Format(time.RFC3339Nano), w.dropped)
		w.dropped = 0
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		_, _ = w.to.Write(lines) // there is nowhere else to say so
	}()
	select {
	case <-done:
	case <-time.After(maxLogWait):
		w.hanging = done
	}
	return len(line), nil
}
