package api

import (
	"cmp"
	"net/http"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// nodeRoutes are on the node socket alone.
func (s *Server) nodeRoutes(mux *http.ServeMux) {
	const attachment = " /v1/attachments/{container}/{interface}"
	node := s.cfg.Node
	mux.Handle("PUT"+attachment, answer(s.putAttachment))
	mux.Handle("GET"+attachment, answer(s.getAttachment))
	mux.Handle("DELETE"+attachment, answer(func(r *http.Request) (struct{}, error) { return struct{}{}, node.Detach(keyOf(r)) }))
	mux.Handle("PUT /v1/quarantine", filtered(s.setQuarantine))
	mux.Handle("DELETE /v1/quarantine", filtered(s.setQuarantine))
	mux.Handle("GET /v1/devices", answer(s.listDevices))
	mux.Handle("GET /v1/status", answer(func(*http.Request) (nodeapi.Status, error) { return node.Status(), nil }))
	mux.Handle("GET /v1/storage", answer(func(*http.Request) (nodeapi.Storage, error) { return node.Storage(), nil }))
	s.cfg.MoreRoutes(mux)
}

func keyOf(r *http.Request) record.Key {
	return record.Key{ContainerID: r.PathValue("container"), IfName: r.PathValue("interface")}
}

func (s *Server) putAttachment(r *http.Request) (nodeapi.Scope, error) {
	at, err := nodeapi.ReadBody[record.Attachment](r, "the attachment")
	if err != nil {
		return nodeapi.Scope{}, err
	}
	at.Key, at.PKey = keyOf(r), cmp.Or(at.PKey, mad.DefaultPKey)
	return s.cfg.Node.Attach(r.Context(), &at)
}

func (s *Server) getAttachment(r *http.Request) (view nodeapi.Scope, err error) {
	found := false
	p := s.cfg.Node.PodOf(keyOf(r))
	if p != nil {
		_ = p.Inspect(r.Context(), func(core *pod.Pod) { view, found = core.Scope(pod.PortOf(keyOf(r))) }) // a pod that has gone serves nothing
	}
	if !found {
		return view, nodeapi.Errorf(http.StatusNotFound, "the agent does not serve this attachment")
	}
	if r.URL.Query().Get("serviceLevel") == "true" {
		view.ServiceLevel = p.ServiceLevel(r.Context(), view.Interface)
	}
	return view, nil
}

func (s *Server) listDevices(r *http.Request) ([]string, error) {
	if s.cfg.Devices == nil {
		return nil, nodeapi.Errorf(http.StatusNotImplemented, "the agent does not know the kubelet; start it with --kubelet-dir")
	}
	q := r.URL.Query()
	return s.cfg.Devices(r.Context(), q.Get("namespace"), q.Get("pod"), q.Get("resource"))
}
