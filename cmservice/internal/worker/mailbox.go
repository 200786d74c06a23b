package worker

import (
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
)

// mailbox is how other goroutines have the pod's own do something. It is safe for concurrent use.
type mailbox struct {
	clock  Clock
	poller *poller

	mu     sync.Mutex
	posted []func()
	// firstPosted is when posted last ceased to be empty.
	firstPosted cep.Time
	// isClosed means that the pod's goroutine has ended, and the poller may be gone.
	isClosed bool
}

// post has the pod's goroutine run f, unless that has ended.
func (m *mailbox) post(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.isClosed {
		return
	}
	m.posted = append(m.posted, f)
	if len(m.posted) == 1 {
		m.firstPosted = m.clock.Now()
		m.poller.Wake()
	}
}

func (m *mailbox) after(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() { m.post(f) })
}

func (m *mailbox) take() []func() {
	m.mu.Lock()
	defer m.mu.Unlock()
	posted := m.posted
	m.posted = nil
	return posted
}

// waitingSince is cep.Never if nothing waits.
func (m *mailbox) waitingSince() cep.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.posted) == 0 || m.isClosed {
		return cep.Never
	}
	return m.firstPosted
}

func (m *mailbox) wake() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.isClosed {
		m.poller.Wake()
	}
}

func (m *mailbox) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isClosed = true
}
