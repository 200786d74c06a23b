//go:build kubernetes

// Package kubernetes installs the chart on a real control plane, which runs in
// the test's own network namespace. The tests named Cluster add a lab guest as its node.
package kubernetes

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/oci"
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
	if vfs := os.Getenv(standInVFs); vfs != "" {
		log.Fatal(sriovDevicePlugin(strings.Fields(vfs)))
	}
	os.Exit(Main(m, false))
}

const hostIP, guestIP = "198.18.0.1", "198.18.0.2"

type cluster struct {
	t   *testing.T
	dir string
	ns  *netns.NS
	// token is the administrator's.
	token     string
	apiServer *Process
	// moreTools are added to the tools' image.
	moreTools oci.Image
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

// bePatient is for tests that wait on Kubernetes' own retries, which can be a minute apart.
func bePatient(t *testing.T) {
	was := Patience
	t.Cleanup(func() { Patience = was })
	Patience = 4 * time.Minute
}

func newCluster(t *testing.T) *cluster {
	Need(t, tool("helm"), "ip")
	c := &cluster{t: t, dir: TempDir(t), ns: Must(netns.New())(t), token: rand.Text()}
	t.Cleanup(c.ns.Close)
	Sh(t, c.ns, "ip link set lo up; ip tuntap add tap0 mode tap; ip addr add %s/24 dev tap0; ip link set tap0 up", hostIP)
	c.write("key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(Must(rsa.GenerateKey(rand.Reader, 2048))(t))})))
	c.write("tokens", c.token+",admin,admin,system:masters\n")
	c.writeKubeconfig("kubeconfig", c.token)
	c.start("etcd", "--data-dir %s/etcd --unsafe-no-fsync --log-level error", c.dir)
	c.startAPIServer()
	c.addCRD("NetworkAttachmentDefinition", "network-attachment-definitions.k8s.cni.cncf.io", "v1")
	c.addCRD("PodMonitor", "podmonitors.monitoring.coreos.com", "v1")
	c.addCRD("PrometheusRule", "prometheusrules.monitoring.coreos.com", "v1")
	return c
}

func (c *cluster) writeKubeconfig(name, token string) string {
	path := c.write(name, fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
		"clusters": [{"name": "c", "cluster": {"server": "https://%s:6443", "insecure-skip-tls-verify": true}}], "users": [{"name": "c", "user": {"token": %q}}]}`, hostIP, token))
	OK(c.t, os.Chmod(path, 0o600))
	return path
}

func (c *cluster) startAPIServer() {
	args := fmt.Sprintf("--etcd-servers http://127.0.0.1:2379 --cert-dir %s --advertise-address %s --allow-privileged --authorization-mode RBAC --service-cluster-ip-range 198.19.0.0/24 "+
		"--token-auth-file %[1]s/tokens --service-account-key-file %[1]s/key --service-account-signing-key-file %[1]s/key --service-account-issuer lab --kubelet-preferred-address-types InternalIP", c.dir, hostIP)
	c.apiServer = Start(c.t, c.ns, exec.Command(tool("kube-apiserver"), strings.Fields(args)...))
	Eventually(c.t, "the API server is ready", func() bool {
		if c.apiServer.Exited() {
			c.t.Fatalf("the API server ended:\n%s", c.apiServer.Output())
		}
		return Err(c.try("kubectl", "", "get", "--raw", "/readyz")) == nil && Err(c.try("kubectl", "", "get", "namespace", "default")) == nil
	})
}

func (c *cluster) apply(manifest string) {
	c.t.Helper()
	Must(c.try("kubectl", manifest, "apply", "-f", "-"))(c.t)
}

// addCRD adds one that takes any content.
func (c *cluster) addCRD(kind, resource, version string) {
	plural, group, _ := strings.Cut(resource, ".")
	c.apply(fmt.Sprintf(`{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
		"metadata": {"name": %q}, "spec": {"group": %q, "scope": "Namespaced", "names": {"kind": %q, "plural": %q},
		"versions": [{"name": %q, "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`,
		resource, group, kind, plural, version))
	c.run("kubectl wait --for condition=established crd/%s", resource)
}

func (c *cluster) addPolicyCRD() {
	c.addCRD("MultiNetworkPolicy", "multi-networkpolicies.k8s.cni.cncf.io", "v1beta1")
}

// restConfig is the administrator's, for a client in the test's own process.
func (c *cluster) restConfig() *rest.Config {
	dial := func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = c.ns.Do(func() (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}
	return &rest.Config{Host: "https://" + hostIP + ":6443", BearerToken: c.token, TLSClientConfig: rest.TLSClientConfig{Insecure: true}, Dial: dial, QPS: -1}
}

func (c *cluster) example(name string) string {
	return string(Must(os.ReadFile(Root() + "/examples/" + name))(c.t))
}

// built is a program that make image has built.
func built(name string) string { return filepath.Join(Root(), "dist", runtime.GOARCH, name) }
