//go:build kubernetes

package kubernetes

import (
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/oci"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// These stand in for OpenSSH, which is slow to shake hands in an emulated guest.
const (
	sshd = "#!/bin/sh\nexec busybox nc -ll -p 22 -e /bin/sh\n"
	ssh  = "#!/bin/sh\nwhile [ \"${1#-}\" != \"$1\" ]; do shift; done\nhost=$1\nshift\necho \"$*\" | busybox nc \"$host\" 22\n"
)

// mpiTools has this machine's Open MPI and UCX, without their parts for other fabrics.
func (c *cluster) mpiTools() oci.Image {
	t := c.t
	Sh(t, c.ns, "mpicc -o %s/allreduce %s/test/lab/testdata/allreduce.c", c.dir, Root())
	files := map[string]string{"/usr/bin/allreduce": c.dir + "/allreduce", "/usr/bin/mpirun": "/usr/bin/mpirun", "/bin/sh": "/bin/busybox",
		"/usr/sbin/sshd": c.write("sshd", sshd), "/usr/bin/ssh": c.write("ssh", ssh),
		"/etc/passwd": c.write("passwd", "root:x:0:0::/tmp:/bin/sh\n"), "/tmp/.keep": c.write("empty", "")}
	packaged := strings.Fields(Sh(t, c.ns, `dpkg -L $(dpkg-query -W -f '${db:Status-Abbrev} ${Package}\n' | awk '/^ii +(openmpi-|libopenmpi[0-9]|libpmix[0-9]|libucx0|(lib)?prrte)/ { print $2 }') |
		grep -v -e /doc/ -e /man/ -e ofi -e psm -e openib -e usnic -e mpi_java -e oshmem -e rocm -e cuda |
		while read -r file; do [ ! -f "$file" ] || echo "$file"; done`))
	for _, file := range slices.Concat(packaged, c.librariesOf(append(packaged, c.dir+"/allreduce"))) {
		files[file] = file
	}
	// UCX and Open MPI would pass Soft-RoCE over. test/lab has the same settings.
	return oci.Image{Files: files, Env: []string{"UCX_TLS=rc_verbs,ud_verbs,self", "UCX_UD_VERBS_ETH_DGID_CHECK=n", "OMPI_MCA_btl=self", "OMPI_MCA_osc=^ucx",
		"OMPI_MCA_pml_ucx_tls=any", "OMPI_MCA_pml_ucx_devices=any", "OMPI_MCA_hwloc_base_binding_policy=none"}}
}

// reader types a page's blocks of commands into one shell, in their order.
type reader struct {
	t      *testing.T
	shell  *Process
	input  io.Writer
	blocks []string
	typed  int
}

// newReader works in a folder that has the chart, and the examples with the name that their image has here.
func (c *cluster) newReader(page string) *reader {
	t := c.t
	r := &reader{t: t}
	for _, match := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(Must(os.ReadFile(Root()+"/"+page))(t)), -1) {
		r.blocks = append(r.blocks, match[1])
	}
	Sh(t, c.ns, "cd %s; ln -s %s/deploy .; cp -r %[2]s/examples .; sed -i 's|image: |&lab.invalid/|' examples/*", c.dir, Root())
	cmd := exec.Command("sh")
	cmd.Dir = c.dir
	cmd.Env = []string{"KUBECONFIG=" + c.dir + "/kubeconfig", "HOME=" + c.dir, "PATH=" + c.dir + "/bin:" + tool("") + ":/usr/bin:/bin"}
	r.input = Must(cmd.StdinPipe())(t)
	r.shell = Start(t, c.ns, cmd)
	return r
}

// enter returns the next block's output, and the status of its last command.
func (r *reader) enter() (output string, status int) {
	r.typed++
	before, end := len(r.shell.Output()), regexp.MustCompile(fmt.Sprintf(`block %d has ended with (\d+)\n`, r.typed))
	Must(fmt.Fprintf(r.input, "{\n%s} </dev/null 2>&1; echo block %d has ended with $?\n", r.blocks[0], r.typed))(r.t)
	defer func() { fmt.Printf("$ %s%s\n", r.blocks[0], r.shell.Output()[before:]) }()
	Eventually(r.t, "the commands end", func() bool { return end.MatchString(r.shell.Output()) })
	output = r.shell.Output()[before:]
	return output, Must(strconv.Atoi(end.FindStringSubmatch(output)[1]))(r.t)
}

// try goes on to the next block whatever the status.
func (r *reader) try() string {
	output, _ := r.enter()
	r.blocks = r.blocks[1:]
	return output
}

