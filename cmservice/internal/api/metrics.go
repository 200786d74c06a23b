package api

import (
	"context"
	"errors"
	"maps"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// detail says which series a scrape gets.
type detail uint8

const (
	// nodeOnly names no pod, and has no traffic of a device that pods share.
	nodeOnly detail = iota
	withPods
)

func (s *Server) metricsHandler(d detail) http.Handler {
	const maxScrapes = 8
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{&s.cfg, d},
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes})
}

func (s *Server) probeRoutes(mux *http.ServeMux, d detail) {
	mux.Handle("GET /healthz", probe(s.cfg.Node.CheckAlive, d))
	mux.Handle("GET /readyz", probe(s.cfg.Node.CheckReady, d))
}

func probe(check func() error, d detail) http.Handler {
	return answer(func(*http.Request) (string, error) {
		err := check()
		if err == nil {
			return "ok", nil
		}
		reason := err.Error()
		if ofPod, ok := errors.AsType[*PodError](err); ok && d == nodeOnly {
			reason = ofPod.Summary + "; rdma-cm-plugin doctor on the node says more"
		}
		return "", nodeapi.Errorf(http.StatusServiceUnavailable, "%s", reason)
	})
}

// PodError is why a probe fails, if that concerns one pod. The TCP port shows only the summary, which names none.
type PodError struct{ Summary, Detail string }

func (e *PodError) Error() string { return e.Summary + ": " + e.Detail }

// collector's labels are bounded: a pod's name, and fixed lists.
type collector struct {
	cfg    *Config
	detail detail
}

func (collector) Describe(chan<- *prometheus.Desc) {}

// podName is a namespace and a name. A pod that is being replaced shares it with its successor for a while.
type podName [2]string

// podReport is what a pod adds to a scrape.
type podReport struct {
	metrics  pod.Metrics
	readings []datapath.Reading
}

func (c collector) ask(ctx context.Context, p Pod) (report podReport) {
	// This goes first, since it can add to the pod's failures.
	if c.detail == withPods {
		report.readings = p.DataPath().Traffic(ctx)
	}
	_ = p.Inspect(ctx, func(core *pod.Pod) { report.metrics = core.Metrics() }) // a pod that has gone has no scope
	return report
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	var all pod.Metrics
	byName := map[podName]*pod.Metrics{}
	flowTotals := map[podName]map[nodeapi.Verdict]uint64{}
	traffic := newTrafficSeries()
	answers, late := gather(context.Background(), c.cfg.Node.Pods(), c.ask)
	for _, answer := range answers {
		p, m := answer.pod, answer.value.metrics
		if m.Scopes == 0 {
			continue
		}
		name := podName{text.Safe(p.Identity().Namespace), text.Safe(p.Identity().Pod)}
		if byName[name] == nil {
			byName[name] = &pod.Metrics{}
			// An alert sees no rise in a series that begins at 1.
			flowTotals[name] = map[nodeapi.Verdict]uint64{nodeapi.WouldDeny: 0, nodeapi.Lost: 0}
		}
		for verdict, n := range p.Flows().Totals() {
			flowTotals[name][verdict] += n
		}
		byName[name].Add(&m)
		all.Add(&m)
		traffic.add(name, answer.value.readings)
	}
	c.collectNode(out, &all, len(late))
	if c.detail == nodeOnly {
		return
	}
	traffic.collect(out)
	series := newPodSeries()
	for name, m := range byName {
		series.collect(out, name, m)
		for verdict, n := range flowTotals[name] {
			out <- prometheus.MustNewConstMetric(series.flows, prometheus.CounterValue, float64(n), append(name[:], string(verdict))...)
		}
	}
}

