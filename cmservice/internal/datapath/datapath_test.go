package datapath

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func portWith(t *testing.T, files map[string]int) sysfs.RDMAPort {
	root := t.TempDir()
	for name, n := range files {
		if filepath.Dir(name) == "." {
			name = "hw_counters/" + name
		}
		harness.OK(t, atomicfile.Write(root+"/class/infiniband/dev/ports/1/"+name, []byte(strconv.Itoa(n)+"\n"), 0o644))
	}
	return sysfs.RDMAPort{FS: sysfs.FS(root), Device: "dev", Num: 1}
}

// The files are named as in each driver's table of statistics. The lab has rxe itself.
func TestDriversGiveTheSameNames(t *testing.T) {
	all := nodeapi.Counts{"sent_bytes": 400, "received_bytes": 800, "sent_packets": 3, "received_packets": 4, "retransmissions": 5, "retries_exceeded": 6,
		"sequence_errors": 7, "out_of_sequence": 8, "rnr_received": 9, "rnr_sent": 10, "congestion_marks": 11, "congestion_notices": 12}
	for driver, c := range map[string]struct {
		files map[string]int
		lacks []nodeapi.Counter
	}{
		"mlx5": {files: map[string]int{"counters/port_xmit_data": 100, "counters/port_rcv_data": 200, "counters/port_xmit_packets": 3, "counters/port_rcv_packets": 4,
			"local_ack_timeout_err": 2, "roce_adp_retrans": 3, "req_transport_retries_exceeded": 6, "packet_seq_err": 6, "implied_nak_seq_err": 1,
			"out_of_sequence": 8, "rnr_nak_retry_err": 9, "out_of_buffer": 10, "np_ecn_marked_roce_packets": 11, "rp_cnp_handled": 12, "duplicate_request": 99}},
		"mlx5 with older firmware": {lacks: []nodeapi.Counter{"retries_exceeded", "congestion_marks", "congestion_notices"},
			files: map[string]int{"counters/port_xmit_data": 100, "counters/port_rcv_data": 200, "counters/port_xmit_packets": 3, "counters/port_rcv_packets": 4,
				"local_ack_timeout_err": 5, "packet_seq_err": 7, "implied_nak_seq_err": 0, "out_of_sequence": 8, "rnr_nak_retry_err": 9, "out_of_buffer": 10}},
		"bnxt_re": {files: map[string]int{"tx_bytes": 400, "rx_bytes": 800, "tx_pkts": 3, "rx_pkts": 4, "counters/port_xmit_data": 99, "to_retransmits": 5,
			"max_retry_exceeded": 6, "seq_err_naks_rcvd": 4, "missing_resp": 3, "oos_drop_count": 8, "rnr_naks_rcvd": 9, "rx_out_of_buffer": 10,
			"rx_ecn_marked_pkts": 11, "rx_cnp_pkts": 12}},
		"irdma": {lacks: []nodeapi.Counter{"retries_exceeded"},
			files: map[string]int{"ip4OutOctets": 300, "ip6OutOctets": 100, "ip4InOctets": 0, "ip6InOctets": 800, "ip4OutPkts": 1, "ip6OutPkts": 2, "ip4InPkts": 4, "ip6InPkts": 0,
				"RTO": 5, "Nak Sequence Error": 5, "Nak Sequence Error Implied": 2, "Rcvd Out of order packets": 8, "RNR received": 9, "RNR sent": 10,
				"RxECNMrkd": 11, "cnpHandled": 12}},
	} {
		want := maps.Clone(all)
		for _, counter := range c.lacks {
			delete(want, counter)
		}
		harness.Equal(t, driver, harness.Must(readCounts(portWith(t, c.files)))(t), want)
	}
}

func TestCounterThatCannotBeReadIsNotZero(t *testing.T) {
	port := portWith(t, map[string]int{"local_ack_timeout_err": 5})
	harness.OK(t, atomicfile.Write(string(port.FS)+"/class/infiniband/dev/ports/1/counters/port_xmit_data", []byte("N/A (no PMA)\n"), 0o644))
	harness.Equal(t, "the counts", harness.Must(readCounts(port))(t), nodeapi.Counts{"retransmissions": 5})
}