// next takes a block that must succeed.
func (r *reader) next(parts ...string) string {
	r.t.Helper()
	output, status := r.enter()
	Equal(r.t, "the status", status, 0)
	Contains(r.t, output, parts...)
	r.blocks = r.blocks[1:]
	return output
}

// look types a block that changes nothing until its output matches, as a reader who was too quick would.
func (r *reader) look(patterns ...string) (output string) {
	r.t.Helper()
	Eventually(r.t, fmt.Sprintf("the output has %q", patterns), func() bool {
		output, _ = r.enter()
		return !slices.ContainsFunc(patterns, func(p string) bool { return !regexp.MustCompile(p).MatchString(output) })
	})
	r.blocks = r.blocks[1:]
	return output
}

var mapFile = flag.String("map", "", "where TestClusterAdoptsAPolicy is to leave its last map")

func TestClusterAdoptsAPolicy(t *testing.T) {
	bePatient(t)
	Patience *= 2 // for two guests
	c := newCluster(t)
	c.moreTools = c.mpiTools()
	c.installKubectlPlugin()
	c.bootTwoNodes()
	c.addPolicyCRD()
	values := c.write("values.yaml", c.example("roce.yaml")+"image: {repository: lab.invalid/rdma-cm-plugin}\n"+apiServerEnv)
	c.run("helm install rdma-cm-plugin deploy/helm -n kube-system -f %s --wait --timeout 8m", values)

	r := c.newReader("docs/adopt.md")
	jobWorks := []string{"rank 0 has the sum 3", "rank 1 has the sum 3", "rdma-ping-2"}
	pings := func(output string) int { return strings.Count(output, "ping data: ") }
	r.next("has been upgraded")
	r.next("pod/stranger condition met")
	nodes := strings.Fields(c.run("kubectl get pods -l app=train -o jsonpath={.items[*].spec.nodeName}"))
	Equal(t, "the ranks' nodes", slices.Sorted(slices.Values(nodes)), []string{"node-1", "node-2"})
	// rping's status depends on a race of its own threads.
	Contains(t, r.try(), jobWorks...)

	r.look(`default/train-0 +both +default/train-1 \S+ +connected QP +allowed +\d+ +no +allreduce`, `default/train-1 +both +default/train-0 \S+ +datagram +allowed`,
		`default/train-0 +out +default/storage-\S+ \S+ +port 7174 +allowed +1 +yes +rping`, `default/storage-\S+ +in +default/train-0`, "wrote flows.html: 3 pods in 2 workloads")
	policies := r.next("name: rdma-storage", "name: rdma-train", "port: 4791", "port: 7174", "none of ")
	Equal(t, "whether it names a pod or an address", regexp.MustCompile(`train-\d|storage-|ipBlock`).MatchString(policies), false)

	r.next("rdma-train created")
	r.look(`default/storage-\S+ net1 +in audit mode.*rdma-storage`, `train-0 net1 +in audit mode.*rdma-train`, `train-1 net1 +in audit mode`)
	output := r.try()
	Contains(t, output, jobWorks...)
	Equal(t, "the pings, with the stranger's", pings(output), 4)
	output = r.look(`default/storage-\S+ +in +default/stranger \S+ +port 7174 +would-deny +1 .*MultiNetworkPolicy default/rdma-storage`)
	Equal(t, "the flows that would be denied", strings.Count(output, "would-deny"), 1)
	Fails(t, Err(c.try("kubectl", "", "rdma", "policy", "check", "-f", c.dir+"/policy.yaml")), "default/stranger", "1 of ")

	r.next("rdma-train annotated")
	Eventually(t, "the policies are enforced", func() bool { return strings.Count(c.run("kubectl rdma pods -o json"), `"restricted"`) == 3 })
	output = r.try()
	Contains(t, output, append(jobWorks, "RDMA_CM_EVENT_REJECTED")...)
	Equal(t, "the pings, without the stranger's", pings(output), 3)
	output = r.look(`default/storage-\S+ +in +default/stranger \S+ +port 7174 +denied`, `default/stranger +out .* denied .*the peer's policy`, "wrote flows.html")
	Equal(t, "whether the job had a denial", strings.Contains(output, "default/train"), false)
	Equal(t, "the blocks that are left", r.blocks, []string{})
	if *mapFile != "" {
		Sh(t, c.ns, "cp %s/flows.html %s", c.dir, *mapFile)
	}

	// The flows and their labels outlive the pods.
	Contains(t, c.run("kubectl rdma listeners")+c.run("kubectl rdma stats train-0"), "port 7174", " req ")
	c.run("kubectl delete -f %s/examples/mpi-and-storage.yaml --cascade=foreground", c.dir)
	Contains(t, c.run("kubectl rdma policy suggest"), "name: rdma-train", "app: storage")
}
