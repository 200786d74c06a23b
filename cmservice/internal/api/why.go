package api

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// watchInterval is how often a watch of failures or of flows looks.
const watchInterval = time.Second

// parseSince takes an age or a time. Without either, it gives the zero time.
func parseSince(since string, now time.Time) (time.Time, error) {
	if since == "" {
		return time.Time{}, nil
	}
	if age, err := time.ParseDuration(since); err == nil && age >= 0 {
		return now.Add(-age), nil
	}
	if at, err := time.Parse(time.RFC3339, since); err == nil {
		return at, nil
	}
	return time.Time{}, nodeapi.Errorf(http.StatusBadRequest, "since is %q: write an age such as 10m or 48h, or a time such as 2026-01-31T08:00:00Z", since)
}

// failureKey tells one entry from another. An entry that is repeated gets a new time, and so a new key.
type failureKey struct {
	time     int64
	pod      nodeapi.Identity
	id, peer string
	reason   string
}

func keyOfFailure(f *nodeapi.Failure) failureKey {
	return failureKey{f.Time.UnixNano(), f.Identity, f.ID, f.Peer, f.Reason}
}

// failuresOf looks at the pod's devices first, which can add to them.
func (f *filter) failuresOf(ctx context.Context, p Pod) []nodeapi.Failure {
	p.DataPath().FindFaults(ctx)
	var past *history.Past
	var inPartition bool
	err := p.Inspect(ctx, func(core *pod.Pod) { past, inPartition = core.Past(), core.HasScope(f.hasPKey) })
	if err != nil {
		return nil // what it knew is stored
	}
	return slices.DeleteFunc(past.Failures(), func(v nodeapi.Failure) bool { return !inPartition && !f.hasPKey(v.PKey) })
}

// listFailures is oldest first. It looks at the pods' devices, and at what was stored after storedSince.
func (s *Server) listFailures(r *http.Request, f *filter, since, storedSince time.Time) []nodeapi.Failure {
	all := []nodeapi.Failure{}
	answers, late := gather(r.Context(), s.podsIn(f), f.failuresOf)
	for _, answer := range answers {
		all = append(all, answer.value...)
	}
	for _, p := range late {
		all = append(all, nodeapi.Failure{Time: time.Now(), Identity: p.Identity(), Cause: nodeapi.CauseAgent, Count: 1,
			Reason: "the agent's work for this pod has not answered in time, so its entries are missing; " +
				"it is stuck, or still being restored"})
	}
	live := map[failureKey]bool{}
	for i := range all {
		live[keyOfFailure(&all[i])] = true
	}
	search := f.search()
	search.Since = storedSince
	for _, v := range s.cfg.Evidence.Failures(search) {
		// A pod that went just now is in both.
		if f.hasPKey(v.PKey) && !live[keyOfFailure(&v)] {
			all = append(all, v)
		}
	}
	all = slices.DeleteFunc(all, func(v nodeapi.Failure) bool { return !f.hasPeer(nodeapi.AddressIn(v.Peer)) || v.Time.Before(since) })
	if podConnOf(r) != nil {
		for i := range all {
			all[i] = all[i].ForTenant()
		}
	}
	slices.SortStableFunc(all, func(a, b nodeapi.Failure) int { return a.Time.Compare(b.Time) })
	return all
}

func (s *Server) serveWhy(w http.ResponseWriter, r *http.Request) {
	since, err := parseSince(r.URL.Query().Get("since"), time.Now())
	switch {
	case err != nil:
		writeError(w, err)
	case r.URL.Query().Get("watch") == "true":
		s.watchFailures(w, r, since)
	default:
		filtered(func(r *http.Request, f *filter) ([]nodeapi.Failure, error) {
			return s.listFailures(r, f, since, since), r.Context().Err()
		})(w, r)
	}
}

// watchFailures ends without the closing bracket, as a watch of connections does.
func (s *Server) watchFailures(w http.ResponseWriter, r *http.Request, since time.Time) {
	// A pod that is going can be missed by a few looks, before it is found in the store.
	const overlap = 10 * time.Second
	f, err := parseFilter(r)
	if err == nil {
		err = checkNoBody(r)
	}
	if err != nil {
		writeError(w, err)
		return
	}
	out := beginArray[nodeapi.Failure](w)
	lastSeen, storedSince := map[failureKey]time.Time{}, since
	for {
		began := time.Now()
		inTurn(r, func() {
			for _, v := range s.listFailures(r, f, since, storedSince) {
				key := keyOfFailure(&v)
				if lastSeen[key].IsZero() {
					out.add(&v)
				}
				lastSeen[key] = began
			}
		})
		storedSince = began.Add(-overlap)
		maps.DeleteFunc(lastSeen, func(_ failureKey, seen time.Time) bool { return seen.Before(storedSince) })
		if out.send() != nil || !retry.Sleep(r.Context(), watchInterval) {
			return
		}
	}
}
