// Package fault remembers how a recurring job last went, for the log and for doctor.
package fault

import (
	"log/slog"
	"sync"
)

// Last is one job's outcome. The zero value has none.
type Last struct {
	mu  sync.Mutex
	err error
}

// Set takes nil for success. It logs an error unless that is the last one again.
func (l *Last) Set(job string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil && (l.err == nil || l.err.Error() != err.Error()) {
		slog.Warn("will try again", "job", job, "error", err)
	}
	l.err = err
}

// Err is nil unless the last attempt failed.
func (l *Last) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}
