package api

import (
	"net/http"
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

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

// sharedDevices reads each once, however many pods it has.
type sharedDevices []nodeapi.Traffic

func (s *sharedDevices) add(readings []datapath.Reading) {
	for _, r := range readings {
		isSame := func(known nodeapi.Traffic) bool { return known.RDMADevice == r.RDMADevice && known.Port == r.Port }
		if r.ReadShared != nil && !slices.ContainsFunc(*s, isSame) {
			*s = append(*s, r.ReadShared())
		}
	}
}

// listStats ends with the node's totals if nothing narrows it. DELETE clears what it returns, for the same viewer.
func (s *Server) listStats(r *http.Request, f *filter) ([]nodeapi.Stats, error) {
	all, clearing, withTotals := []nodeapi.Stats{}, r.Method == http.MethodDelete, *f == filter{}
	viewer := pod.Operator
	if f.only != nil {
		viewer = pod.Tenant
	}
	var total cep.Counters
	var shared sharedDevices
	for _, p := range s.podsIn(f) {
		readings := p.DataPath().Traffic(r.Context())
		var scopes []pod.ScopeCounters
		_ = p.Update(r.Context(), func(core *pod.Pod) pod.Input { // a pod that has gone is in the node's own counters
			scopes = core.Counters(viewer)
			total.Add(new(core.Total()))
			if !clearing {
				return nil
			}
			return pod.ClearCounters{Viewer: viewer, Match: f.hasPKey, Totals: withTotals}
		})
		for _, scope := range scopes {
			if f.hasPKey(scope.PKey) {
				v := statsOf(&scope.Counters)
				v.Identity, v.Interface, v.PKey = p.Identity(), scope.Interface, scope.PKey
				v.Traffic = trafficOf(readings, scope.Interface, viewer, clearing)
				all = append(all, v)
			}
		}
		if withTotals {
			shared.add(readings)
		}
	}
	if withTotals {
		total.Add(new(s.cfg.Node.Counters(clearing)))
		node := statsOf(&total)
		node.SharedDevices = shared
		all = append(all, node)
	}
	return all, r.Context().Err()
}

// trafficOf is nil for an interface without an RDMA device.
func trafficOf(readings []datapath.Reading, ifName string, viewer pod.Viewer, clearing bool) *nodeapi.Traffic {
	for _, r := range readings {
		if r.Interface == ifName {
			r.Counts = r.Meter.SinceCleared(r.Counts, viewer == pod.Tenant, clearing)
			return &r.Traffic
		}
	}
	return nil
}
