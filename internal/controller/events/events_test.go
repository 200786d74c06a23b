package events

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// test/kubernetes has the Events arrive in a real API server.

func TestWhatIsWorthAnEvent(t *testing.T) {
	var failures []nodeapi.Failure
	var reported map[kind]time.Time
	after := func(namespace string, cause nodeapi.Cause, count int) int {
		if count > 0 {
			failures = append(failures, nodeapi.Failure{Time: time.Unix(int64(1+len(failures)), 0), Identity: nodeapi.Identity{Namespace: namespace, Pod: "p"}, Cause: cause, Count: count})
		}
		var news []nodeapi.Failure
		news, reported = choose(failures, reported)
		return len(news)
	}
	Equal(t, "two failures", after("a", nodeapi.CauseNoAnswer, 2), 0)
	Equal(t, "one of another cause", after("a", nodeapi.CauseNoListener, 1), 0)
	Equal(t, "one of another pod", after("b", nodeapi.CauseNoAnswer, 1), 0)
	Equal(t, "the third", after("a", nodeapi.CauseNoAnswer, 1), 1)
	Equal(t, "nothing new", after("a", "", 0), 0)
	Equal(t, "a denial", after("a", nodeapi.CauseDenied, 1), 1)
	Equal(t, "a slow receiver", after("a", nodeapi.CauseSlowReceiver, 9), 0)
	Equal(t, "a container that is no pod", after("", nodeapi.CauseDenied, 9), 0)
}

func TestMessage(t *testing.T) {
	f := nodeapi.Failure{Identity: nodeapi.Identity{Namespace: "a"}, Peer: "192.0.2.7:40000", PeerPod: "a/trainer", Reason: "denied\x1b[2J"}
	Equal(t, "a peer of its own namespace", messageOf(f.ForTenant()), `peer a/trainer (192.0.2.7): denied\x1b[2J`)
	f.PeerPod = "ab/secret"
	Equal(t, "one of another", messageOf(f.ForTenant()), `peer 192.0.2.7: denied\x1b[2J`)
}

func TestFailuresDoNotCrowdOutDenials(t *testing.T) {
	client := fake.NewClientset()
	recorder := NewRecorder(t.Context(), "node", eventsOf{client.CoreV1().Events("a")})
	pod := &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: "a", Name: "p"}
	for i := range 2 * burst {
		recorder.Eventf(pod, corev1.EventTypeWarning, "RDMAFailing", "failure %d", i)
	}
	recorder.Event(pod, corev1.EventTypeWarning, "RDMADenied", "denial")
	var written []corev1.Event
	Eventually(t, "the denial is written", func() bool {
		written = Must(client.CoreV1().Events("a").List(t.Context(), metav1.ListOptions{}))(t).Items
		return slices.ContainsFunc(written, func(e corev1.Event) bool { return e.Reason == "RDMADenied" })
	})
	Equal(t, "the Events", len(written), burst+1)
}

// eventsOf is there because the fake, unlike the real client, writes only to the namespace that it was asked for.
type eventsOf struct{ namespace typedcorev1.EventInterface }

func (e eventsOf) Events(string) typedcorev1.EventInterface { return e.namespace }
