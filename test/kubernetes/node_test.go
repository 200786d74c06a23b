//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/oci"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// outsideIP is a server that is no part of the cluster.
const outsideIP = "198.51.100.250"

// imagesLibrary is what the tools' image preloads by itself.
const imagesLibrary = "libgcc_s.so.1"

const agent = "kubectl -n kube-system exec ds/rdma-cm-plugin -- rdma-cm-plugin"

// apiServerEnv is Helm values. The node has no kube-proxy, and so no way to the API server's service.
const apiServerEnv = `extraEnv: [{name: KUBERNETES_SERVICE_HOST, value: ` + hostIP + `}, {name: KUBERNETES_SERVICE_PORT, value: "6443"}]`

const multusEntry = `{"type": "multus"}`

func conflist(last string) string {
	return `{"cniVersion": "1.0.0", "name": "cluster", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.18.1.0/24"}}, ` + last + "]}"
}

// images gives the guest ours as make image built it, and two made of this machine's programs.
func (c *cluster) images() {
	t := c.t
	tools := map[string]string{"/etc/libibverbs.d/rxe.driver": "/etc/libibverbs.d/rxe.driver"}
	programs := append(Must(filepath.Glob("/usr/lib/*/libibverbs/librxe-*"))(t), "/usr/bin/rping", "/usr/bin/ib_write_bw")
	for _, file := range slices.Concat(programs, c.librariesOf(programs), Must(filepath.Glob("/usr/lib/*/libgcc_s.so.1"))(t)) {
		tools[file] = file
	}
	maps.Copy(tools, c.moreTools.Files)
	tools["/usr/bin/busybox"] = "/bin/busybox"
	OK(t, oci.Write(c.dir+"/tools.tar", "lab.invalid/rdma-tools:latest", oci.Image{Architecture: "amd64", Files: tools, Uncompressed: true,
		Env: append(c.moreTools.Env, "LD_PRELOAD="+imagesLibrary)}))
	OK(t, oci.Write(c.dir+"/pause.tar", "lab.invalid/pause:1", oci.Image{Architecture: "amd64", Uncompressed: true,
		Files: map[string]string{"/sleep": "/bin/busybox"}, Entrypoint: []string{"/sleep", "inf"}}))
	Sh(t, c.ns, "cp %s/dist/rdma-cm-plugin-image.tar %s; cp %s %[2]s/multus", Root(), c.dir, Must(os.Executable())(t))
}

// librariesOf passes over the files that are no programs.
func (c *cluster) librariesOf(files []string) (libraries []string) {
	listed := Sh(c.t, c.ns, "ldd %s 2>/dev/null || true", strings.Join(files, " "))
	for _, match := range regexp.MustCompile(`(/\S+) \(`).FindAllStringSubmatch(listed, -1) {
		libraries = append(libraries, match[1])
	}
	return libraries
}

// onNode runs a shell command in the guest.
func (c *cluster) onNode(script string) string {
	c.t.Helper()
	_ = os.Remove(c.dir + "/output")
	c.write("command", script)
	var out []byte
	Eventually(c.t, "the node runs "+script, func() bool {
		var err error
		out, err = os.ReadFile(c.dir + "/output")
		return err == nil
	})
	return string(out)
}

// awaitOnNode logs each output that is not yet the one wanted.
func (c *cluster) awaitOnNode(what, script, want string) {
	c.t.Helper()
	last := want
	Eventually(c.t, what, func() bool {
		if out := c.onNode(script); out != last {
			if last = out; out != want {
				c.t.Logf("waiting until %s; the node has:\n%s", what, out)
			}
		}
		return last == want
	})
}

// guestNode is a guest that becomes a node. Its /mnt is dir.
type guestNode struct {
	name, ip, dir, kubeletRoot string
	// prepare runs before it becomes one, and route is as node.sh takes it.
	prepare, route string
	qemuArgs       []string
}

// boot runs a script in the guest before that becomes a node.
func (c *cluster) boot(kubeletRoot, prepare string) {
	c.images()
	c.write("cluster.conflist", conflist(multusEntry))
	c.bootNodes(guestNode{name: "node", ip: guestIP, dir: c.dir, kubeletRoot: kubeletRoot, prepare: prepare})
}

// bootNodes gives the first guest tap0, the second tap1, and so on.
func (c *cluster) bootNodes(nodes ...guestNode) {
	t := c.t
	c.start("kube-controller-manager", "--kubeconfig %s/kubeconfig --leader-elect=false --node-monitor-grace-period 10m --secure-port 0 --root-ca-file %[1]s/apiserver.crt", c.dir)
	c.start("kube-scheduler", "--kubeconfig %s/kubeconfig --leader-elect=false --secure-port 0", c.dir)
	for i, n := range nodes {
		script := fmt.Sprintf("%s\n%s/test/kubernetes/node.sh %s %s %s %s %q", n.prepare, Root(), guest.Cache(), n.ip, n.kubeletRoot, n.name, n.route)
		args := append([]string{"-netdev", fmt.Sprintf("tap,id=up,ifname=tap%d,script=no,downscript=no", i),
			"-device", fmt.Sprintf("virtio-net-pci,netdev=up,mac=02:00:00:00:01:%02x", i)}, n.qemuArgs...)
		qemu := Start(t, c.ns, Must(guest.Command(n.dir, script, args...))(t))
		t.Cleanup(func() {
			if t.Failed() {
				t.Logf("%s\n%s", qemu.Output(), Sh(t, c.ns, "tail -n 15 %s/*.log || true", n.dir))
			}
		})
	}
	t.Cleanup(func() {
		if t.Failed() {
			events, _ := c.try("kubectl", "", "get", "events,pods", "-A")
			logs, _ := c.try("kubectl", "", "-n", "kube-system", "logs", "ds/rdma-cm-plugin", "--all-containers", "--tail", "30")
			t.Logf("%s\n%s", events, logs)
			c.logConnections()
		}
	})
	Eventually(t, "the nodes are ready", func() bool { return strings.Count(c.run("kubectl get nodes"), " Ready ") == len(nodes) })
}

