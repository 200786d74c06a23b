package nodeapi

import (
	"context"
	"crypto/rand"
	"net/http"
	"net/url"
	"sync"
	"time"
)

// Revision names one state of a Listing. No two are alike, even across restarts.
type Revision string

// Listing is the answer of a route that can be followed.
type Listing[T any] struct {
	Revision Revision `json:"revision"`
	Items    []T      `json:"items"`
}

// longestWait is how long a request waits for a change.
const longestWait = 5 * time.Second

// Changes is the agent's side of such a route. The zero value is ready.
type Changes struct {
	mu       sync.Mutex
	revision Revision
	// changed is closed when revision ends. It is nil until somebody has asked for one.
	changed chan struct{}
}

// Note wakes those who wait.
func (c *Changes) Note() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

// Current gives the revision, and a channel that is closed when it ends.
func (c *Changes) Current() (Revision, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.changed == nil {
		c.revision, c.changed = Revision(rand.Text()), make(chan struct{})
	}
	return c.revision, c.changed
}

// ListAfter is a route that lists items. If its parameter "after" is the current revision, it first waits for the next.
func ListAfter[T any](c *Changes, list func() []T) http.HandlerFunc {
	return Handler(func(r *http.Request) (Listing[T], error) {
		revision, changed := c.Current()
		if revision == Revision(r.URL.Query().Get("after")) {
			select {
			case <-changed:
			case <-r.Context().Done():
			case <-time.After(longestWait):
			}
			revision, _ = c.Current()
		}
		return Listing[T]{revision, list()}, nil
	})
}

// Follow calls visit with a route's items after each change, and every few seconds, until ctx ends.
// While the agent is away it calls visit with the error.
func Follow[T any](ctx context.Context, c Client, route string, visit func([]T, error)) {
	const retryAfter = 250 * time.Millisecond
	var last Revision
	for {
		listing, err := Get[Listing[T]](ctx, c, route, url.Values{"after": {string(last)}})
		if ctx.Err() != nil {
			return
		}
		last = listing.Revision
		visit(listing.Items, err)
		if err != nil {
			time.Sleep(retryAfter)
		}
	}
}
