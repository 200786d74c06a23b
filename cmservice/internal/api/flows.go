package api

import (
	"net/http"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// flowFilter is a request's query for flows.
type flowFilter struct {
	*filter
	since time.Time
	// deniedOnly keeps the counts of lost QPs too, since those may have been denied.
	deniedOnly, withLabels, isWatch bool
}

func parseFlowFilter(r *http.Request) (*flowFilter, error) {
	q := r.URL.Query()
	f := &flowFilter{deniedOnly: q.Get("denied") == "true", withLabels: q.Get("labels") == "true", isWatch: q.Get("watch") == "true"}
	var err error
	f.filter, err = parseFilter(r)
	if err == nil {
		f.since, err = parseSince(q.Get("since"), time.Now())
	}
	if err == nil && f.isWatch {
		err = checkNoBody(r)
	}
	return f, err
}

func (f *flowFilter) hasFlow(flow *nodeapi.Flow) bool {
	switch {
	case flow.Last.Before(f.since), f.deniedOnly && flow.Verdict == nodeapi.Allowed:
		return false
	case flow.Verdict == nodeapi.Lost:
		return true
	}
	return f.hasPKey(flow.PKey) && f.hasPeer(nodeapi.AddressIn(flow.Peer))
}

// present makes a flow what the asker is to see.
func (f *flowFilter) present(flow *nodeapi.Flow) {
	if flow.ServiceID != 0 {
		flow.Service = flow.ServiceID.String()
	}
	if !f.withLabels {
		flow.Labels = nil
	}
	if f.only != nil {
		flow.PeerPod = nodeapi.PeerPodFor(flow.Identity, flow.PeerPod)
	}
}

// eachPodsFlows never lets a pod's own request look at another pod's, or at an earlier pod of its name.
func (s *Server) eachPodsFlows(r *http.Request, f *flowFilter, visit func([]nodeapi.Flow) error) error {
	if f.only != nil {
		var own []nodeapi.Flow
		if f.hasPod(f.only) {
			inTurn(r, func() { own = f.only.Flows().List(f.hasFlow) })
		}
		return visit(own)
	}
	if unchecked := s.cfg.Node.Unchecked(); unchecked.QPs > 0 && f.hasFlow(&unchecked) {
		if err := visit([]nodeapi.Flow{unchecked}); err != nil {
			return err
		}
	}
	return s.cfg.Flows.Each(flows.Search{HasPod: f.hasName, HasFlow: f.hasFlow, Since: f.since}, visit)
}

// sendFlows fails if the reader has gone.
func (s *Server) sendFlows(r *http.Request, f *flowFilter, out *array[nodeapi.Flow], isNews func(*nodeapi.Flow) bool) error {
	return s.eachPodsFlows(r, f, func(ofPod []nodeapi.Flow) error {
		for batch := range slices.Chunk(ofPod, batchSize) {
			inTurn(r, func() {
				for i := range batch {
					if flow := &batch[i]; isNews(flow) {
						f.present(flow)
						out.add(flow)
					}
				}
			})
			if err := out.send(); err != nil {
				return err
			}
		}
		return r.Context().Err()
	})
}

func (s *Server) serveFlows(w http.ResponseWriter, r *http.Request) {
	f, err := parseFlowFilter(r)
	if err != nil {
		writeError(w, err)
		return
	}
	out := beginArray[nodeapi.Flow](w)
	if f.isWatch {
		s.watchFlows(r, f, out)
	} else if s.sendFlows(r, f, out, func(*nodeapi.Flow) bool { return true }) == nil {
		out.end()
	}
}

// watchFlows sends a flow again whenever it has more QPs. It ends without the closing bracket, as other watches do.
func (s *Server) watchFlows(r *http.Request, f *flowFilter, out *array[nodeapi.Flow]) {
	var news nodeapi.FlowNews
	for {
		began := time.Now()
		if s.sendFlows(r, f, out, news.IsNews) != nil || out.send() != nil || !retry.Sleep(r.Context(), watchInterval) {
			return
		}
		if horizon := began.Add(-nodeapi.FlowDelay); horizon.After(f.since) {
			f.since = horizon
			news.Forget(horizon)
		}
	}
}
