// Package doctor examines a node or a pod, and gives each finding its fix. It changes nothing.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

type report struct{ nodeapi.Findings }

// Examine checks the pods that agent and filter show, and the node too unless agent is a pod's socket.
func Examine(ctx context.Context, agent nodeapi.Client, filter url.Values, cniDir string) []nodeapi.Finding {
	var r report
	inPod := agent == podproto.APISocket
	if inPod {
		r.library()
		r.lockedMemory()
	} else {
		status := r.agent(ctx, agent)
		if status != nil {
			r.storage(ctx, agent)
			r.kubernetes(ctx, agent)
		}
		r.install(cniDir)
		r.kernel(sysfs.Host, status)
		if status != nil && sysfs.Host.Loaded("ib_core") {
			r.gate(ctx, agent)
		}
		r.adapters(sysfs.Host)
		if status == nil {
			return r.Findings
		}
	}
	query := maps.Clone(filter)
	query.Set("isolation", "true")
	pods, err := nodeapi.Get[[]nodeapi.Pod](ctx, agent, "pods", query)
	if err != nil && inPod {
		r.Add(nodeapi.Fail, "agent", "if this lasts, end any program that holds "+podproto.APISocket+", or ask the node's operator", "%v", err)
	} else if err != nil {
		r.Add(nodeapi.Fail, "pods", "try again", "%v", err)
	} else if len(pods) == 0 && len(filter) > 0 {
		r.Add(nodeapi.Warn, "pods", "check the name, and that the pod runs on this node", "%s", view.NoPodMatches(filter))
	}
	for _, p := range pods {
		if p.SocketProblem != "" {
			r.Add(nodeapi.Fail, p.String(), "end that program (ss -xp in the pod names it); the agent takes the name within a second", "%s", p.SocketProblem)
		}
		if p.Quarantined {
			r.Add(nodeapi.Warn, p.String(), "the node's operator ends it with quarantine --release", "it is in quarantine, and can make no QP and no connection")
		}
		for i := range p.Scopes {
			r.scope(p.String(), &p.Scopes[i])
		}
		if inPod {
			r.variables(&p)
		}
	}
	return r.Findings
}

const endAudit = "once flows --denied shows nothing that you need, remove the policy's key or annotation for audit"

const askAgain = "try again, with the program of the agent's own release; if this lasts, see the agent's log"

func (r *report) storage(ctx context.Context, agent nodeapi.Client) {
	s, err := nodeapi.Get[nodeapi.Storage](ctx, agent, "storage", nil)
	if err != nil {
		r.Add(nodeapi.Fail, "state directory", askAgain, "it could not be examined: %v", err)
	}
	if s.WriteError != "" {
		r.Add(nodeapi.Fail, "state directory", "put that right; until then no pod can be added", "%s", s.WriteError)
	}
	for _, problem := range s.Records {
		r.Add(nodeapi.Fail, "records", "unless a newer release wrote it, delete the record's pod, or if that is gone, the file; "+
			"then check its VF's settings", "%s", problem)
	}
	for _, problem := range s.Evidence {
		r.Add(nodeapi.Warn, "evidence", "delete the file, or let it expire; why and describe pass over it", "%s", problem)
	}
	for _, problem := range s.Journals {
		r.Add(nodeapi.Warn, "journal", "restart the pod's programs; this clears with the pod, or with the next restart of the agent", "%s", problem)
	}
}

// kubernetes adds what only the agent can see: the kubelet, the runtime and the controller.
func (r *report) kubernetes(ctx context.Context, agent nodeapi.Client) {
	found, err := nodeapi.Get[nodeapi.Findings](ctx, agent, "findings", nil)
	if err != nil {
		r.Add(nodeapi.Fail, "Kubernetes", askAgain, "the kubelet, the runtime and the controller could not be examined: %v", err)
	}
	r.Findings = append(r.Findings, found...)
}

