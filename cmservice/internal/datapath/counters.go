package datapath

import (
	"errors"
	"io/fs"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// source is where one driver keeps a counter: the sum of some files, times a unit.
type source struct {
	// The driver has the counter if it has the first of the files.
	files []string
	unit  uint64
}

// hwCounters names files of the driver's own.
func hwCounters(names ...string) source {
	s := source{unit: 1}
	for _, name := range names {
		s.files = append(s.files, "hw_counters/"+name)
	}
	return s
}

// standard names a counter of InfiniBand's performance agent, which mlx5 has on RoCE too.
func standard(name string, unit uint64) source { return source{[]string{"counters/" + name}, unit} }

// The performance agent counts data in words of four bytes.
const word = 4

// sources are in the order rxe, bnxt_re, irdma, mlx5. The first that a port has counts.
var sources = map[nodeapi.Counter][]source{
	nodeapi.SentBytes:       {hwCounters("sent_bytes"), hwCounters("tx_bytes"), hwCounters("ip4OutOctets", "ip6OutOctets"), standard("port_xmit_data", word)},
	nodeapi.ReceivedBytes:   {hwCounters("rcvd_bytes"), hwCounters("rx_bytes"), hwCounters("ip4InOctets", "ip6InOctets"), standard("port_rcv_data", word)},
	nodeapi.SentPackets:     {hwCounters("sent_pkts"), hwCounters("tx_pkts"), hwCounters("ip4OutPkts", "ip6OutPkts"), standard("port_xmit_packets", 1)},
	nodeapi.ReceivedPackets: {hwCounters("rcvd_pkts"), hwCounters("rx_pkts"), hwCounters("ip4InPkts", "ip6InPkts"), standard("port_rcv_packets", 1)},

	// Newer kernels give bnxt_re's errors the names of mlx5's.
	nodeapi.Retransmissions: {hwCounters("completer_retry_err"), hwCounters("to_retransmits"), hwCounters("RTO"), hwCounters("local_ack_timeout_err", "roce_adp_retrans")},
	nodeapi.RetriesExceeded: {hwCounters("retry_exceeded_err"), hwCounters("max_retry_exceeded"), hwCounters("req_transport_retries_exceeded")},
	nodeapi.SequenceErrors: {hwCounters("rcvd_seq_err"), hwCounters("seq_err_naks_rcvd", "missing_resp"),
		hwCounters("Nak Sequence Error", "Nak Sequence Error Implied"), hwCounters("packet_seq_err", "implied_nak_seq_err")},
	nodeapi.OutOfSequence: {hwCounters("out_of_seq_request"), hwCounters("oos_drop_count"), hwCounters("Rcvd Out of order packets"), hwCounters("out_of_sequence")},
	nodeapi.RNRReceived:   {hwCounters("rcvd_rnr_err"), hwCounters("rnr_naks_rcvd"), hwCounters("RNR received"), hwCounters("rnr_nak_retry_err")},
	nodeapi.RNRSent:       {hwCounters("send_rnr_err"), hwCounters("rx_out_of_buffer"), hwCounters("RNR sent"), hwCounters("out_of_buffer")},

	// rxe has no congestion control.
	nodeapi.CongestionMarks:   {hwCounters("rx_ecn_marked_pkts"), hwCounters("RxECNMrkd"), hwCounters("np_ecn_marked_roce_packets")},
	nodeapi.CongestionNotices: {hwCounters("rx_cnp_pkts"), hwCounters("cnpHandled"), hwCounters("rp_cnp_handled")},
}

// read fails with fs.ErrNotExist if the driver does not have the source.
func (s source) read(port sysfs.RDMAPort) (sum uint64, err error) {
	for i, file := range s.files {
		n, err := port.Counter(file)
		if err != nil && (i == 0 || !errors.Is(err, fs.ErrNotExist)) {
			return 0, err
		}
		sum += n * s.unit
	}
	return sum, nil
}

// readCounts leaves out what the driver lacks or refuses. It fails only if it was refused and has nothing.
func readCounts(port sysfs.RDMAPort) (nodeapi.Counts, error) {
	counts := nodeapi.Counts{}
	var refusal error
	for counter, candidates := range sources {
		for _, candidate := range candidates {
			n, err := candidate.read(port)
			if errors.Is(err, fs.ErrNotExist) {
				continue
			}
			if err == nil {
				counts[counter] = n
			} else {
				refusal = err
			}
			break
		}
	}
	if len(counts) == 0 && refusal != nil {
		return nil, refusal
	}
	return counts, nil
}

// readDevice reads a link's port. Sysfs knows a device only by name, so a rename meanwhile is an error.
func readDevice(ns *netns.NS, link *gsi.Link) (counts nodeapi.Counts, err error) {
	view, release, err := sysfs.WithRDMAOf(ns)
	if err != nil {
		return nil, err
	}
	defer release()
	err = ns.Do(func() error {
		before, err := rdmadev.ByIndex(rdmadev.Index(link.DeviceIndex))
		if err != nil {
			return err
		}
		counts, err = readCounts(sysfs.RDMAPort{FS: view, Device: before.Name, Num: link.PortNum})
		if after, _ := rdmadev.ByIndex(before.Index); after != before {
			return errors.New("the device was renamed or removed while it was read")
		}
		return err
	})
	return counts, err
}
