//go:build kubernetes

package kubernetes

import (
	"cmp"
	"debug/buildinfo"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The last release's chart is installed with each of its examples, and upgraded in both ways that Helm has to keep values.
func TestUpgradeOfReleasedCharts(t *testing.T) {
	c := newCluster(t)
	const everything = "--set nri.enabled=true,monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,settings.peer-timeout=1m"
	image := func() string {
		return c.run("kubectl -n kube-system get ds -o jsonpath={.items[0].spec.template.spec.containers[0].image}")
	}
	selector := func() string {
		return c.run("kubectl -n kube-system get ds -o jsonpath={.items[*].metadata.uid}{.items[*].spec.selector}")
	}

	source := LastRelease.Source(t)
	for _, example := range []string{"roce", "infiniband", "no-hardware"} {
		c.run("helm install rdma %s/deploy/helm -n kube-system -f %[1]s/examples/%s.yaml %s", source, example, everything)
		oldImage, oldSelector := image(), selector()
		for _, keep := range []string{"--reuse-values", "--reset-then-reuse-values"} {
			c.run("helm upgrade rdma deploy/helm -n kube-system %s", keep)
			c.checkRendered()
			Equal(t, "the DaemonSet", selector(), oldSelector)
			if image() == oldImage {
				t.Fatalf("the image is still %s, which nodes would not pull again: raise the version in Chart.yaml", oldImage)
			}
			c.run("helm rollback rdma 1 -n kube-system")
			Equal(t, "the image after a rollback", image(), oldImage)
		}
		c.run("helm uninstall rdma -n kube-system --no-hooks")
	}
}

// workspace is a folder whose commands run outside the test's sandbox, where they can fetch modules.
type workspace struct {
	dir  string
	home *netns.NS
}

func (w workspace) sh(t *testing.T, format string, args ...any) string {
	t.Helper()
	return Sh(t, w.home, "unset RDMA_CM_SANDBOX; cd %s; %s", w.dir, fmt.Sprintf(format, args...))
}

func TestBuildsElsewhere(t *testing.T) {
	Need(t, "git", "make", tool("helm"))
	w := workspace{TempDir(t), Must(netns.Current())(t)}
	defer w.home.Close()
	Contains(t, w.sh(t, "git clone -q %s clone; make -C clone demo dist HELM=%s", Root(), tool("helm")), "Nothing is left behind")
	version := strings.TrimSpace(w.sh(t, "%s show chart clone/dist/release/*.tgz | sed -n 's/^appVersion: //p'", tool("helm")))
	build := version + "+" + strings.TrimSpace(w.sh(t, "git -C clone rev-parse --short HEAD"))

	t.Run("the files", func(t *testing.T) { w.checkFiles(t, version, build) })
	t.Run("the source archive", func(t *testing.T) {
		Contains(t, w.sh(t, "tar xf clone/dist/release/*-source.tar.gz; make -C rdma-cm-plugin demo"), "Nothing is left behind")
		Contains(t, w.sh(t, "rdma-cm-plugin/bin/rdma-cm-plugin version"), build)
		Contains(t, w.sh(t, "cd rdma-cm-plugin; CI= go test -count 1 -v ./test/release -run 'UnderLoad|StoredState'"),
			"--- SKIP: TestUpgradeUnderLoad", "--- PASS: TestStoredStateOpensWhole/")
	})
	t.Run("the programs of the docs", w.checkProgramsOfTheDocs)
}

func builtFor(t *testing.T, program, system, arch string) {
	settings := Must(buildinfo.ReadFile(program))(t).Settings
	for _, want := range []debug.BuildSetting{{Key: "GOOS", Value: system}, {Key: "GOARCH", Value: arch}} {
		Equal(t, fmt.Sprint("whether ", program, " has ", want), slices.Contains(settings, want), true)
	}
}

// checkFiles follows ARCHES and SYSTEMS, as the Makefile does.
func (w workspace) checkFiles(t *testing.T, version, build string) {
	want := []string{"rdma-cm-plugin-" + version + ".tgz", "rdma-cm-plugin-" + version + "-image.tar", "rdma-cm-plugin-" + version + "-source.tar.gz"}
	unpack := func(program, system, arch string) string {
		archive := fmt.Sprintf("%s-%s-%s-%s.tar.gz", program, version, system, arch)
		want = append(want, archive)
		dir := TempDir(t)
		w.sh(t, "tar -C %s -xf clone/dist/release/%s", dir, archive)
		builtFor(t, filepath.Join(dir, program), system, arch)
		if system == runtime.GOOS && arch == runtime.GOARCH {
			Contains(t, w.sh(t, "%s/%s version", dir, program), program+" "+build+",")
		}
		return dir
	}
	for arch := range strings.FieldsSeq(cmp.Or(os.Getenv("ARCHES"), "amd64 arm64")) {
		dir := unpack("rdma-cm-plugin", "linux", arch)
		builtFor(t, dir+"/rdma-cm-plugin-cni", "linux", arch)
		builtFor(t, dir+"/rdma-cm-plugin-controller", "linux", arch)
		library := Must(elf.Open(dir + "/librdma-cm-preload.so"))(t)
		Equal(t, "the library's machine", library.Machine, map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[arch])
		OK(t, library.Close())
		for system := range strings.FieldsSeq(cmp.Or(os.Getenv("SYSTEMS"), "linux darwin")) {
			unpack("kubectl-rdma", system, arch)
		}
	}
	checked := strings.Fields(strings.ReplaceAll(w.sh(t, "cd clone/dist/release; sha256sum --check --strict SHA256SUMS"), ": OK", ""))
	Equal(t, "the files with checksums", slices.Sorted(slices.Values(checked)), slices.Sorted(slices.Values(want)))
	Contains(t, w.sh(t, "tar -xOf clone/dist/release/*-image.tar index.json"), fmt.Sprintf(`"org.opencontainers.image.ref.name": %q`, version))
	Contains(t, w.sh(t, "%s template clone/dist/release/*.tgz", tool("helm")), `image: "rdma-cm-plugin:`+version+`"`)
}

// checkProgramsOfTheDocs builds each whole program of the docs in a module of its own, and runs it in a pod.
func (w workspace) checkProgramsOfTheDocs(t *testing.T) {
	const module = "github.com/rdma-cm-plugin/rdma-cm-plugin"
	nodes := Must(testnet.New(w.dir+"/clone/bin/rdma-cm-plugin", TempDir(t)))(t)
	defer nodes.Close()
	pod := Must(Node(t, nodes, "node").AddPod("pod", "", "192.0.2.1/24"))(t)
	page := string(Must(os.ReadFile(w.dir + "/clone/docs/client.md"))(t))
	sections := strings.Split(page, "```go\npackage main\n")[1:]
	Equal(t, "the whole programs", len(sections), 2)
	for i, text := range sections {
		program, text, _ := strings.Cut(text, "```\n")
		_, text, _ = strings.Cut(text, "192.0.2.1\n")
		printed, _, _ := strings.Cut(text, "```\n")
		dir := fmt.Sprint("program-", i)
		OK(t, atomicfile.Write(w.dir+"/"+dir+"/main.go", []byte("package main\n"+program), 0o600))
		w.sh(t, "cd %s; sed 's#^module .*#module hello#' ../clone/go.mod > go.mod; cp ../clone/go.sum .; go mod edit -require %s@v0.0.0 -replace %[2]s=../clone; go build", dir, module)
		Equal(t, "the output of "+dir, Sh(t, pod.NS, "%s/%s/hello 192.0.2.1", w.dir, dir), printed)
	}
}
