package api

import (
	"encoding"
	"net/http"
	"net/netip"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
)

// filter is a request's query, within what its socket may see.
type filter struct {
	// only is the pod that asks, if one does.
	only           Pod
	pod, namespace string
	pkey           mad.PKey
	state          *cm.State
	qpState        nodeapi.QPStateFilter
	peer           policy.Peers
}

func parseFilter(r *http.Request) (*filter, error) {
	q := r.URL.Query()
	f := &filter{pod: q.Get("pod"), namespace: q.Get("namespace")}
	if c := podConnOf(r); c != nil {
		f.only = c.pod
	}
	var state cm.State
	parsers := map[string]encoding.TextUnmarshaler{"pkey": &f.pkey, "state": &state, "peer": &f.peer}
	if r.Pattern == qpsRoute {
		parsers["state"] = &f.qpState
	} else if q.Get("state") != "" {
		f.state = &state
	}
	for name, into := range parsers {
		if v := q.Get(name); v != "" {
			if err := into.UnmarshalText([]byte(v)); err != nil {
				return nil, nodeapi.Errorf(http.StatusBadRequest, "%s: %v", name, err)
			}
		}
	}
	return f, nil
}

func (f *filter) hasPod(p Pod) bool {
	return (f.only == nil || f.only == p) && f.hasName(p.Identity())
}

func (f *filter) hasName(id nodeapi.Identity) bool {
	return (f.namespace == "" || f.namespace == id.Namespace) && (f.pod == "" || f.pod == id.Pod || f.pod == id.String())
}

// search is for the stored evidence that the filter may see.
func (f *filter) search() evidence.Search {
	search := evidence.Search{Match: f.hasName}
	if f.only != nil {
		search.Owner = f.only.EvidenceOwner()
	}
	return search
}

func (f *filter) hasPKey(pkey mad.PKey) bool {
	return f.pkey == 0 || f.pkey.Partition() == pkey.Partition()
}
func (f *filter) hasState(s cm.State) bool   { return f.state == nil || *f.state == s }
func (f *filter) hasPeer(ip netip.Addr) bool { return !f.peer.IsValid() || f.peer.Contains(ip) }

func (f *filter) hasConn(i *cm.Info) bool {
	return f.hasPKey(i.Primary.PKey) && f.hasState(i.State) && (f.hasPeer(i.Primary.RemoteGID.IP()) || f.hasPeer(i.Remote.Addr()))
}

// podsIn goes by names alone. A pod's own request never looks at another pod.
func (s *Server) podsIn(f *filter) []Pod {
	pods := []Pod{f.only}
	if f.only == nil {
		pods = s.cfg.Node.Pods()
	}
	return slices.DeleteFunc(pods, func(p Pod) bool { return !f.hasPod(p) })
}

// inspect lets read see each pod that has a scope within the filter. One that goes meanwhile is left out.
func (s *Server) inspect(r *http.Request, f *filter, read func(Pod, *pod.Pod)) error {
	for _, p := range s.podsIn(f) {
		_ = p.Inspect(r.Context(), func(core *pod.Pod) {
			if core.HasScope(f.hasPKey) {
				read(p, core)
			}
		})
	}
	return r.Context().Err()
}
