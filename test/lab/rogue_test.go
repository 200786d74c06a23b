//go:build lab

package lab

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// rogue is a run of testdata/rogueqp.c, which has the commands.
type rogue struct {
	*Process
	input io.Writer
	asked int
	// peer is its QP as another rogue's commands take it.
	peer string
}

// gidIndex is that of a pod's IPv4 address on RoCE. On InfiniBand it is -1, for no global route header, unless the port needs one.
func (h *host) gidIndex(t *testing.T) int {
	scope := h.scope(t)
	if scope.InfiniBand && !sharesLIDs() {
		return -1
	}
	at := slices.IndexFunc(scope.Addresses, func(a nodeapi.Address) bool { return a.IP.String() == h.ip })
	return int(scope.Addresses[at].GIDIndex)
}

func sharesLIDs() bool {
	setting, _ := os.ReadFile("/sys/module/softib/parameters/shared_lid") // it is not there on RoCE
	return strings.TrimSpace(string(setting)) == "Y"
}

func (h *host) rogue(t *testing.T) *rogue { return h.rogueOn(t, h.device(t), h.gidIndex(t)) }

func (h *host) rogueOn(t *testing.T, device string, gidIndex int) *rogue {
	cmd := h.command("%s %s %d", Bin("rogueqp"), device, gidIndex)
	cmd.Env = os.Environ() // it is a program without the library
	r := &rogue{input: Must(cmd.StdinPipe())(t)}
	r.Process = Start(t, h.ns, cmd)
	r.peer = r.ask(t, "self")
	return r
}

// tell does not wait for the answer.
func (r *rogue) tell(t *testing.T, format string, args ...any) {
	r.asked++
	Must(fmt.Fprintf(r.input, format+"\n", args...))(t)
}

func (r *rogue) ask(t *testing.T, format string, args ...any) string {
	t.Helper()
	r.tell(t, format, args...)
	r.Await(t, fmt.Sprintf("#%d ", r.asked))
	return regexp.MustCompile(fmt.Sprintf(`(?m)^#%d (.*)$`, r.asked)).FindStringSubmatch(r.Output())[1]
}

func (r *rogue) number(t *testing.T, format string, args ...any) float64 {
	t.Helper()
	return Must(strconv.ParseFloat(r.ask(t, format, args...), 64))(t)
}

// passes reports whether the gate lets the rogue name another's QP.
func (r *rogue) passes(t *testing.T, to *rogue) bool { return r.ask(t, "probe 1 %s", to.peer) == "1" }

// awaitGate waits until a change of policy has reached the kernel.
func (r *rogue) awaitGate(t *testing.T, to *rogue, isOpen bool) {
	t.Helper()
	Eventually(t, fmt.Sprint("the gate to ", to.peer, " is open: ", isOpen), func() bool { return r.passes(t, to) == isOpen })
}

// isKilled waits for its end.
func (r *rogue) isKilled(t *testing.T) bool { return r.Status(t) == -1 }

// writesTo connects the two, and has data flow.
func (r *rogue) writesTo(t *testing.T, target *rogue) {
	t.Helper()
	Equal(t, "the writer's connect", r.ask(t, "connect verbs %s", target.peer), "ok")
	Equal(t, "the target's connect", target.ask(t, "connect verbs %s", r.peer), "ok")
	Equal(t, "the start", r.ask(t, "send %s", target.ask(t, "memory")), "ok")
	target.receives(t)
}

func (r *rogue) receives(t *testing.T) {
	t.Helper()
	before := r.number(t, "count")
	Eventually(t, "data arrives", func() bool { return r.number(t, "count") > before+3 })
}

func (h *host) liveQPs(t *testing.T) int { return liveQPsOn(t, h, h.device(t)) }

// liveQPsOn counts those of programs that can carry data, as the kernel lists them.
func liveQPsOn(t *testing.T, h *host, device string) int {
	listed := Sh(t, h.ns, "rdma resource show qp link %s | grep -v 'comm \\[' || true", device)
	return strings.Count(listed, "state RTR") + strings.Count(listed, "state RTS")
}

func (h *host) awaitLiveQPs(t *testing.T, count int) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%d QPs are left", count), func() bool { return h.liveQPs(t) == count })
}
