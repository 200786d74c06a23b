package netpolicy

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// mistake is a policy or a pod that does not do what its author meant, and so closes a pod of this node.
type mistake struct {
	object corev1.ObjectReference
	// reason and message are its Event's. cure is for doctor.
	reason, message, cure string
}

func mistakeIn(p *policy) mistake {
	object := corev1.ObjectReference{APIVersion: policyResource.GroupVersion().String(), Kind: "MultiNetworkPolicy",
		Namespace: p.Namespace, Name: p.Name, UID: p.UID}
	return mistake{object, "RDMAPolicyAllowsNothing", "allows nothing, since it is " + p.problem, "correct that MultiNetworkPolicy"}
}

func duplicateIn(p *pod, reason string) mistake {
	object := corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: p.Namespace, Name: p.Name, UID: p.UID}
	return mistake{object, "RDMADuplicateAddress", "is closed, since " + reason, "delete that pod"}
}

func (m mistake) String() string {
	return text.Safe(fmt.Sprintf("%s/%s %s", m.object.Namespace, m.object.Name, m.message))
}

// announcer makes an Event of each mistake, and again before Kubernetes forgets that, which it does in an hour.
type announcer struct {
	recorder  record.EventRecorder
	announced map[mistake]time.Time
}

const repeatAfter = 30 * time.Minute

func (a *announcer) announce(mistakes []mistake, now time.Time) {
	current := map[mistake]time.Time{}
	for _, m := range mistakes {
		if _, isRepeat := current[m]; isRepeat {
			continue
		}
		current[m] = a.announced[m]
		if now.Sub(current[m]) >= repeatAfter {
			a.recorder.Event(&m.object, corev1.EventTypeWarning, m.reason, m.String())
			current[m] = now
		}
	}
	a.announced = current
}
