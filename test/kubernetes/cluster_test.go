//go:build kubernetes

// Package kubernetes installs the chart on a real control plane, which runs in
// the test's own network namespace. TestCluster adds a lab guest as its node.
package kubernetes

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/guest"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) {
	if os.Getenv("CNI_COMMAND") != "" {
		multus()
		return
	}
	os.Exit(Main(m, false))
}

const hostIP, guestIP = "198.18.0.1", "198.18.0.2"

type cluster struct {
	t   *testing.T
	dir string
	ns  *netns.NS
}

func tool(name string) string { return filepath.Join(guest.Cache(), "kubernetes", "bin", name) }

func (c *cluster) write(name, content string) string {
	path := filepath.Join(c.dir, name)
	OK(c.t, atomicfile.Write(path, []byte(content), 0o755))
	return path
}

func (c *cluster) try(name, stdin string, args ...string) (string, error) {
	cmd := exec.Command(tool(name), args...)
	cmd.Env, cmd.Stdin, cmd.Dir = []string{"KUBECONFIG=" + c.dir + "/kubeconfig", "HOME=" + c.dir, "PATH=" + c.dir + "/bin"}, strings.NewReader(stdin), Root()
	return testnet.Output(c.ns, cmd)
}

// run takes a command line without quoting.
func (c *cluster) run(format string, args ...any) string {
	c.t.Helper()
	words := strings.Fields(fmt.Sprintf(format, args...))
	return Must(c.try(words[0], "", words[1:]...))(c.t)
}

func (c *cluster) start(name string, format string, args ...any) {
	p := Start(c.t, c.ns, exec.Command(tool(name), strings.Fields(fmt.Sprintf(format, args...))...))
	c.t.Cleanup(func() {
		if out := p.Output(); p.Exited() {
			c.t.Errorf("%s ended:\n%s", name, out[max(len(out)-2000, 0):])
		}
	})
}

func newCluster(t *testing.T) *cluster {
	Need(t, tool("helm"), "ip")
	c := &cluster{t, TempDir(t), Must(netns.New())(t)}
	t.Cleanup(c.ns.Close)
	Sh(t, c.ns, "ip link set lo up; ip tuntap add tap0 mode tap; ip addr add %s/24 dev tap0; ip link set tap0 up", hostIP)
	token := rand.Text()
	key := c.write("key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(Must(rsa.GenerateKey(rand.Reader, 2048))(t))})))
	c.write("kubeconfig", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
		"clusters": [{"name": "c", "cluster": {"server": "https://%s:6443", "insecure-skip-tls-verify": true}}], "users": [{"name": "c", "user": {"token": %q}}]}`, hostIP, token))
	OK(t, os.Chmod(c.dir+"/kubeconfig", 0o600))
	c.start("etcd", "--data-dir %s/etcd --unsafe-no-fsync --log-level error", c.dir)
	c.start("kube-apiserver", "--etcd-servers http://127.0.0.1:2379 --cert-dir %s --advertise-address %s --allow-privileged --authorization-mode RBAC --service-cluster-ip-range 198.19.0.0/24 "+
		"--token-auth-file %s --service-account-key-file %[4]s --service-account-signing-key-file %[4]s --service-account-issuer lab --kubelet-preferred-address-types InternalIP",
		c.dir, hostIP, c.write("tokens", token+",admin,admin,system:masters\n"), key)
	Eventually(t, "the API server is ready", func() bool { return Err(c.try("kubectl", "", "get", "namespace", "default")) == nil })
	for kind, plural := range map[string]string{"NetworkAttachmentDefinition": "network-attachment-definitions.k8s.cni.cncf.io",
		"PodMonitor": "podmonitors.monitoring.coreos.com", "PrometheusRule": "prometheusrules.monitoring.coreos.com"} {
		name, group, _ := strings.Cut(plural, ".")
		Must(c.try("kubectl", fmt.Sprintf(`{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
			"metadata": {"name": %q}, "spec": {"group": %q, "scope": "Namespaced", "names": {"kind": %q, "plural": %q},
			"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`,
			plural, group, kind, name), "apply", "-f", "-"))(t)
	}
	c.run("kubectl wait --for condition=established crd --all")
	return c
}
