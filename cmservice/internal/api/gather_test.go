package api

import (
	"context"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// slowPod is a worker that takes a time over every question.
type slowPod struct {
	Pod
	name         string
	takes, stuck time.Duration
}

func (p *slowPod) Identity() nodeapi.Identity {
	return nodeapi.Identity{Namespace: "default", Pod: p.name}
}
func (p *slowPod) StuckFor() time.Duration { return p.stuck }

type nodeOfPods struct {
	Node
	pods []Pod
}

func (n nodeOfPods) Pods() []Pod { return slices.Clone(n.pods) }

func TestOneStuckPodHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pods := []Pod{&slowPod{name: "sticking", takes: time.Hour}, &slowPod{name: "stuck", stuck: time.Minute},
			&slowPod{name: "busy", takes: time.Second}, &slowPod{name: "idle"}}
		answers, late := gather(t.Context(), pods, func(ctx context.Context, p Pod) string {
			select {
			case <-time.After(p.(*slowPod).takes):
			case <-ctx.Done():
			}
			return p.Identity().Pod
		})
		if len(answers) != 2 || answers[0].value != "busy" || answers[1].value != "idle" || len(late) != 2 {
			t.Errorf("the answers are %v, and %v are late", answers, late)
		}
	})
}

func TestListingNamesAStuckPod(t *testing.T) {
	node := nodeOfPods{pods: []Pod{&slowPod{name: "stuck", stuck: time.Minute}}}
	routes := http.NewServeMux()
	NewServer(Config{Node: node}).inspectionRoutes(routes)
	for path, want := range map[string]string{"/v1/conns": "default/stuck has not moved", "/v1/pods?pod=other": "[]"} {
		answer := httptest.NewRecorder()
		routes.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, path, nil))
		if !strings.Contains(answer.Body.String(), want) {
			t.Errorf("%s: %s", path, answer.Body)
		}
	}
}
