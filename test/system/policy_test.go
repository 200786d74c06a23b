package system

import (
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// policyFile returns its path, and a function that replaces it.
func policyFile(t *testing.T, content string) (string, func(string)) {
	file := filepath.Join(TempDir(t), "policy.yaml")
	write := func(text string) { OK(t, atomicfile.Write(file, []byte(text), 0o600)) }
	write(content)
	return file, write
}

func TestPolicy(t *testing.T) {
	t.Parallel()
	file, write := policyFile(t, "rules:\n- {action: deny, direction: out, ports: [1]}\n- {action: allow, namespaces: [other]}\n- {action: deny, direction: in, peers: [192.0.2.0/30], ports: [2-3]}\n")
	p := newPair(t, "--policy", file)
	Serve(t, p.cb, ":3")
	Fails(t, Err(dial(t, p.ca, ipB+":1")), "denied by rule 1 of the agent's policy")
	Fails(t, Err(dial(t, p.ca, ipB+":3")), "rejected", "denied by policy")
	Contains(t, cli(t, p.b.Node, "why")+p.b.Node.Log(), "denied by rule 3", `"msg":"denied"`)
	Contains(t, cli(t, p.a.Node, "why"), "the peer's policy denies it")
	near, far := p.connect(t)

	write("rules: [{action: maybe}]")
	Eventually(t, "the bad file is reported", func() bool { return strings.Contains(Must(p.a.Node.Status())(t).PolicyError, "rule 1") })
	Is(t, Err(dial(t, p.ca, ipB+":1")), cm.ErrDenied)

	// A partition is tied to its addresses, and may reach one peer outside it.
	storage := Client(t, Must(p.b.Node.AddPod("storage", `"policy": {"rules": [{"action": "deny", "ports": [2]}]}`, "192.0.2.200/24"))(t))
	Serve(t, storage, ":1")
	Serve(t, storage, ":2")
	write("disconnect: true\npartitions:\n- {pkey: 0x8001, addresses: [" + ipA + "], defaultPartitionPeers: [192.0.2.200]}\n")
	ended(t, near, client.ErrBroken)
	Eventually(t, "the peer hears", func() bool { return far.Err() != nil })
	Eventually(t, "the peer's agent has the new policy too", func() bool { return strings.Contains(p.b.Node.Log(), "policy reloaded") })
	Fails(t, Err(dial(t, p.ca, ipB+":3")), "the address ranges of partition 0x8001")
	Equal(t, "the partition", Must(dial(t, p.ca, "192.0.2.200:1"))(t).Info().Primary.PKey, mad.DefaultPKey)
	Fails(t, Err(dial(t, p.ca, "192.0.2.200:2")), "denied by policy")
	Contains(t, cli(t, p.b.Node, "why", "--pod", "storage"), "rule 1 of the network's policy")
}

func TestBadPolicyAtStartUp(t *testing.T) {
	t.Parallel()
	const blank = "rules:\n- action: allow\n  peers:\n"
	file, write := policyFile(t, blank)
	p := newPair(t, "--policy", file)
	n := p.a.Node
	Serve(t, p.cb, ":1")
	Contains(t, doctor(n), "rule 1: peers is blank", "every new connection is denied")
	Is(t, Err(dial(t, p.ca, ipB+":1")), cm.ErrDenied)

	write("rules: [{action: deny, ports: [2]}]")
	Eventually(t, "the good file is in force", func() bool { return Err(dial(t, p.ca, ipB+":1")) == nil && Must(n.Status())(t).PolicyError == "" })
	n.Stop(syscall.SIGKILL)
	write(blank)
	OK(t, n.Start())
	Contains(t, doctor(n), "the last good policy stays in force")
	Must(dial(t, p.ca, ipB+":1"))(t)
	Fails(t, Err(dial(t, p.ca, ipB+":2")), "denied by rule 1")
}

func TestPolicyStopsHandshakes(t *testing.T) {
	t.Parallel()
	file, write := policyFile(t, "default: allow")
	p, ctx := newPair(t, "--policy", file), Context(t)
	l, dialled := listen(t, p.cb, ":1"), make(chan error)
	go func() { dialled <- Err(dial(t, p.ca, ipB+":1")) }()
	request := Must(l.Next(ctx))(t)
	write("disconnect: true\nrules: [{action: deny, direction: in}]")
	_ = rejection(t, <-dialled)
	Fails(t, Err(request.Accept(ctx, nil, nil)))
	Contains(t, cli(t, p.b.Node, "why"), "the policy no longer allows it")
}

func TestPolicyCheck(t *testing.T) {
	t.Parallel()
	file, write := policyFile(t, "default: deny\nrules:\n- {action: deny, direction: in}\n- {action: allow, peers: [192.0.2.0/24], ports: [4420]}\n")
	check := func(arguments string, status int, parts ...string) {
		t.Helper()
		cmd := exec.Command(Binary(), append([]string{"policy", "check", file}, strings.Fields(arguments)...)...)
		out, _ := cmd.CombinedOutput()
		Contains(t, string(out), parts...)
		Equal(t, "the exit status with "+arguments, cmd.ProcessState.ExitCode(), status)
	}
	check("", 0, "the policy is valid: rules 2")
	check("--peer 192.0.2.7 --port 4420", 0, "rule 1 does not match: its direction is in", "allowed by rule 2")
	check("--peer 192.0.2.7 --port 1", 2, "rule 2 does not match: port 1 is not among its ports", "denied by the default")
	check("--peer 192.0.2.7 --port 4420 --direction in", 2, "denied by rule 1")
	check("--direction in", 1, "needs --peer and --port")
	write("default: allow\n---\ndefault: deny\n")
	check("", 1, file, "document 2")
}