// bootTwoNodes joins their NICs by a switch of their own, as it does their cluster network.
func (c *cluster) bootTwoNodes() {
	c.images()
	Sh(c.t, c.ns, `ip link add cluster type bridge; ip link add fabric type bridge
		for tap in tap1 fabric0 fabric1; do ip tuntap add $tap mode tap; done
		for i in 0 1; do ip link set tap$i up master cluster; ip link set fabric$i up master fabric; done
		ip addr add %s/24 dev cluster; ip link set cluster up; ip link set fabric up; ip addr flush dev tap0`, hostIP)
	var nodes []guestNode
	for i := range 2 {
		name, other := fmt.Sprint("node-", 1+i), 1-i
		Sh(c.t, c.ns, "cd %s; mkdir %s; ln *.tar multus kubeconfig %[2]s", c.dir, name)
		pods := fmt.Sprintf(`"198.18.%d.0/24", "routes": [{"dst": "198.18.0.0/16"}]`, 1+i)
		c.write(name+"/cluster.conflist", strings.Replace(conflist(multusEntry), `"198.18.1.0/24"`, pods, 1))
		nodes = append(nodes, guestNode{name: name, ip: fmt.Sprint("198.18.0.", 2+i), dir: c.dir + "/" + name, kubeletRoot: "/var/lib/kubelet",
			route:    fmt.Sprintf("198.18.%d.0/24 via 198.18.0.%d", 1+other, 2+other),
			qemuArgs: []string{"-netdev", fmt.Sprintf("tap,id=wire,ifname=fabric%d,script=no,downscript=no", i), "-netdev", "hubport,id=uplink,hubid=0,netdev=wire"}})
	}
	c.bootNodes(nodes...)
}

// logConnections tells a stalled handshake from an rping that has failed and not ended.
func (c *cluster) logConnections() {
	for _, command := range []string{agent + " conns", agent + " why", agent + " stats",
		"kubectl logs --tail 20 rping-server", "kubectl logs --tail 20 rping-client"} {
		words := strings.Fields(command)
		out, _ := c.try(words[0], "", words[1:]...) // the pod may not be there
		c.t.Logf("%s:\n%s", command, out)
	}
}

// applyExample applies one document of an example, changed by the given replacements.
func (c *cluster) applyExample(file string, index int, replace ...string) {
	document := strings.Split(c.example(file), "---\n")[index]
	c.apply(strings.NewReplacer(append(replace, "image: ", "image: lab.invalid/")...).Replace(document))
}

// addPod adds one of the pods of examples/rping.yaml.
func (c *cluster) addPod(index int, name string, replace ...string) {
	c.applyExample("rping.yaml", index, append(replace, "name: rping-client", "name: "+name)...)
}

func (c *cluster) awaitPod(name string) {
	c.t.Helper()
	c.run("kubectl wait --for condition=Ready --timeout 4m pod/%s", name)
}

// pod is addPod for one that is to start.
func (c *cluster) pod(index int, name string, replace ...string) {
	c.t.Helper()
	c.addPod(index, name, replace...)
	c.awaitPod(name)
}

// awaitEvent waits until Kubernetes has told the user something about a pod.
func (c *cluster) awaitEvent(pod, text string) {
	c.t.Helper()
	Eventually(c.t, "pod "+pod+" has an Event with: "+text, func() bool {
		return strings.Contains(c.run("kubectl get events -A --field-selector involvedObject.name=%s", pod), text)
	})
}

// doctor gives what it says on the node, whether that is good or not.
func (c *cluster) doctor() string {
	out, _ := c.try("kubectl", "", strings.Fields(agent + " doctor")[1:]...)
	return out
}

// rping runs one ping from a pod, and gives what it prints.
func (c *cluster) rping(pod, address string) string {
	out, _ := c.try("kubectl", "", "exec", pod, "--", "rping", "-c", "-a", address, "-v", "-C", "1")
	return out
}

const listVFs = "ls -d /sys/bus/pci/drivers/igbvf/*/net/*"

// sleeper turns the example's client into a pod that waits.
var sleeper = []string{"[rping, -c, -a, 192.0.2.2, -V, -v]", "[busybox, sleep, inf]"}

// bootCluster gives a cluster with a node, and a function that announces a step.
func bootCluster(t *testing.T, kubeletRoot string, prepare ...string) (*cluster, func(string)) {
	bePatient(t)
	c := newCluster(t)
	c.boot(kubeletRoot, strings.Join(prepare, "\n"))
	began := time.Now()
	return c, func(name string) { fmt.Printf("%4.0f s  %s\n", time.Since(began).Seconds(), name) }
}

func (c *cluster) offers(resource, count string) {
	Eventually(c.t, "the node offers "+resource, func() bool {
		return c.run(`kubectl get node node -o jsonpath={.status.allocatable.rdma-cm-plugin\.io/%s}`, resource) == count
	})
}

// addressOf is that of a pod's first interface.
func (c *cluster) addressOf(pod string) string {
	var pods []nodeapi.Pod
	OK(c.t, json.Unmarshal([]byte(c.run(agent+" pods --pod %s -o json", pod)), &pods))
	addresses := pods[0].Scopes[0].Addresses
	return addresses[slices.IndexFunc(addresses, func(a nodeapi.Address) bool { return a.IP.Is4() })].IP.String()
}
