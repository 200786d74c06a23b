// Package unused finds out whether a Helm release can be removed without harm to a pod. It asks the
// agents, which alone know every way in which a pod may have come by its interface.
package unused

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

// Release is one installation of the chart.
type Release struct{ Name, Namespace string }

// Check fails unless every agent says that it has no pod.
func Check(ctx context.Context, client kubernetes.Interface, release Release) error {
	const atOnce, mostNamed = 64, 10
	selector := "app.kubernetes.io/name=rdma-cm-plugin,app.kubernetes.io/instance=" + release.Name
	agents, err := client.CoreV1().Pods(release.Namespace).List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return release.refusal(fmt.Sprintf("the agents cannot be listed: %v", err))
	}
	obstacles := make([]string, len(agents.Items))
	var asking errgroup.Group
	asking.SetLimit(atOnce)
	for i := range agents.Items {
		asking.Go(func() error {
			obstacles[i] = obstacleOn(ctx, &agents.Items[i])
			return nil
		})
	}
	_ = asking.Wait() // none of them fails
	obstacles = slices.DeleteFunc(obstacles, func(obstacle string) bool { return obstacle == "" })
	if len(obstacles) == 0 {
		return nil
	}
	if len(obstacles) > mostNamed {
		obstacles = append(obstacles[:mostNamed], fmt.Sprintf("and %d more nodes", len(obstacles)-mostNamed))
	}
	return release.refusal(strings.Join(obstacles, "; "))
}

func (r Release) refusal(cause string) error {
	return fmt.Errorf("nothing has been removed, since pods may still use RDMA: %s. "+
		"Delete the pods that \"kubectl rdma pods -A\" lists, and uninstall again. "+
		"To leave them without a connection manager, add --no-hooks. "+
		"To keep the release, run \"helm rollback -n %s %s REVISION\" with the last one of \"helm history\"",
		cause, r.Namespace, r.Name)
}

// obstacleOn is empty if an agent has no pods.
func obstacleOn(ctx context.Context, agent *corev1.Pod) string {
	count, err := countPods(ctx, agent)
	switch {
	case err != nil:
		return fmt.Sprintf("the agent of node %s cannot be asked (%v)", agent.Spec.NodeName, err)
	case count > 0:
		return fmt.Sprintf("node %s has %d", agent.Spec.NodeName, count)
	}
	return ""
}

// countPods reads series that take no token. It includes attachments that the agent has, and cannot serve.
func countPods(ctx context.Context, agent *corev1.Pod) (int, error) {
	const patience, longestAnswer = 10 * time.Second, 16 << 20
	address, err := metricsAddress(agent)
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/metrics", nil)
	if err != nil {
		return 0, err
	}
	// The default client would go through a proxy of the environment.
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(io.LimitReader(response.Body, longestAnswer))
	if err != nil || families["rdma_cm_pods"] == nil {
		return 0, fmt.Errorf("%s answers %d, without an agent's metrics", address, response.StatusCode)
	}
	count := 0
	for _, series := range slices.Concat(families["rdma_cm_pods"].GetMetric(), families["rdma_cm_scopes_unserved"].GetMetric()) {
		count += int(series.GetGauge().GetValue())
	}
	return count, nil
}

func metricsAddress(agent *corev1.Pod) (string, error) {
	for _, container := range agent.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == "http" && agent.Status.PodIP != "" {
				return net.JoinHostPort(agent.Status.PodIP, strconv.Itoa(int(port.ContainerPort))), nil
			}
		}
	}
	return "", errors.New("it has not started")
}
