package api

import (
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// counterSeries are the metrics of one port's counters.
type counterSeries struct{ bytes, packets, errors, congestion *prometheus.Desc }

func newCounterSeries(prefix, whose string, labels ...string) counterSeries {
	with := func(last string) []string { return append(slices.Clone(labels), last) }
	return counterSeries{
		bytes:      describe(prefix+"traffic_bytes_total", "RDMA bytes "+whose, with("direction")...),
		packets:    describe(prefix+"traffic_packets_total", "RDMA packets "+whose, with("direction")...),
		errors:     describe(prefix+"transport_errors_total", "Retransmissions, sequence errors and RNR NAKs "+whose, with("type")...),
		congestion: describe(prefix+"congestion_total", "ECN marks and congestion notices "+whose, with("type")...),
	}
}

// collect has a series for each counter that the driver has, even at zero.
func (s *counterSeries) collect(out chan<- prometheus.Metric, counts nodeapi.Counts, labels ...string) {
	emit := func(d *prometheus.Desc, counter nodeapi.Counter, last string) {
		if n, has := counts[counter]; has {
			out <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(n), append(slices.Clone(labels), last)...)
		}
	}
	emit(s.bytes, nodeapi.SentBytes, "sent")
	emit(s.bytes, nodeapi.ReceivedBytes, "received")
	emit(s.packets, nodeapi.SentPackets, "sent")
	emit(s.packets, nodeapi.ReceivedPackets, "received")
	for _, counter := range nodeapi.ErrorCounters {
		emit(s.errors, counter, string(counter))
	}
	for _, counter := range nodeapi.CongestionCounters {
		emit(s.congestion, counter, string(counter))
	}
}

// interfaceName is a namespace, a pod, an interface and a device.
type interfaceName [4]string

// trafficSeries gathers one scrape's readings.
type trafficSeries struct {
	byInterface map[interfaceName]nodeapi.Traffic
	shared      sharedDevices
}

func newTrafficSeries() *trafficSeries {
	return &trafficSeries{byInterface: map[interfaceName]nodeapi.Traffic{}}
}

// add lets a pod take the place of the one that it replaces, which Prometheus sees as a counter's reset.
func (t *trafficSeries) add(pod podName, readings []datapath.Reading) {
	for _, r := range readings {
		t.byInterface[interfaceName{pod[0], pod[1], text.Safe(r.Interface), text.Safe(r.RDMADevice)}] = r.Traffic
	}
	t.shared.add(readings)
}

func (t *trafficSeries) collect(out chan<- prometheus.Metric) {
	labels := []string{"namespace", "pod", "interface", "device"}
	ofPods := newCounterSeries("", "of an interface that has its device to itself.", labels...)
	isShared := describe("traffic_shared", "1 for an interface whose device is shared, and whose traffic is therefore counted only for the device.", labels...)
	hasDEVX := describe("traffic_devx", "1 for an interface on which the errors of QPs that are made through DEVX may not be counted.", labels...)
	for name, traffic := range t.byInterface {
		ofPods.collect(out, traffic.Counts, name[:]...)
		if traffic.Shared {
			out <- prometheus.MustNewConstMetric(isShared, prometheus.GaugeValue, 1, name[:]...)
		}
		if traffic.DEVX {
			out <- prometheus.MustNewConstMetric(hasDEVX, prometheus.GaugeValue, 1, name[:]...)
		}
	}
	ofDevices := newCounterSeries("shared_device_", "of a device that pods share, the node's own included.", "device", "port")
	for _, traffic := range t.shared {
		ofDevices.collect(out, traffic.Counts, text.Safe(traffic.RDMADevice), strconv.Itoa(int(traffic.Port)))
	}
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("rdma_cm_"+name, help, labels, nil)
}
