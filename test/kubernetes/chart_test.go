//go:build kubernetes

package kubernetes

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/claims"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/yamlfile"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// checkRendered holds what the chart has rendered against what the programs read.
func (c *cluster) checkRendered() {
	t := c.t
	file := func(key string) string {
		return c.write(key, c.run(`kubectl -n kube-system get configmap -l app.kubernetes.io/instance=rdma -o jsonpath={.items[0].data.%s\.yaml}`, key))
	}
	cfg := cmservice.NewConfig()
	OK(t, errors.Join(cfg.LoadFile(file("settings")), cfg.Validate()))
	Must(policy.Parse(Must(yamlfile.Read(file("policy")))(t)))(t)
	Must(pools.Parse(Must(yamlfile.Read(file("pools")))(t)))(t)
	configs := strings.Fields(c.run("kubectl get network-attachment-definitions -A -o jsonpath={.items[*].spec.config}"))
	for _, network := range Must(claims.ReadNetworks(file("claim-networks")))(t) {
		configs = append(configs, string(network.Config))
	}
	Equal(t, "there are networks", len(configs) > 0, true)
	for _, config := range configs {
		var list struct {
			Type    string
			Plugins []json.RawMessage
		}
		OK(t, json.Unmarshal([]byte(config), &list))
		Equal(t, "it has either a type or a list", list.Type == "", list.Plugins != nil)
		if list.Plugins != nil {
			config = `{"cniVersion":"1.0.0","name":"first",` + string(list.Plugins[0][1:])
		}
		Contains(t, config, `"CNIDeviceInfoFile":true`)
		// Without an agent STATUS fails, but only after the config has passed.
		cmd := exec.Command(built("rdma-cm-plugin"))
		cmd.Env, cmd.Stdin = []string{"CNI_COMMAND=STATUS", "CNI_PATH=/"}, strings.NewReader(strings.Replace(config, "1.0.0", "1.1.0", 1))
		Fails(t, Err(testnet.Output(c.ns, cmd)), `"code":50`)
	}
}

func TestChart(t *testing.T) {
	c := newCluster(t)
	c.addPolicyCRD()
	c.run("kubectl create namespace team-a")
	c.run("kubectl create namespace team-b")
	const everything = "--set nri.enabled=true,injectEnv=true,settings.audit-log=-,settings.evidence-retention=48h,monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,settings.peer-timeout=1m,settings.pod-rate=2000000"
	for _, example := range []struct{ name, options, notes string }{
		{"roce", "", "networks: default/rdma"},
		{"kernel-storage", "--set policy.audit=true", "networks: default/rdma"},
		{"infiniband", everything, "networks: default/training"},
		{"no-hardware", "--set privileged=false,devicePlugin.enabled=false,paths.kubelet=/srv/kubelet", "networks: default/software"},
		// helm upgrade --reuse-values leaves out the values that an earlier chart did not have.
		{"several-nodes", "--set dra=null,networkPolicy=null,controller=null,commonLabels=null,podLabels=null,paths.devicePlugins=null,paths.runtimeSockets=null", "networks: default/rdma"},
		{"rails", "--set dra.enabled=true,dra.pools={rdma-cm-plugin.io/rail-0},networkPolicy.enabled=true", "deviceClassName: rail-0.default.rdma-cm-plugin.io"},
		{"tenants", "--set dra.enabled=true,devicePlugin.enabled=false", "deviceClassName: rdma.team-a.rdma-cm-plugin.io"},
	} {
		c.run("helm lint --strict deploy/helm -f examples/%s.yaml %s", example.name, example.options)
		Contains(t, c.run("helm install rdma deploy/helm -n kube-system -f examples/%s.yaml %s", example.name, example.options), example.notes)
		c.checkRendered()
		c.run("helm uninstall rdma -n kube-system --no-hooks") // there is no node to run one
	}
	c.run("kubectl create serviceaccount default")
	c.run("kubectl apply --dry-run=server -f examples/rping.yaml -f examples/claim.yaml -f examples/label-policy.yaml")

	digest := "sha256:" + strings.Repeat("0", 64)
	c.run("helm install rdma deploy/helm -n kube-system -f examples/beside-operator.yaml -f %s", c.write("usual.yaml", `{fullnameOverride: short, image: {digest: "`+digest+`"},
  commonLabels: {team: net}, podLabels: {tier: node, app.kubernetes.io/name: ignored}, paths: {kubelet: /srv/kubelet}, devicePlugin: {enabled: true},
  extraEnv: [{name: GOGC, value: "50"}], extraVolumes: [{name: audit, emptyDir: {}}], extraVolumeMounts: [{name: audit, mountPath: /audit}]}`))
	Contains(t, c.run("kubectl -n kube-system get ds -l team=net -o jsonpath={.items[0].metadata.name}{.items[0].spec.template}"), `short{`, "rdma-cm-plugin@"+digest,
		`"tier":"node"`, `"app.kubernetes.io/name":"rdma-cm-plugin"`, `"name":"GOGC"`, `"mountPath":"/audit"`, `"path":"/var/lib/kubelet/device-plugins"`)
	Equal(t, "the roles by default", c.run("kubectl get clusterroles -l team=net -o name"), "")
	Contains(t, c.run("helm template rdma deploy/helm --set nameOverride=cm"), "name: rdma-cm\n")
	const ethernetPool = `name: rdma-cm-plugin.io/roce\n  requireRDMA: `
	Contains(t, c.run("helm template deploy/helm"), ethernetPool+"true")
	Contains(t, c.run("helm template deploy/helm -f examples/roce.yaml"), ethernetPool+"false")

	for _, bad := range []string{"settings.req-retries=16", "settings.retries=1", "settings.peer-timeout=soon", "policy.default=maybe", "paths.cniBin=bin", "httpPort=0",
		"networks[0].name=a,networks[0].config.pkey=0x8000", "networks[0].name=Big", "devicePlugin.pools[0].name=plain", "imag.tag=1", "image.digest=latest",
		"policy.rules[0].action=deny,policy.rules[0].namespaces={*}",
		"devicePlugin.pools[0].name=a/b,devicePlugin.pools[0].pfs={pf0#all}", "devicePlugin.pools[0].name=a/b,devicePlugin.pools[0].pfs={pf0#0,2-7}"} {
		Fails(t, Err(c.try("helm", "", "template", "deploy/helm", "--set", bad)), "schema")
	}
	for bad, want := range map[string]string{"dra.enabled=true,privileged=false": "needs privileged", "dra.enabled=true,dra.pools={a/b}": "a/b is not among",
		"networks[0].name=a,networks[0].config.plugins[0].type=sriov":                       "plugins lacks",
		"networks[0].name=a,networks[0].config.pkey=1,networks[0].config.plugins[0].vlan=1": "pkey beside plugins would be ignored"} {
		Fails(t, Err(c.try("helm", "", "template", "deploy/helm", "--set", bad)), want)
	}
}