func (c collector) collectNode(out chan<- prometheus.Metric, all *pod.Metrics, late int) {
	status := c.cfg.Node.Status()
	gauge := func(name, help string, v int) {
		out <- prometheus.MustNewConstMetric(describe(name, help), prometheus.GaugeValue, float64(v))
	}
	gauge("pods", "Pods served.", status.Pods)
	gauge("pods_late", "Pods that this scrape lacks, since they are stuck or still being restored.", late)
	gauge("scopes_unserved", "Attachments that have a record and are not served.", len(status.Unserved))
	gauge("scopes_down", "Attachments whose link is down or gone.", all.Down)
	gauge("scopes_agents_only", "Attachments that can use neither the standard CM class nor the kernel's CM.", all.AgentsOnly)
	gauge("scopes_without_rdma", "Attachments of a PCI function that has no RDMA device.", all.WithoutRDMA)
	gauge("scopes_audited", "Attachments to which a policy in audit mode applies.", all.Audited)
	gauge("node_agents_only", "1 while new attachments would reach only peers that have an agent.", min(len(status.AgentsOnly), 1))
	gauge("node_endpoints", "Endpoints on the node.", status.Endpoints)
	gauge("node_endpoints_limit", "The setting max-endpoints.", c.cfg.MaxEndpoints)
	gauge("node_memory_bytes", "The agent's estimate of what its pods hold.", int(status.MemoryBytes))
	gauge("node_memory_limit_bytes", "The setting max-memory.", c.cfg.MaxMemory)
	gauge("journal_bytes", "Size of the journals.", int(status.JournalBytes))
	gauge("journal_failing", "1 while a journal cannot be written.", min(len(status.JournalError), 1))
	gauge("policy_failing", "1 while the policy file cannot be read.", min(len(status.PolicyError), 1))
	gauge("gate_failing", "1 while a pod that policy restricts has no gate, though its network demands one.", min(len(status.GateError), 1))
	gauge("scopes_awaiting_policy", "Attachments that are closed until the controller has sent their policy by label.", status.AwaitingPolicy)
	gauge("audit_failing", "1 while the audit log cannot be written.", min(len(status.AuditError), 1))
	auditLost := describe("audit_lost_total", "Lines that the audit log lacks.")
	out <- prometheus.MustNewConstMetric(auditLost, prometheus.CounterValue, float64(status.AuditLost))
	tunnelled := describe("node_tunnelled_messages_total", "CM messages sent in plain UDP, and not through QP 1.")
	out <- prometheus.MustNewConstMetric(tunnelled, prometheus.CounterValue, float64(status.Tunnelled))
}

// podSeries are the metrics that each pod has.
type podSeries struct {
	messages, drops, retries, duplicates, endpoints, kernel, established, groups, setups, failures, flows *prometheus.Desc
}

func newPodSeries() *podSeries {
	return &podSeries{
		messages:    describe("messages_total", "CM messages.", "namespace", "pod", "direction", "type"),
		drops:       describe("drops_total", "Messages dropped and requests turned away.", "namespace", "pod", "reason"),
		retries:     describe("retries_total", "Messages sent again.", "namespace", "pod"),
		duplicates:  describe("duplicates_total", "Messages received again.", "namespace", "pod"),
		endpoints:   describe("endpoints", "Endpoints by state.", "namespace", "pod", "state"),
		kernel:      describe("kernel_endpoints", "Endpoints that the kernel's CM carries.", "namespace", "pod"),
		established: describe("connections_total", "Connections established, by the CM that carries them.", "namespace", "pod", "cm"),
		groups:      describe("multicast_joins", "Multicast groups joined.", "namespace", "pod"),
		failures:    describe("failures_total", "Entries of why, by cause.", "namespace", "pod", "reason"),
		flows:       describe("flow_qps_total", "QPs of flows, by verdict.", "namespace", "pod", "verdict"),
		setups:      describe("setup_seconds", "Time from the first message to established.", "namespace", "pod"),
	}
}

func (s *podSeries) collect(out chan<- prometheus.Metric, name podName, m *pod.Metrics) {
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	// Most series of most pods stay at zero, and are left out.
	emit := func(d *prometheus.Desc, kind prometheus.ValueType, v uint64, labels ...string) {
		if v > 0 || len(labels) == 0 {
			out <- prometheus.MustNewConstMetric(d, kind, float64(v), append(name[:], labels...)...)
		}
	}
	for k := range cep.Kind(cep.NumKinds) {
		emit(s.messages, counter, m.Counters.Sent[k], "sent", k.String())
		emit(s.messages, counter, m.Counters.Received[k], "received", k.String())
	}
	for r := range cep.DropReason(cep.NumDropReasons) {
		emit(s.drops, counter, m.Counters.Drops[r], r.String())
	}
	for state, n := range m.Census {
		emit(s.endpoints, gauge, uint64(n), cm.State(state).String())
	}
	// An alert sees no rise in a series that begins at 1.
	failures := map[nodeapi.Cause]uint64{nodeapi.CauseDenied: 0, nodeapi.CauseNoAnswer: 0, nodeapi.CauseNotStopped: 0}
	maps.Copy(failures, m.Failures)
	for cause, n := range failures {
		out <- prometheus.MustNewConstMetric(s.failures, counter, float64(n), append(name[:], string(cause))...)
	}
	emit(s.retries, counter, m.Counters.Retries)
	emit(s.duplicates, counter, m.Counters.Duplicates)
	emit(s.kernel, gauge, uint64(m.KernelEndpoints))
	emit(s.groups, gauge, uint64(m.Groups))
	buckets, count := map[float64]uint64{}, uint64(0)
	for i, n := range m.Setups.Buckets {
		count += n
		if i < len(history.SetupBounds) {
			buckets[history.SetupBounds[i].Seconds()] = count
		}
	}
	emit(s.established, counter, count-m.KernelSetups, string(nodeapi.CEP))
	emit(s.established, counter, m.KernelSetups, string(nodeapi.Kernel))
	out <- prometheus.MustNewConstHistogram(s.setups, count, m.Setups.Sum.Seconds(), buckets, name[:]...)
}