func TestTallyCountsOnlyWhileAttached(t *testing.T) {
	tally, now := parseTally(nil), time.Now()
	for _, step := range []struct {
		what          string
		device        rdmadev.Index
		reading, want nodeapi.Counts
	}{
		{"an earlier pod's traffic", 1, nodeapi.Counts{"sent_bytes": 1000}, nodeapi.Counts{"sent_bytes": 0}},
		{"its own", 1, nodeapi.Counts{"sent_bytes": 1500}, nodeapi.Counts{"sent_bytes": 500}},
		{"another counter in its place", 1, nodeapi.Counts{"rnr_sent": 70}, nodeapi.Counts{"sent_bytes": 500, "rnr_sent": 0}},
		{"both", 1, nodeapi.Counts{"sent_bytes": 1600, "rnr_sent": 71}, nodeapi.Counts{"sent_bytes": 600, "rnr_sent": 1}},
		{"a reset", 1, nodeapi.Counts{"sent_bytes": 30}, nodeapi.Counts{"sent_bytes": 630, "rnr_sent": 1}},
		{"a new device", 2, nodeapi.Counts{"sent_bytes": 40}, nodeapi.Counts{"sent_bytes": 670, "rnr_sent": 1}},
	} {
		tally.add(step.device, step.reading, now)
		harness.Equal(t, "after "+step.what, tally.Total, step.want)
		path := t.TempDir() + "/tally"
		harness.OK(t, tally.save(path))
		tally = parseTally(harness.Must(os.ReadFile(path))(t))
	}
}

const tallyVersion1 = `{"version":1,"device":3,"last":{"sent_bytes":1500},"read":"2026-01-31T08:00:00Z","total":{"sent_bytes":500}}`

func TestTallyOfVersion1Opens(t *testing.T) {
	tally := parseTally([]byte(tallyVersion1))
	tally.add(3, nodeapi.Counts{"sent_bytes": 1501}, time.Now())
	harness.Equal(t, "the total", tally.Total, nodeapi.Counts{"sent_bytes": 501})
}

func FuzzTally(f *testing.F) {
	f.Add([]byte(tallyVersion1))
	f.Fuzz(func(t *testing.T, stored []byte) {
		tally := parseTally(stored)
		tally.add(1, nodeapi.Counts{"sent_bytes": 5}, time.Now())
		harness.Equal(t, "what is new in the same reading", tally.add(1, nodeapi.Counts{"sent_bytes": 5}, time.Now()), nodeapi.Counts{"sent_bytes": 0})
	})
}

func TestOnlyLossesAreFaults(t *testing.T) {
	harness.Equal(t, "a slow receiver and congestion", explainLoss("net1", nodeapi.Counts{"sent_bytes": 9, "rnr_received": 2, "congestion_marks": 3}, time.Second).Reason, "")
	harness.Contains(t, explainLoss("net1", nodeapi.Counts{"retransmissions": 2, "sequence_errors": 1}, time.Minute).Reason, "in the last 1m0s (retransmissions +2, sequence_errors +1)")
	for name, c := range map[string]struct {
		counts nodeapi.Counts
		want   nodeapi.Cause
	}{
		"what RNR NAKs explain":      {nodeapi.Counts{"rnr_received": 2, "retransmissions": 2, "sequence_errors": 1}, nodeapi.CauseSlowReceiver},
		"the same at the receiver":   {nodeapi.Counts{"rnr_sent": 2, "out_of_sequence": 2}, nodeapi.CauseSlowReceiver},
		"more than they explain":     {nodeapi.Counts{"rnr_received": 2, "retransmissions": 50}, nodeapi.CauseTransportErrors},
		"a packet that was given up": {nodeapi.Counts{"rnr_received": 2, "retries_exceeded": 1}, nodeapi.CauseTransportErrors},
	} {
		entry := explainLoss("net1", c.counts, time.Second)
		harness.Equal(t, name, entry.Cause, c.want)
		harness.Contains(t, entry.Reason, "rnr_", " +2")
	}
}

func TestFailedQPsAreGroupedByPeer(t *testing.T) {
	qps := []nodeapi.QP{{Remote: "192.0.2.1:1"}, {Remote: "LID 7"}, {Remote: "192.0.2.1:2"}}
	for i := range 20 {
		qps = append(qps, nodeapi.QP{Remote: fmt.Sprint("198.51.100.", i)})
	}
	var sizes []int
	for _, group := range groupByPeer(qps) {
		sizes = append(sizes, len(group))
	}
	harness.Equal(t, "the groups' sizes", sizes, []int{2, 1, 1, 1, 1, 1, 1, 15})
}
