package datapath

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// tallyVersion is the stored format's.
const tallyVersion = 1

// tally is what a device has counted while one attachment had it. A VF's counters go on from
// pod to pod, so the tally is stored: a restart must not charge a pod with its predecessor's traffic.
type tally struct {
	Version int           `json:"version"`
	Device  rdmadev.Index `json:"device"`
	// Last is what the device showed at Read, which is zero before the first reading.
	Last  nodeapi.Counts `json:"last"`
	Read  time.Time      `json:"read"`
	Total nodeapi.Counts `json:"total"`
}

// add takes a reading, and returns what is new in it. The first only says where the counts start.
func (t *tally) add(device rdmadev.Index, reading nodeapi.Counts, now time.Time) nodeapi.Counts {
	switch {
	case t.Read.IsZero():
		t.Last, t.Total = nodeapi.Counts{}, nodeapi.Counts{}
	case device != t.Device:
		// A device that is made anew starts from zero.
		for counter := range t.Last {
			t.Last[counter] = 0
		}
	}
	// A counter that was never read before counts from now.
	for counter, n := range reading {
		if _, known := t.Last[counter]; !known {
			t.Last[counter] = n
		}
	}
	risen := reading.Since(t.Last)
	for counter, n := range risen {
		t.Total[counter] += n
	}
	maps.Copy(t.Last, reading)
	t.Device, t.Read = device, now
	return risen
}

// explainLoss is zero unless packets have been sent again or missed.
func explainLoss(ifName string, risen nodeapi.Counts, within time.Duration) nodeapi.Failure {
	if risen.Sum(nodeapi.LossCounters) == 0 {
		return nodeapi.Failure{}
	}
	var seen []string
	for _, counter := range nodeapi.ErrorCounters {
		if n := risen[counter]; n > 0 {
			seen = append(seen, fmt.Sprintf("%s +%d", counter, n))
		}
	}
	what := fmt.Sprintf("on %s in the last %v (%s)", ifName, within.Round(100*time.Millisecond), strings.Join(seen, ", "))
	if isOnlyRNR(risen) {
		return nodeapi.Failure{Cause: nodeapi.CauseSlowReceiver, Reason: "probably no fault: packets were sent again " + what +
			", as they are whenever a receiver has not yet posted a buffer; none was given up"}
	}
	return nodeapi.Failure{Cause: nodeapi.CauseTransportErrors, Reason: "transport errors rose " + what +
		"; likely causes: a bad link or a filter drops packets, the fabric is congested without PFC or ECN, " +
		"the path's MTU is too small, or a peer has gone"}
}

// isOnlyRNR reports that RNR NAKs explain the other counts. The packets behind a refused one are out of sequence,
// and all are sent again. So each NAK can add to each counter, once for either of those.
func isOnlyRNR(risen nodeapi.Counts) bool {
	explained := 2 * (risen[nodeapi.RNRReceived] + risen[nodeapi.RNRSent])
	isUnexplained := func(counter nodeapi.Counter) bool { return risen[counter] > explained }
	return risen[nodeapi.RetriesExceeded] == 0 && !slices.ContainsFunc(nodeapi.LossCounters, isUnexplained)
}

// tallyName is new with each ADD.
func tallyName(at *record.Attachment) string {
	hash := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", at.ContainerID, at.IfName, at.Nonce))
	return hex.EncodeToString(hash[:12]) + ".json"
}

// parseTally starts anew unless the bytes are a whole tally.
func parseTally(b []byte) tally {
	var t tally
	if json.Unmarshal(b, &t) != nil || t.Version != tallyVersion || t.Last == nil || t.Total == nil {
		return tally{Version: tallyVersion}
	}
	return t
}

func (t *tally) save(path string) error {
	b, err := json.Marshal(t)
	if err != nil {
		return err
	}
	return stored.Write(path, tallyVersion, b)
}

// KeepOnly removes the tallies of attachments that are gone. It must be given every one that may not be.
func (n *Node) KeepOnly(attachments []*record.Attachment) {
	var names []string
	for _, at := range attachments {
		names = append(names, tallyName(at))
	}
	entries, _ := os.ReadDir(n.dir) // there may be none yet
	for _, entry := range entries {
		if !slices.Contains(names, entry.Name()) {
			// A later release's stays; for the rest, the next start tries again.
			_ = stored.Remove(filepath.Join(n.dir, entry.Name()), tallyVersion)
		}
	}
}