// agent gives nil if there is none.
func (r *report) agent(ctx context.Context, agent nodeapi.Client) *nodeapi.Status {
	s, err := nodeapi.Get[nodeapi.Status](ctx, agent, "status", nil)
	if err != nil {
		r.Add(nodeapi.Fail, "agent", "start it with Helm or rdma-cm-plugin agent, or give --socket", "%v", err)
		return nil
	}
	r.Add(nodeapi.OK, "agent", "", "version %s, with %d pods and %d endpoints", s.Version, s.Pods, s.Endpoints)
	if s.Restoring > 0 {
		r.Add(nodeapi.Warn, "agent", "wait; the largest take some seconds", "%d pods are still being restored", s.Restoring)
	}
	for _, problem := range s.Unserved {
		r.Add(nodeapi.Fail, "unserved", "put that right; the pod's connections are kept meanwhile", "%s", problem)
	}
	if s.JournalError != "" {
		r.Add(nodeapi.Fail, "journal", "free space in the state directory, and do not restart the agent until this clears", "%s", s.JournalError)
	}
	if s.PolicyError != "" {
		r.Add(nodeapi.Fail, "policy", "correct the file; rdma-cm-plugin policy check FILE tests one", "%s", s.PolicyError)
	}
	if s.PolicyAudited {
		r.Add(nodeapi.Warn, "audit mode", endAudit, "the agent's policy is in audit mode, so only its partitions refuse anything")
	}
	if s.AwaitingPolicy > 0 {
		r.Add(nodeapi.Fail, "policy by label", "if this lasts, check the controller and that it reaches the API server",
			"%d attachments can make no connection, since the controller has not said which policies select them", s.AwaitingPolicy)
	}
	if s.AuditError != "" {
		r.Add(nodeapi.Fail, "audit log", "put that right; until then its lines are lost", "%s", s.AuditError)
	}
	if s.Full != "" {
		r.Add(nodeapi.Warn, "agent", "delete a pod, or raise the setting", "%s", s.Full)
	}
	return &s
}

func (r *report) install(cniDir string) {
	path := filepath.Join(cniDir, "rdma-cm-plugin")
	if _, err := exec.LookPath(path); err != nil {
		r.Add(nodeapi.Fail, "CNI plugin", "run rdma-cm-plugin install, or give the runtime's folder as --cni-bin-dir", "%s is missing or not executable", path)
	} else {
		r.Add(nodeapi.OK, "CNI plugin", "", "%s", path)
	}
}

func (r *report) kernel(sys sysfs.FS, status *nodeapi.Status) {
	exclusive, err := netns.ExclusiveRDMA()
	if err != nil {
		r.Add(nodeapi.Warn, "modules", "for real QPs run: modprobe -a ib_umad ib_uverbs", "the kernel has no RDMA subsystem, so only the udp transport works")
		return
	}
	for _, module := range []string{"ib_umad", "ib_uverbs"} {
		if sys.Loaded(module) {
			r.Add(nodeapi.OK, "modules", "", "%s is loaded", module)
		} else {
			r.Add(nodeapi.Fail, "modules", "modprobe "+module, "%s is not loaded", module)
		}
	}
	if exclusive {
		r.Add(nodeapi.OK, "namespace mode", "", "exclusive: each pod sees only its own RDMA device")
	} else {
		r.Add(nodeapi.Warn, "namespace mode", "unless you use Soft-RoCE or macvlan, run before any pod starts: rdma system set netns exclusive",
			"shared: every pod can list every RDMA device")
	}
	switch {
	case status == nil:
	case status.AgentsOnly != "":
		r.Add(nodeapi.Fail, "kernel peers", "put that right; running pods follow within ten seconds",
			"pods can use neither the standard CM class nor the kernel's CM, and so reach only peers that have an agent: %s", status.AgentsOnly)
	case sys.Loaded("ib_cm"):
		r.Add(nodeapi.OK, "kernel peers", "", "ib_cm is loaded, so the kernel's CM carries connections with peers that have no agent")
	default:
		r.Add(nodeapi.OK, "kernel peers", "", "ib_cm is not loaded, so the agent has the standard CM class, and reaches any peer itself")
	}
}

