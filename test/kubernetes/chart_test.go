//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"errors"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestChart(t *testing.T) {
	c := newCluster(t)
	const everything = "--set nri.enabled=true,injectEnv=true,settings.audit-log=-,settings.evidence-retention=48h,monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,settings.peer-timeout=1m,settings.pod-rate=2000000"
	for example, options := range map[string]string{"roce": "", "infiniband": everything, "no-hardware": "--set privileged=false,devicePlugin.enabled=false,paths.kubelet=/srv/kubelet"} {
		c.run("helm lint --strict deploy/helm -f examples/%s.yaml %s", example, options)
		Contains(t, c.run("helm install rdma deploy/helm -n kube-system -f examples/%s.yaml %s", example, options), "k8s.v1.cni.cncf.io/networks: default/")

		// What the chart renders must be what the program reads.
		file := func(key string) string {
			return c.write(key, c.run(`kubectl -n kube-system get configmap rdma-rdma-cm-plugin -o jsonpath={.data.%s\.yaml}`, key))
		}
		cfg := cmservice.NewConfig()
		OK(t, errors.Join(cfg.LoadFile(file("settings")), cfg.Validate()))
		Must(policy.Parse(Must(text.ReadYAML(file("policy")))(t)))(t)
		Equal(t, "pools", len(Must(kube.ParsePools(Must(text.ReadYAML(file("pools")))(t)))(t)), 3)
		for _, network := range c.networks() {
			// Without an agent STATUS fails, but only after the config has passed.
			cmd := exec.Command(filepath.Join(Root(), "dist", runtime.GOARCH, "rdma-cm-plugin"))
			cmd.Env, cmd.Stdin = []string{"CNI_COMMAND=STATUS", "CNI_PATH=/"}, strings.NewReader(strings.Replace(network.Config, "1.0.0", "1.1.0", 1))
			Fails(t, Err(testnet.Output(c.ns, cmd)), `"code":50`)
		}
		c.run("helm uninstall rdma -n kube-system")
	}
	c.run("kubectl create serviceaccount default")
	c.run("kubectl apply --dry-run=server -f examples/rping.yaml")

	for _, bad := range []string{"settings.req-retries=16", "settings.retries=1", "settings.peer-timeout=soon", "policy.default=maybe", "paths.cniBin=bin", "httpPort=0",
		"networks[0].name=a,networks[0].config.pkey=0x8000", "networks[0].name=Big", "devicePlugin.pools[0].name=plain", "imag.tag=1"} {
		Fails(t, Err(c.try("helm", "", "template", "deploy/helm", "--set", bad)), "schema")
	}
}

type network struct{ Config, Resource string }

func (c *cluster) networks() map[string]network {
	var list struct {
		Items []struct {
			Metadata struct {
				Name        string
				Annotations map[string]string
			}
			Spec struct{ Config string }
		}
	}
	OK(c.t, json.Unmarshal([]byte(c.run("kubectl get network-attachment-definitions -o json")), &list))
	all := map[string]network{}
	for _, item := range list.Items {
		all[item.Metadata.Name] = network{item.Spec.Config, item.Metadata.Annotations["k8s.v1.cni.cncf.io/resourceName"]}
	}
	Equal(c.t, "there are networks", len(all) > 0, true)
	return all
}

func TestBuildsElsewhere(t *testing.T) {
	Need(t, "git", "make")
	home, dir := Must(netns.Current())(t), TempDir(t)
	defer home.Close()
	sh := func(script string) string { return Sh(t, home, "unset RDMA_CM_SANDBOX; cd %s; %s", dir, script) }
	Contains(t, sh("git clone -q "+Root()+" clone; make -C clone demo dist"), "Nothing is left behind")
	Contains(t, sh("tar xf clone/dist/*.tar.gz; make -C rdma-cm-plugin demo"), "Nothing is left behind")

	const module = "github.com/rdma-cm-plugin/rdma-cm-plugin"
	OK(t, atomicfile.Write(dir+"/outside/main.go", []byte(`package main
		import ("context"; "fmt"; "`+module+`/client")
		func main() { c, err := client.Dial(context.Background(), "192.0.2.1:1"); if err != nil { panic(err) }; fmt.Println(c.Info().State) }`), 0o600))
	sh("cd outside; sed 's#^module .*#module outside#' ../clone/go.mod > go.mod; cp ../clone/go.sum .; go mod edit -require " + module + "@v0.0.0 -replace " + module + "=../clone; go build")
	nodes := Must(testnet.New(dir+"/clone/bin/rdma-cm-plugin", dir))(t)
	defer nodes.Close()
	pod := Must(Node(t, nodes, "node").AddPod("pod", "", "192.0.2.1/24"))(t)
	Serve(t, Client(t, pod), ":1")
	Equal(t, "the outside module's connection", Sh(t, pod.NS, "%s/outside/outside", dir), "ESTABLISHED\n")
}
