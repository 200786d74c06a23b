package api

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

func parseInterval(interval string) (time.Duration, error) {
	if interval == "" {
		return time.Second, nil
	}
	d, err := time.ParseDuration(interval)
	if err != nil || d < nodeapi.LeastInterval || d > nodeapi.MostInterval {
		return 0, nodeapi.Errorf(http.StatusBadRequest, "interval is %q: the allowed range is %v to %v", interval, nodeapi.LeastInterval, nodeapi.MostInterval)
	}
	return d, nil
}

// podSample is what a pod has counted at one moment.
type podSample struct {
	at                    time.Time
	connections, failures uint64
	readings              []datapath.Reading
}

type sample struct {
	pods map[Pod]podSample
	// shared is empty unless the operator has asked about every pod.
	shared sharedDevices
}

func (s *Server) takeSample(r *http.Request, f *filter) sample {
	taken := sample{pods: map[Pod]podSample{}}
	for _, p := range s.podsIn(f) {
		var m pod.Metrics
		var scopes []pod.ScopeCounters
		err := p.Inspect(r.Context(), func(core *pod.Pod) { m, scopes = core.Metrics(), core.Counters(pod.Operator) })
		scopes = slices.DeleteFunc(scopes, func(scope pod.ScopeCounters) bool { return !f.hasPKey(scope.PKey) })
		if err != nil || len(scopes) == 0 {
			continue
		}
		now := podSample{at: time.Now()}
		now.readings = slices.DeleteFunc(p.DataPath().Traffic(r.Context()), func(reading datapath.Reading) bool {
			return !slices.ContainsFunc(scopes, func(scope pod.ScopeCounters) bool { return scope.Interface == reading.Interface })
		})
		for _, n := range m.Setups.Buckets {
			now.connections += n
		}
		for cause, n := range m.Failures {
			// These rise with each look, and the errors themselves have a column.
			if cause != nodeapi.CauseTransportErrors && cause != nodeapi.CauseSlowReceiver {
				now.failures += n
			}
		}
		taken.pods[p] = now
		if *f == (filter{}) {
			taken.shared.add(now.readings)
		}
	}
	return taken
}

// addTraffic goes by the times that the device was read.
func addTraffic(rate *nodeapi.Rate, before, after *nodeapi.Traffic) {
	seconds := after.Read.Sub(before.Read).Seconds()
	if len(before.Counts) == 0 || seconds <= 0 {
		return
	}
	risen := after.Counts.Since(before.Counts)
	rate.Counted = true
	rate.ErrorsUnknown = rate.ErrorsUnknown || !risen.HasAny(nodeapi.ErrorCounters)
	rate.DEVX = rate.DEVX || after.DEVX
	rate.SentBytes += float64(risen[nodeapi.SentBytes]) / seconds
	rate.ReceivedBytes += float64(risen[nodeapi.ReceivedBytes]) / seconds
	rate.Errors += float64(risen.Sum(nodeapi.ErrorCounters)) / seconds
}

func rateOf(id nodeapi.Identity, before, after *podSample) nodeapi.Rate {
	seconds := after.at.Sub(before.at).Seconds()
	rate := nodeapi.Rate{Identity: id, Connections: float64(after.connections-before.connections) / seconds,
		Failures: float64(after.failures-before.failures) / seconds}
	for _, now := range after.readings {
		rate.Shared = rate.Shared || now.Shared
		for _, then := range before.readings {
			if then.Meter == now.Meter {
				addTraffic(&rate, &then.Traffic, &now.Traffic)
			}
		}
	}
	return rate
}

// ratesBetween has the busiest first. It leaves out a pod that came or went meanwhile.
func ratesBetween(before, after sample) []nodeapi.Rate {
	all := []nodeapi.Rate{}
	for p, now := range after.pods {
		if then, found := before.pods[p]; found {
			all = append(all, rateOf(p.Identity(), &then, &now))
		}
	}
	for _, now := range after.shared {
		for _, then := range before.shared {
			if then.RDMADevice == now.RDMADevice && then.Port == now.Port {
				rate := nodeapi.Rate{RDMADevice: now.RDMADevice}
				addTraffic(&rate, &then, &now)
				all = append(all, rate)
			}
		}
	}
	slices.SortFunc(all, func(a, b nodeapi.Rate) int {
		return cmp.Or(cmp.Compare(b.SentBytes+b.ReceivedBytes, a.SentBytes+a.ReceivedBytes), cmp.Compare(a.String(), b.String()))
	})
	return all
}

func (s *Server) serveTop(w http.ResponseWriter, r *http.Request) {
	interval, err := parseInterval(r.URL.Query().Get("interval"))
	if err != nil {
		writeError(w, err)
		return
	}
	f, err := parseFilter(r)
	if err == nil {
		err = s.checkAllMoving(f)
	}
	if err != nil {
		writeError(w, err)
		return
	}
	var before sample
	inTurn(r, func() { before = s.takeSample(r, f) })
	if retry.Sleep(r.Context(), interval) {
		answer(func(r *http.Request) ([]nodeapi.Rate, error) {
			return ratesBetween(before, s.takeSample(r, f)), r.Context().Err()
		})(w, r)
	}
}