func (r *report) adapters(sys sysfs.FS) {
	pfs := sys.PFs()
	if len(pfs) == 0 {
		r.Add(nodeapi.Warn, "VFs", "echo 8 > /sys/class/net/PF/device/sriov_numvfs", "no device has virtual functions, so only software VFs work")
	}
	for _, pf := range pfs {
		if sys.LacksIPoIB(pf) {
			r.Add(nodeapi.Fail, "modules", "modprobe ib_ipoib", "ib_ipoib is not loaded, so the InfiniBand function %s and its VFs have no interface", pf)
			continue
		}
		vfs := sys.VFs(pf)
		free := slices.DeleteFunc(slices.Clone(vfs), func(vf sysfs.PCI) bool { return sys.Netdev(vf) == "" })
		r.Add(nodeapi.OK, "VFs", "", "%s (%s) has %d, of which %d are on the host", sys.Netdev(pf), pf, len(vfs), len(free))
		for _, port := range sys.RDMAPorts(cmp.Or(sys.RDMADevice(pf), "none")) {
			if port.Active() {
				r.Add(nodeapi.OK, "port", "", "%s/%d is active", port.Device, port.Num)
			} else {
				r.Add(nodeapi.Fail, "port", "check the cable, that the PF is up, and on InfiniBand that a subnet manager runs", "%s/%d is not active", port.Device, port.Num)
			}
		}
	}
}

func (r *report) scope(pod string, s *nodeapi.Scope) {
	name := pod + " " + s.Interface
	var addresses []string
	for _, a := range s.Addresses {
		if !a.IP.IsLinkLocalUnicast() {
			addresses = append(addresses, fmt.Sprintf("%v at GID index %d", cmp.Or(a.IP, a.GID.IP()), a.GIDIndex))
		}
	}
	switch {
	case s.Problem != "":
		r.Add(nodeapi.Fail, name, "put that right, or delete the pod", "%s", s.Problem)
	case !s.Up:
		r.Add(nodeapi.Fail, name, "check the physical function's link, and the network's link_state", "the link is down")
	case len(addresses) == 0:
		r.Add(nodeapi.Warn, name, `give the network an "ipam" section`, "it has no address, and so no GID")
	default:
		r.Add(nodeapi.OK, name, "", "%s over %s, %s mode, P_Key %v at index %d, %s",
			cmp.Or(s.RDMADevice, "no RDMA device"), s.Transport, s.WireMode, s.PKey, s.PKeyIndex, strings.Join(addresses, ", "))
	}
	if s.Fallback != "" {
		r.Add(nodeapi.Warn, name, `load the VF's RDMA driver, or set "softRoCE"; without "allowUDP" no such pod starts`, "%s", s.Fallback)
	}
	if s.OtherPeers == nodeapi.NoCM {
		r.Add(nodeapi.Fail, name, "put that right on the node", "it can use neither the standard CM class nor the kernel's CM, and so reaches only peers that have an agent: %s", s.NoKernelCM)
	}
	if s.Up && s.NoCarrier {
		r.Add(nodeapi.Warn, name, `if this lasts, give the partition the flag "ipoib" in the subnet manager; if it has that, make the pod anew`,
			"its port is active, but the interface has no carrier, so no IP address can be reached through it")
	}
	if s.InfiniBand && s.PKeyIndex != 0 {
		r.Add(nodeapi.Warn, name, `for NVSHMEM, have the subnet manager put the partition first, as OpenSM's flag "indx0" does`,
			"its P_Key is at index %d, and NVSHMEM always uses index 0; NCCL, UCX and programs that use a CM are not affected", s.PKeyIndex)
	}
	if len(s.Audited) > 0 {
		r.Add(nodeapi.Warn, name, endAudit, "in audit mode, and so not enforced: %s", strings.Join(s.Audited, ", "))
	}
	r.scopeGate(name, s.Gate)
	r.isolation(name, s)
	for _, problem := range s.RailProblems {
		r.Add(nodeapi.Fail, name, "make the pod anew, with its addresses from IPAM; or set arp_ignore=1, arp_announce=2 and a source route for each interface", "%s", problem)
	}
}
