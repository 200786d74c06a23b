package cmservice

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

var setupBounds = [...]time.Duration{100 * time.Microsecond, 300 * time.Microsecond, time.Millisecond, 3 * time.Millisecond,
	10 * time.Millisecond, 30 * time.Millisecond, 100 * time.Millisecond, 300 * time.Millisecond, time.Second, 10 * time.Second}

type histogram struct {
	// The last bucket has what is over every bound.
	buckets [len(setupBounds) + 1]uint64
	sum     time.Duration
}

func (h *histogram) observe(d time.Duration) {
	i, _ := slices.BinarySearch(setupBounds[:], d)
	h.buckets[i]++
	h.sum += d
}

func (h *histogram) add(other *histogram) {
	for i, n := range other.buckets {
		h.buckets[i] += n
	}
	h.sum += other.sum
}

// podMetrics are by name, since a pod that is being replaced shares its name
// with its successor for a while.
type podMetrics struct {
	counters cep.Counters
	census   [cm.NumStates]int
	setups   histogram
	// The kernel's CM carries these of the endpoints, and has made these of the set-ups.
	kernelEndpoints int
	kernelSetups    uint64
	groups          int
}

// collector's labels are bounded: a pod's name, and fixed lists.
type collector struct{ *agent }

func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	var status nodeapi.Status
	var down, agentsOnly, fallbacks int
	pods := map[[2]string]*podMetrics{}
	if c.do(func() error {
		status = c.status()
		for _, p := range c.podsIn(&filter{}) {
			labels := [2]string{text.Safe(p.identity.Namespace), text.Safe(p.identity.Pod)}
			m := cmp.Or(pods[labels], &podMetrics{})
			pods[labels] = m
			m.setups.add(&p.history.setups)
			m.kernelEndpoints += p.kernel.bridge.Connections()
			m.kernelSetups += p.history.kernelSetups
			m.groups += len(p.ids.Memberships())
			for state, n := range p.cm.Census() {
				m.census[state] += n
			}
			for _, s := range p.scopes {
				if m.counters.Add(p.cm.Counters(s.id)); s.link == nil || !s.link.Up {
					down++
				}
				if s.reach() == nodeapi.NoCM {
					agentsOnly++
				}
				if s.fallback() != "" {
					fallbacks++
				}
			}
		}
		return nil
	}) != nil {
		return
	}
	describe := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("rdma_cm_"+name, help, labels, nil)
	}
	gauge := func(name, help string, v int) {
		out <- prometheus.MustNewConstMetric(describe(name, help), prometheus.GaugeValue, float64(v))
	}
	gauge("pods", "Pods served.", status.Pods)
	gauge("scopes_down", "Attachments whose link is down or gone.", down)
	gauge("scopes_agents_only", "Attachments that can use neither the standard CM class nor the kernel's CM.", agentsOnly)
	gauge("scopes_without_rdma", "Attachments of a PCI function that has no RDMA device.", fallbacks)
	gauge("node_agents_only", "1 while new attachments would reach only peers that have an agent.", min(len(c.cfg.whyAgentsOnly()), 1))
	gauge("node_endpoints", "Endpoints on the node.", status.Endpoints)
	gauge("node_endpoints_limit", "The setting max-endpoints.", c.cfg.maxEndpoints)
	gauge("journal_bytes", "Size of the journal.", int(status.JournalBytes))
	gauge("journal_failing", "1 while the journal cannot be written.", min(len(status.JournalError), 1))
	gauge("policy_failing", "1 while the policy file cannot be read.", min(len(status.PolicyError), 1))

	var (
		messages    = describe("messages_total", "CM messages.", "namespace", "pod", "direction", "type")
		drops       = describe("drops_total", "Messages dropped and requests turned away.", "namespace", "pod", "reason")
		retries     = describe("retries_total", "Messages sent again.", "namespace", "pod")
		repeats     = describe("duplicates_total", "Messages received again.", "namespace", "pod")
		endpoints   = describe("endpoints", "Endpoints by state.", "namespace", "pod", "state")
		kernel      = describe("kernel_endpoints", "Endpoints that the kernel's CM carries.", "namespace", "pod")
		established = describe("connections_total", "Connections established, by the CM that carries them.", "namespace", "pod", "cm")
		groups      = describe("multicast_joins", "Multicast groups joined.", "namespace", "pod")
		setups      = describe("setup_seconds", "Time from the first message to established.", "namespace", "pod")
	)
	for pod, m := range pods {
		// Most series of most pods stay at zero, and are left out.
		emit := func(d *prometheus.Desc, kind prometheus.ValueType, v uint64, labels ...string) {
			if v > 0 || len(labels) == 0 {
				out <- prometheus.MustNewConstMetric(d, kind, float64(v), append(pod[:], labels...)...)
			}
		}
		for k := range cep.Kind(cep.NumKinds) {
			emit(messages, prometheus.CounterValue, m.counters.Sent[k], "sent", k.String())
			emit(messages, prometheus.CounterValue, m.counters.Received[k], "received", k.String())
		}
		for r := range cep.DropReason(cep.NumDropReasons) {
			emit(drops, prometheus.CounterValue, m.counters.Drops[r], r.String())
		}
		for state, n := range m.census {
			emit(endpoints, prometheus.GaugeValue, uint64(n), cm.State(state).String())
		}
		emit(retries, prometheus.CounterValue, m.counters.Retries)
		emit(repeats, prometheus.CounterValue, m.counters.Duplicates)
		buckets, count := map[float64]uint64{}, uint64(0)
		for i, n := range m.setups.buckets {
			if count += n; i < len(setupBounds) {
				buckets[setupBounds[i].Seconds()] = count
			}
		}
		emit(kernel, prometheus.GaugeValue, uint64(m.kernelEndpoints))
		emit(groups, prometheus.GaugeValue, uint64(m.groups))
		emit(established, prometheus.CounterValue, count-m.kernelSetups, string(nodeapi.CEP))
		emit(established, prometheus.CounterValue, m.kernelSetups, string(nodeapi.Kernel))
		out <- prometheus.MustNewConstHistogram(setups, count, m.setups.sum.Seconds(), buckets, pod[:]...)
	}
}

func (a *agent) monitoringRoutes(mux *http.ServeMux) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{a}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	// Healthy means that the loop turns. An agent without a journal is not
	// ready, so that a rolling update stops before it loses connections.
	mux.Handle("GET /healthz", onLoop(a, func(*http.Request, *filter) (string, error) { return "ok", nil }))
	mux.Handle("GET /readyz", onLoop(a, func(*http.Request, *filter) (string, error) {
		if err := a.journal.Err(); err != nil {
			return "", failure(http.StatusServiceUnavailable, "the journal cannot be written: %v", err)
		}
		return "ok", nil
	}))
}