func TestChartRefusesWhatGoesWrong(t *testing.T) {
	c := newCluster(t)
	install := func(values string, options ...string) error {
		args := []string{"upgrade", "--install", "rdma", "deploy/helm", "-n", "kube-system", "-f", c.write("values.yaml", values)}
		return Err(c.try("helm", "", append(args, options...)...))
	}
	Fails(t, install(c.example("several-nodes.yaml"), "--set", "dra.enabled=true"), "whereabouts frees the addresses of claims")
	Fails(t, install("policy: {rules: [{action: deny, ports: [0443]}]}"), "how YAML reads 0443")
	Fails(t, install("policy: {rules: [{action: deny, ports: [0]}]}"), "port 0")
	Fails(t, install("policy: {partitions: [{pkey: 8001}]}"), `as "0x8001"`)
	Fails(t, install("networks: [{name: a, config: {plugins: [{pkey: 8001}]}}]"), `as "0x8001"`)

	const hostLocal = "networks: [{name: a, config: {ipam: {type: host-local, subnet: 192.0.2.0/24}}}]"
	c.addNodeObject("first")
	OK(t, install(hostLocal))
	c.addNodeObject("second")
	Fails(t, install(hostLocal), "host-local would give out the same addresses on each of 2 nodes")
	OK(t, install(hostLocal, "--set", "nodeSelector.name=first"))
	OK(t, install(strings.Replace(hostLocal, "name: a", "name: a, oneNode: true", 1)))
	OK(t, install(c.example("roce.yaml")+"policy: {rules: [{action: deny, ports: [443]}], partitions: [{pkey: 0x8001}]}"))
}

func (c *cluster) addNodeObject(name string) {
	c.apply(fmt.Sprintf(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": %q, "labels": {"name": %[1]q, "kubernetes.io/os": "linux"}}}`, name))
}

func TestMetricsToken(t *testing.T) {
	c := newCluster(t)
	const helm = "helm upgrade --install rdma-cm-plugin deploy/helm -n kube-system --set monitoring.podMonitor=true"
	token := func() string {
		credentials := c.run("kubectl -n kube-system get podmonitor rdma-cm-plugin -o jsonpath={..authorization.credentials.name}")
		Contains(t, c.run("kubectl -n kube-system get ds rdma-cm-plugin -o jsonpath={..secretName}"), credentials)
		return c.run("kubectl -n kube-system get secret %s -o jsonpath={.data.token}", credentials)
	}
	c.run(helm)
	first := token()
	Equal(t, "its length", len(Must(base64.StdEncoding.DecodeString(first))(t)), 40)
	c.run(helm)
	Equal(t, "the token after an upgrade", token(), first)
	c.run("kubectl -n kube-system create secret generic own --from-literal token=own")
	c.run(helm + ",monitoring.tokenSecret=own")
	Equal(t, "the operator's own", token(), "b3du")
}
