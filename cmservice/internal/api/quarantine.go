package api

import (
	"net/http"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// setQuarantine begins one for PUT, and ends it for DELETE. Only the node socket has it, so no pod can.
func (s *Server) setQuarantine(r *http.Request, f *filter) (nodeapi.Quarantine, error) {
	if f.pod == "" {
		return nodeapi.Quarantine{}, nodeapi.Errorf(http.StatusBadRequest, "name the pod")
	}
	var named []nodeapi.Identity
	for _, p := range s.podsIn(f) {
		if !slices.Contains(named, p.Identity()) {
			named = append(named, p.Identity())
		}
	}
	switch len(named) {
	case 0:
		return nodeapi.Quarantine{}, nodeapi.Errorf(http.StatusNotFound, "this node's agent serves no pod %q; pods lists those that it does", f.pod)
	case 1:
		return s.cfg.Node.SetQuarantine(r.Context(), named[0], r.Method == http.MethodPut)
	default:
		return nodeapi.Quarantine{}, nodeapi.Errorf(http.StatusConflict, "%d pods have the name %q: give the namespace too, "+
			"or wait until the one that is being deleted has gone", len(named), f.pod)
	}
}
