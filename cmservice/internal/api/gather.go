package api

import (
	"context"
	"net/http"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

const (
	// patience is how long a request waits for one pod. It is half of what Prometheus waits by default.
	patience = 5 * time.Second
	// headStart is how long a pod is asked alone, before the next is asked beside it.
	headStart = 20 * time.Millisecond
)

// answered is what a pod had to say.
type answered[T any] struct {
	pod   Pod
	value T
}

// gather asks each pod, in order, and lets none hold up the answer about the others.
// ask may outlive the call, and so must share nothing with its caller.
func gather[T any](ctx context.Context, pods []Pod, ask func(context.Context, Pod) T) (all []answered[T], late []Pod) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	values, done := make([]T, len(pods)), make([]chan struct{}, len(pods))
	for i, p := range pods {
		if checkMoving(p) != nil {
			continue
		}
		done[i] = make(chan struct{})
		go func() {
			defer close(done[i])
			values[i] = ask(ctx, p)
		}()
		select {
		case <-done[i]:
		case <-time.After(headStart):
		}
	}
	waiting, stop := context.WithTimeout(ctx, patience)
	defer stop()
	for i, p := range pods {
		if done[i] != nil && closesBefore(done[i], waiting.Done()) {
			all = append(all, answered[T]{p, values[i]})
		} else {
			late = append(late, p)
		}
	}
	return all, late
}

// closesBefore is true if both are closed.
func closesBefore(done, deadline <-chan struct{}) bool {
	select {
	case <-done:
	case <-deadline:
	}
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// checkMoving fails for a pod whose worker is stuck.
func checkMoving(p Pod) error {
	if stuck := p.StuckFor(); stuck > patience {
		return nodeapi.Errorf(http.StatusServiceUnavailable, "the agent's work for pod %v has not moved for %v; "+
			"ask about the other pods by name or namespace", p.Identity(), stuck.Round(time.Second))
	}
	return nil
}

// checkAllMoving is for a listing, which would be wrong without one of its pods, and must not hang.
func (s *Server) checkAllMoving(f *filter) error {
	for _, p := range s.podsIn(f) {
		if err := checkMoving(p); err != nil {
			return err
		}
	}
	return nil
}

// listing is filtered for a route that needs every pod within its filter.
func listing[T any](s *Server, list func(*http.Request, *filter) (T, error)) http.HandlerFunc {
	return filtered(func(r *http.Request, f *filter) (none T, err error) {
		if err := s.checkAllMoving(f); err != nil {
			return none, err
		}
		return list(r, f)
	})
}
