package api

import (
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

func (s *Server) inspectionRoutes(mux *http.ServeMux) {
	mux.Handle("GET /v1/pods", filtered(s.listPods))
	mux.Handle("GET /v1/listeners", filtered(s.listListeners))
	mux.Handle("GET /v1/why", filtered(s.listFailures))
	mux.Handle("GET /v1/stats", filtered(s.listStats))
	mux.Handle("DELETE /v1/stats", filtered(s.listStats))
	mux.Handle("GET /v1/conns/{id}", filtered(s.describe))
	mux.Handle("DELETE /v1/conns/{id}", filtered(s.disconnect))
	mux.HandleFunc("GET /v1/conns", s.streamConns)
	mux.HandleFunc("GET /v1/capture", s.streamCapture)
	mux.Handle("/", answer(func(r *http.Request) (struct{}, error) {
		return struct{}{}, failure(http.StatusNotFound, "this socket has no route %q", r.Method+" "+r.URL.Path)
	}))
}

func (s *Server) listPods(r *http.Request, f *filter) ([]nodeapi.Pod, error) {
	var pods []Pod
	views := []nodeapi.Pod{}
	err := s.inspect(r, f, func(p Pod, core *pod.Pod) { pods, views = append(pods, p), append(views, core.View()) })
	for i, p := range pods {
		v := &views[i]
		v.SocketProblem = p.SocketProblem()
		if len(v.Scopes) < 2 {
			continue
		}
		problems := p.RailProblems()
		for i := range v.Scopes {
			v.Scopes[i].RailProblems = problems[v.Scopes[i].Interface]
		}
	}
	return views, err
}

func (s *Server) listListeners(r *http.Request, f *filter) ([]nodeapi.Listener, error) {
	all := []nodeapi.Listener{}
	err := s.inspect(r, f, func(_ Pod, core *pod.Pod) { all = append(all, core.Listeners()...) })
	return slices.DeleteFunc(all, func(l nodeapi.Listener) bool { return !f.hasState(l.State) }), err
}

func (s *Server) listFailures(r *http.Request, f *filter) ([]nodeapi.Failure, error) {
	all := []nodeapi.Failure{}
	err := s.inspect(r, f, func(_ Pod, core *pod.Pod) { all = append(all, core.Failures()...) })
	all = slices.DeleteFunc(all, func(v nodeapi.Failure) bool { return !f.hasPeer(addressIn(v.Peer)) })
	slices.SortStableFunc(all, func(a, b nodeapi.Failure) int { return a.Time.Compare(b.Time) })
	return all, err
}

// addressIn takes an address with or without a port.
func addressIn(text string) netip.Addr {
	if ip, err := netip.ParseAddr(text); err == nil {
		return ip
	}
	withPort, _ := netip.ParseAddrPort(text)
	return withPort.Addr()
}

func statsOf(c *cep.Counters) nodeapi.Stats {
	v := nodeapi.Stats{Sent: map[string]uint64{}, Received: map[string]uint64{}, Drops: map[string]uint64{}, Retries: c.Retries, Duplicates: c.Duplicates}
	for k := range cep.Kind(cep.NumKinds) {
		v.Sent[k.String()], v.Received[k.String()] = c.Sent[k], c.Received[k]
	}
	for r := range cep.DropReason(cep.NumDropReasons) {
		v.Drops[r.String()] = c.Drops[r]
	}
	return v
}

// listStats ends with the node's totals if nothing narrows it. DELETE clears what it returns.
func (s *Server) listStats(r *http.Request, f *filter) ([]nodeapi.Stats, error) {
	all, clearing, withTotals := []nodeapi.Stats{}, r.Method == http.MethodDelete, *f == filter{}
	var total cep.Counters
	for _, p := range s.podsIn(f) {
		_ = p.Update(r.Context(), func(core *pod.Pod) pod.Input { // a pod that has gone is in the node's own counters
			scopes, retired := core.Counters()
			total.Add(&retired)
			for _, scope := range scopes {
				if f.hasPKey(scope.PKey) {
					v := statsOf(&scope.Counters)
					v.Identity, v.Interface, v.PKey = p.Identity(), scope.Interface, scope.PKey
					all = append(all, v)
					total.Add(&scope.Counters)
				}
			}
			if !clearing {
				return nil
			}
			return pod.ClearCounters{Match: f.hasPKey, Totals: withTotals}
		})
	}
	if withTotals {
		own := s.cfg.Node.Counters(clearing)
		total.Add(&own)
		all = append(all, statsOf(&total))
	}
	return all, r.Context().Err()
}

// findConn finds the one pod that has a connection, now or lately.
func (s *Server) findConn(r *http.Request, f *filter) (owner Pod, id mad.CommID, d nodeapi.Description, err error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(r.PathValue("id")), "0x"), 16, 32)
	if err != nil || n == 0 {
		return nil, 0, d, failure(http.StatusBadRequest, "%q is not an ID: use the eight hexadecimal digits that conns shows", r.PathValue("id"))
	}
	id = mad.CommID(n)
	owners := 0
	err = s.inspect(r, f, func(p Pod, core *pod.Pod) {
		if found, ok := core.Describe(id); ok {
			owner, d = p, found
			owners++
		}
	})
	switch {
	case err != nil:
	case owners == 0:
		err = failure(http.StatusNotFound, "no connection has ID %s, now or lately", nodeapi.ConnID(id))
	case owners > 1:
		err = failure(http.StatusConflict, "%d pods have a connection with ID %s: name the pod", owners, nodeapi.ConnID(id))
	}
	return owner, id, d, err
}

func (s *Server) describe(r *http.Request, f *filter) (nodeapi.Description, error) {
	_, _, d, err := s.findConn(r, f)
	return d, err
}

func (s *Server) disconnect(r *http.Request, f *filter) (nodeapi.Description, error) {
	owner, id, d, err := s.findConn(r, f)
	if err != nil {
		return d, err
	}
	order := &pod.Break{ID: id}
	if err := owner.Update(r.Context(), func(*pod.Pod) pod.Input { return order }); err != nil {
		return d, err
	}
	if !order.Done {
		return d, failure(http.StatusConflict, "connection %s is not established", nodeapi.ConnID(id))
	}
	err = owner.Inspect(r.Context(), func(core *pod.Pod) { d, _ = core.Describe(id) })
	return d, err
}
