// Package events turns the denials and repeated failures of a node's pods into Kubernetes Events.
package events

import (
	"context"
	"fmt"
	"net/url"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

const (
	// interval is how often the agent is asked, which has it read its pods' counters.
	interval = 10 * time.Second
	// A failure is repeated if its pod has had leastRepeats of that cause within window.
	window, leastRepeats = 10 * time.Minute, 3
	// A pod gets burst Events of each reason, and then one in each refill.
	burst, refill = 5, time.Minute
)

// NewRecorder writes a node's Events until ctx ends, and limits those of each object.
func NewRecorder(ctx context.Context, node string, client typedcorev1.EventsGetter) record.EventRecorder {
	limits := record.CorrelatorOptions{BurstSize: burst, QPS: float32(1 / refill.Seconds()), SpamKeyFunc: limitKey}
	broadcaster := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(limits))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: client.Events("")})
	return broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "rdma-cm-plugin", Host: node})
}

// limitKey gives each reason a limit of its own, so that failures cannot crowd out denials.
func limitKey(e *corev1.Event) string {
	object := &e.InvolvedObject
	return fmt.Sprintf("%q", []string{object.Kind, object.Namespace, object.Name, string(object.UID), e.Reason})
}

// Reporter makes the Events of one node's failures.
type Reporter struct {
	recorder record.EventRecorder
	agent    nodeapi.Client
}

// New starts nothing.
func New(recorder record.EventRecorder, agent nodeapi.Client) *Reporter {
	return &Reporter{recorder, agent}
}

// Run reports until ctx ends.
func (r *Reporter) Run(ctx context.Context) error {
	began := time.Now()
	var reported map[kind]time.Time
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		failures, err := nodeapi.Get[[]nodeapi.Failure](ctx, r.agent, "why", url.Values{"since": {window.String()}})
		if err != nil {
			return
		}
		var news []nodeapi.Failure
		news, reported = choose(failures, reported)
		for _, f := range news {
			// What is older was the last controller's to report.
			if f.Time.After(began) {
				pod := &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: f.Namespace, Name: f.Pod, UID: types.UID(f.UID)}
				r.recorder.Event(pod, corev1.EventTypeWarning, reasonOf(&f), messageOf(f.ForTenant()))
			}
		}
	}, interval)
	return nil
}

// Findings has none: client-go logs an Event that it cannot write.
func (*Reporter) Findings() nodeapi.Findings { return nil }

// kind is the failures that are counted together.
type kind struct {
	pod   nodeapi.Identity
	cause nodeapi.Cause
}

func isDenial(f *nodeapi.Failure) bool {
	return f.Cause == nodeapi.CauseDenied || f.Cause == nodeapi.CauseDeniedByPeer
}

// choose gives the latest of each kind that is worth an Event and has not had one, with the kind's whole count.
// failures is oldest first. reported has the time of each kind's last Event, and the second result replaces it.
func choose(failures []nodeapi.Failure, reported map[kind]time.Time) ([]nodeapi.Failure, map[kind]time.Time) {
	latest := map[kind]nodeapi.Failure{}
	for _, f := range failures {
		// A container that is no pod has no namespace.
		if f.Namespace != "" && f.Cause != nodeapi.CauseSlowReceiver {
			k := kind{f.Identity, f.Cause}
			f.Count += latest[k].Count
			latest[k] = f
		}
	}
	var news []nodeapi.Failure
	times := map[kind]time.Time{}
	for k, f := range latest {
		if !isDenial(&f) && f.Count < leastRepeats {
			continue
		}
		times[k] = f.Time
		if f.Time.After(reported[k]) {
			news = append(news, f)
		}
	}
	return news, times
}

func reasonOf(f *nodeapi.Failure) string {
	if isDenial(f) {
		return "RDMADenied"
	}
	return "RDMAFailing"
}

// messageOf leaves out the count and the peer's port, so that Kubernetes can fold like Events into one.
func messageOf(f nodeapi.Failure) string {
	address := nodeapi.AddressIn(f.Peer)
	if !address.IsValid() {
		return text.Safe(f.Reason)
	}
	f.Peer = address.String()
	return text.Safe(fmt.Sprintf("peer %s: %s", view.Peer(&f), f.Reason))
}
