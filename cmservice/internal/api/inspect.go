package api

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/jobenv"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

const qpsRoute = "GET /v1/qps"

func (s *Server) inspectionRoutes(mux *http.ServeMux) {
	mux.Handle("GET /v1/pods", listing(s, s.listPods))
	mux.Handle("GET /v1/listeners", listing(s, s.listListeners))
	mux.Handle(qpsRoute, listing(s, s.listQPs))
	mux.Handle("GET /v1/env", listing(s, s.listEnv))
	mux.HandleFunc("GET /v1/why", s.serveWhy)
	mux.HandleFunc("GET /v1/flows", s.serveFlows)
	mux.HandleFunc("GET /v1/top", s.serveTop)
	mux.Handle("GET /v1/stats", listing(s, s.listStats))
	mux.Handle("DELETE /v1/stats", listing(s, s.listStats))
	mux.Handle("GET /v1/conns/{id}", listing(s, s.describe))
	mux.Handle("DELETE /v1/conns/{id}", listing(s, s.disconnect))
	mux.HandleFunc("GET /v1/conns", s.streamConns)
	mux.HandleFunc("GET /v1/capture", s.streamCapture)
	mux.Handle("/", answer(func(r *http.Request) (struct{}, error) {
		return struct{}{}, nodeapi.Errorf(http.StatusNotFound, "this socket has no route %q", r.Method+" "+r.URL.Path)
	}))
}

func (s *Server) listPods(r *http.Request, f *filter) ([]nodeapi.Pod, error) {
	var pods []Pod
	views := []nodeapi.Pod{}
	err := s.inspect(r, f, func(p Pod, core *pod.Pod) { pods, views = append(pods, p), append(views, core.View()) })
	for i, p := range pods {
		v := &views[i]
		v.SocketProblem = p.SocketProblem()
		p.AddGates(r.Context(), v.Scopes)
		if r.URL.Query().Get("isolation") == "true" {
			isolation := p.DataPath().Isolation(r.Context())
			for i := range v.Scopes {
				v.Scopes[i].Isolation = isolation[v.Scopes[i].Interface]
			}
		}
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

func (s *Server) listEnv(r *http.Request, f *filter) ([]nodeapi.Env, error) {
	all := []nodeapi.Env{}
	var pods []Pod
	var views []nodeapi.Pod
	err := s.inspect(r, f, func(p Pod, core *pod.Pod) { pods, views = append(pods, p), append(views, core.View()) })
	for i, v := range views {
		v.Scopes = slices.DeleteFunc(v.Scopes, func(scope nodeapi.Scope) bool { return !f.hasPKey(scope.PKey) })
		var asking sync.WaitGroup
		for n := range v.Scopes {
			asking.Go(func() { v.Scopes[n].ServiceLevel = pods[i].ServiceLevel(r.Context(), v.Scopes[n].Interface) })
		}
		asking.Wait()
		all = append(all, jobenv.For(&v))
	}
	return all, err
}

func (s *Server) listQPs(r *http.Request, f *filter) ([]nodeapi.QP, error) {
	all := []nodeapi.QP{}
	for _, p := range s.podsIn(f) {
		qps, err := p.DataPath().QPs(r.Context())
		if err != nil {
			return nil, fmt.Errorf("pod %v: %w", p.Identity(), err)
		}
		for _, qp := range qps {
			if f.only != nil {
				qp.PeerPod = nodeapi.PeerPodFor(qp.Identity, qp.PeerPod)
			}
			if f.hasPKey(qp.PKey) && f.hasPeer(nodeapi.AddressIn(qp.Remote)) && (f.qpState == "" || qp.State == nodeapi.QPState(f.qpState)) {
				all = append(all, qp)
			}
		}
	}
	return all, r.Context().Err()
}

// findConn finds the one pod that has a connection, now or lately.
func (s *Server) findConn(r *http.Request, f *filter) (owner Pod, id mad.CommID, d nodeapi.Description, err error) {
	id, err = nodeapi.ParseConnID(r.PathValue("id"))
	if err != nil {
		return nil, 0, d, nodeapi.Errorf(http.StatusBadRequest, "%v", err)
	}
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
		err = nodeapi.Errorf(http.StatusNotFound, "no connection has ID %s, now or lately", nodeapi.ConnID(id))
	case owners > 1:
		err = nodeapi.Errorf(http.StatusConflict, "%d pods have a connection with ID %s: name the pod", owners, nodeapi.ConnID(id))
	}
	return owner, id, d, err
}

func (s *Server) describe(r *http.Request, f *filter) (nodeapi.Description, error) {
	owner, id, d, err := s.findConn(r, f)
	if owner != nil || id == 0 {
		return d, err
	}
	stored := s.cfg.Evidence.Describe(f.search(), nodeapi.ConnID(id))
	switch {
	case len(stored) == 0:
		return d, err
	case slices.ContainsFunc(stored, func(other nodeapi.Description) bool { return other.String() != stored[0].String() }):
		return d, nodeapi.Errorf(http.StatusConflict, "several pods had a connection with ID %s: name the pod", nodeapi.ConnID(id))
	}
	return stored[0], nil
}

func (s *Server) disconnect(r *http.Request, f *filter) (nodeapi.Description, error) {
	owner, id, d, err := s.findConn(r, f)
	if err != nil {
		return d, err
	}
	stopped := make(chan error, 1)
	order := &pod.Break{ID: id, Finished: func(err error) { stopped <- err }}
	if err := owner.Update(r.Context(), func(*pod.Pod) pod.Input { return order }); err != nil {
		return d, err
	}
	if !order.IsAccepted {
		return d, nodeapi.Errorf(http.StatusConflict, "connection %s is not established", nodeapi.ConnID(id))
	}
	select {
	case err = <-stopped:
	case <-owner.Done():
		err = errors.New("the pod has gone, or the agent is stopping")
	case <-r.Context().Done():
		return d, r.Context().Err()
	}
	if err != nil {
		return d, nodeapi.Errorf(http.StatusConflict, "connection %s is NOT STOPPED, and its QP may still carry data: %v", nodeapi.ConnID(id), err)
	}
	err = owner.Inspect(r.Context(), func(core *pod.Pod) { d, _ = core.Describe(id) })
	return d, err
}
