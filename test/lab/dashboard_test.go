//go:build lab

package lab

import (
	"encoding/json"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const prometheusAddress, agentAddress = "127.0.0.1:9090", "127.0.0.1:9742"

// series counts those of a query's that have a number. It is zero while Prometheus starts.
func series(t *testing.T, query string) (count int) {
	response, err := http.PostForm("http://"+prometheusAddress+"/api/v1/query", url.Values{"query": {query}})
	if err != nil {
		return 0
	}
	defer response.Body.Close()
	var answer struct {
		Error string
		Data  struct {
			Result []struct{ Value [2]any }
		}
	}
	if json.NewDecoder(response.Body).Decode(&answer) == nil && answer.Error != "" {
		t.Fatalf("%s: %s", query, answer.Error)
	}
	for _, result := range answer.Data.Result {
		if result.Value[1] != "NaN" {
			count++
		}
	}
	return count
}

// dashboardQueries has the panels', and for each selector one that has data only if the selector has a value.
func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct {
			Targets []struct{ Expr string }
		}
	}
	OK(t, json.Unmarshal(Must(os.ReadFile(Root()+"/deploy/helm/dashboard.json"))(t), &dashboard))
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).ReplaceAllString(variable.Query, `count by ($2) ($1) unless on ($2) vector(0)`))
		}
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	return queries
}

func TestDashboard(t *testing.T) {
	r := newRuntime(t)
	node := r.nodes[0]
	node.Stop(syscall.SIGTERM)
	dir := TempDir(t)
	OK(t, os.WriteFile(dir+"/token", []byte("0123456789abcdef\n"), 0o600))
	node.Flags = []string{"--http", agentAddress, "--metrics-token-file", dir + "/token"}
	OK(t, node.Start())
	// The token and the label are as the chart's PodMonitor has them.
	OK(t, os.WriteFile(dir+"/config", []byte(`{scrape_configs: [{job_name: agents, scrape_interval: 2s, honor_labels: true,
  authorization: {credentials_file: "`+dir+`/token"},
  static_configs: [{targets: ["`+agentAddress+`"], labels: {node: node-1}}]}]}`), 0o600))
	prometheus := Start(t, r.root, exec.Command(filepath.Join(guest.Cache(), "prometheus/usr/bin/prometheus"),
		"--config.file", dir+"/config", "--storage.tsdb.path", dir+"/data", "--web.listen-address", prometheusAddress))

	a, b := r.pod(t, 0, 0, softRoCE), r.pod(t, 1, 1, softRoCE)
	shareDevice(t, r)("shares", "192.0.2.9")
	linked(t, a, b)
	// The panel of drops needs one.
	Fails(t, Err(b.pod.Run(Context(t), "ping", a.ip+":1")), "rejected")
	Serve(t, Client(t, b.pod), ":1")
	dialer := &client.Dialer{Client: Client(t, a.pod)}

	queries := dashboardQueries(t)
	Equal(t, "the dashboard has queries", len(queries) > 10, true)
	selecting := func(node, namespace, pod string) *strings.Replacer {
		return strings.NewReplacer("$node", node, "$namespace", namespace, "$pod", pod, "$__rate_interval", "5m")
	}
	for _, query := range queries {
		Eventually(t, "there is data for "+query, func() bool {
			if prometheus.Exited() {
				t.Fatal(prometheus.Output())
			}
			if series(t, selecting("node-1", "default", "pod-0").Replace(query)) > 0 {
				return true
			}
			// A rate of set-ups takes one between two scrapes.
			Must(dialer.Dial(Context(t), b.ip+":1"))(t)
			return false
		})
		Equal(t, "data with All selected, for "+query, series(t, selecting(".*", ".*", ".*").Replace(query)) > 0, true)
		if strings.Contains(query, "$node") {
			Equal(t, "series of another node, for "+query, series(t, selecting("node-2", ".*", ".*").Replace(query)), 0)
		}
	}

	// The alerts must only ask for metrics that exist.
	alerts := Must(os.ReadFile(Root() + "/deploy/helm/templates/monitoring.yaml"))(t)
	Contains(t, HTTPGet(t, node, "/metrics"), regexp.MustCompile(`rdma_cm_[a-z_]+`).FindAllString(string(alerts), -1)...)
}
