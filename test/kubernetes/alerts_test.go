//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestAlerts(t *testing.T) {
	promtool, dir := filepath.Join(guest.Cache(), "prometheus/usr/bin/promtool"), TempDir(t)
	Need(t, tool("helm"), promtool)
	rendered := Must(exec.Command(tool("helm"), "template", "rdma", Root()+"/deploy/helm", "-n", "kube-system",
		"--set", "monitoring.alerts=true", "--show-only", "templates/monitoring.yaml").Output())(t)
	var rule struct{ Spec json.RawMessage }
	OK(t, yaml.Unmarshal(rendered, &rule))
	OK(t, os.WriteFile(dir+"/rules.yaml", Must(yaml.JSONToYAML(rule.Spec))(t), 0o600))
	cases := Must(os.ReadFile("testdata/alerts.yaml"))(t)
	OK(t, os.WriteFile(dir+"/cases.yaml", cases, 0o600))
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllSubmatch(rendered, -1) {
		Contains(t, string(cases), "alertname: "+string(alert[1])+"\n")
	}
	if out, err := exec.Command(promtool, "test", "rules", dir+"/cases.yaml").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
