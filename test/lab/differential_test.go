//go:build lab

package lab

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var sequences = flag.Int("sequences", 20, "how many random call sequences TestDifferential runs")

// Each script connects within one namespace, so one process is both ends.
const (
	listening = "create 0 tcp; bind 0 any6 7000; listen 0; "
	routed    = listening + "create 1 tcp; resolve 1 own4 7000; route 1; "
	requested = routed + "connect 1 5; "
	replied   = requested + "accept 10 7; "
	connected = replied + "establish 1; "
	allAttrs  = "attr 1 1; attr 1 2; attr 1 3; attr 10 1; attr 10 2; attr 10 3; "
)

var edgeCases = map[string]string{
	"life":             routed + "names 1; attr 1 1; connect 1 5; " + allAttrs + "names 10; accept 10 7; " + allAttrs + "establish 1; " + allAttrs + "disconnect 1; disconnect 10; " + allAttrs + "wait 2000; disconnect 1",
	"ipv6":             listening + "create 1 tcp; resolve 1 own6 7000; route 1; connect 1 0; accept 10 0; names 1; names 10; attr 1 2",
	"options":          listening + "create 1 tcp; tos 1 104; acktimeout 1 12; resolve 1 own4 7000; route 1; connect 1 0; accept 10 0; names 1; " + allAttrs + "option 1 0 4; option 1 1 1; option 1 9 4; afonly 1 1; reuse 1 0; reuse 0 1",
	"sizes":            routed + "connect 1 57; connect 1 255; connect 1 56; reject 10 149; accept 10 197; accept 10 0",
	"reject":           requested + "reject 10 9; reject 10 0; accept 10 0; connect 1 0; disconnect 1; attr 1 1",
	"reject the reply": replied + "reject 1 3; establish 1",
	"no listener":      "create 1 tcp; resolve 1 own4 7001; route 1; connect 1 0; names 1",
	"destroy":          requested + "destroy 1; accept 10 0; create 1 tcp; resolve 1 own4 7000; route 1; connect 1 0; destroy 0; destroy 11",
	"destroy when up":  connected + "destroy 10; disconnect 1; wait 2000",
	"notify":           requested + "notify 10; accept 10 0; notify 10; notify 10; establish 1; notify 1",
	"out of order":     "create 0 tcp; route 0; connect 0 0; accept 0 0; reject 0 0; disconnect 0; attr 0 1; notify 0; listen 0; listen 0; names 0; bind 0 any4 1; resolve 0 own4 1; create 1 bad",
	"addresses":        "create 0 tcp; bind 0 absent4 7000; bind 0 link6 7000; bind 0 own4 0; names 0; bind 0 own4 0; resolve 0 own6 1; create 1 tcp; resolve 1 far4 1; names 1; resolve 1 absent4 1; wait 1500; route 1",
	"ports": "create 0 tcp; create 1 tcp; create 2 tcp; create 3 udp; create 4 tcp; bind 0 own4 7000; bind 1 own4 7000; bind 1 any4 7000; bind 1 any6 7000; bind 1 own6 7000; " +
		"afonly 2 1; bind 2 any6 7000; bind 3 own4 7000; bind 4 lo4 7000; destroy 0; bind 4 lo4 7000",
	"reuse":       "create 0 tcp; create 1 tcp; create 2 tcp; reuse 0 1; reuse 1 1; bind 0 own4 7000; bind 1 own4 7000; bind 2 own4 7000; listen 0; destroy 1; listen 0; reuse 2 1; bind 2 own4 7000",
	"ipv6 only":   "create 0 tcp; afonly 0 1; bind 0 any6 7000; listen 0; create 2 tcp; bind 2 any4 7000; listen 2; create 1 tcp; resolve 1 own4 7000; route 1; connect 1 0; destroy 2; names 10",
	"migrate":     requested + "migrate 10; migrate 1; migrate 0; accept 10 0; establish 1; migrate 1; disconnect 10",
	"datagram":    "create 0 udp; bind 0 any4 7000; listen 0; create 1 udp; acktimeout 1 3; resolve 1 own4 7000; attr 1 1; route 1; connect 1 181; connect 1 9; names 10; attr 10 2; accept 10 4; attr 1 3; disconnect 1",
	"no datagram": "create 0 udp; bind 0 any4 7000; listen 0; create 1 udp; resolve 1 own4 7000; route 1; connect 1 0; reject 10 2; create 2 udp; resolve 2 own4 7001; route 2; connect 2 0",
	"multicast": "create 0 udp; join 0 239.1.2.3; bind 0 own4 0; leave 0 239.1.2.3; join 0 239.1.2.3; join 0 239.1.2.4; attr 0 1; leave 0 239.1.2.3; migrate 0; destroy 0; " +
		"create 1 tcp; bind 1 own4 0; join 1 239.1.2.3; create 2 udp; bind 2 own4 0; resolve 2 239.1.2.3 0; join 2 239.1.2.3",
	"descriptor": "create 0 tcp; poll 0; edges 0 5; channels 0 20; command 0 26; command 0 1000",
	"bound alike": "create 0 tcp; create 1 tcp; create 2 tcp; create 3 tcp; bind 0 own4 0; bind 1 own4 0; bind 2 own6 0; bind 3 any4 0; names 1; names 3; " +
		"resolve 0 own4 1; resolve 1 own4 2; resolve 2 own4 1; resolve 3 own4 1; names 1; names 3; resolve 1 own4 1",
	"cancellation":          "create 0 tcp; cancel 0 7000; bind 0 any4 7000",
	"mapped addresses":      listening + "create 1 tcp; bind 1 mapped4 7001; names 1; create 2 tcp; resolve 2 mapped4 7000; wait 1500; names 2; route 2; connect 2 0; names 10",
	"largest ACK timeout":   listening + "create 1 tcp; acktimeout 1 31; resolve 1 own4 7000; route 1; names 1; connect 1 0; accept 10 0; names 10; " + allAttrs,
	"ACK timeout too large": listening + "create 1 tcp; acktimeout 1 255; resolve 1 own4 7000; route 1; names 1; connect 1 0; accept 10 0; " + allAttrs,
	"crossed disconnects":   connected + "cross 1 10; disconnect 1; disconnect 10; wait 2000",
	"traffic class":         "create 0 tcp; tos 0 32; bind 0 any4 7000; listen 0; create 1 tcp; resolve 1 own4 7000; route 1; tos 1 64; connect 1 0; tos 10 96; accept 10 0; " + allAttrs,
	"port spaces":           "create 0 ib; bind 0 any4 7000; listen 0; create 1 ib; resolve 1 own4 7000; route 1; connect 1 1; accept 10 1; create 2 ipoib; bind 2 any4 7000; create 3 tcp; bind 3 anyib 7000; names 3; listen 3; create 4 udp; bind 4 anyib 7000",
}

// newerCases need rdma-core 65.
var newerCases = map[string]string{
	"own events":    "create 0 tcp; user 0 18; user 0 9; addrinfo 0 7000; wait 3000",
	"life under 65": edgeCases["life"],
}

func randomScript(seed uint64) string {
	r := rand.New(rand.NewPCG(seed, 0))
	script := []string{listening, routed, requested, replied, connected}[r.IntN(5)]
	calls := []string{"create # tcp", "bind # own4 7000", "bind # any4 7001", "resolve # own4 7000", "route #", "listen #", "connect # 3", "accept # 4", "accept # 4",
		"reject # 2", "establish #", "establish #", "disconnect #", "disconnect #", "notify #", "migrate #", "destroy #", "attr # 1", "attr # 2", "attr # 3", "names #", "reuse # 1", "tos # 8"}
	for range 16 {
		script += strings.Replace(calls[r.IntN(len(calls))], "#", []string{"0", "1", "1", "1", "2", "10", "10", "10"}[r.IntN(8)], 1) + "; "
	}
	return script
}

// knownDifferences rewrites the kernel's output; docs/compatibility.md gives the reasons.
var knownDifferences = strings.NewReplacer("access 0x30e", "access 0xe", "life 30", "life 22", "psn 0/1 depth 1/0 rnr 0 timeout 31", "psn 0/1 depth 1/0 rnr 0 timeout 23")

func TestDifferential(t *testing.T) {
	l := newLab(t)
	pod := l.pod(t, 0, 0, softRoCE)
	k := l.kernel(t, 1)
	linked(t, pod, k)
	scripts := maps.Clone(edgeCases)
	maps.Copy(scripts, newerCases)
	for seed := range *sequences {
		scripts[fmt.Sprint("seed ", seed)] = randomScript(uint64(seed))
	}
	for _, name := range slices.Sorted(maps.Keys(scripts)) {
		t.Run(name, func(t *testing.T) {
			var want, got []string
			program := "cmtrace"
			if newerCases[name] != "" {
				program = "cmtrace65"
			}
			// An event that is merely late shows under the next call, so a difference must survive a slower run.
			for _, quiet := range []string{"50", "300"} {
				run := func(h *host, library string) *Process {
					cmd := exec.Command(Bin(program), h.ip, h.ipv6, quiet)
					cmd.Env, cmd.Stdin = []string{"LD_PRELOAD=" + library}, strings.NewReader(strings.ReplaceAll(strings.TrimSuffix(scripts[name], "; "), "; ", "\n"))
					return Start(t, h.ns, cmd)
				}
				theirs, ours := run(k, ""), run(pod, Preload())
				if want, got = strings.Split(knownDifferences.Replace(theirs.Wait(t)), "\n"), strings.Split(ours.Wait(t), "\n"); slices.Equal(want, got) {
					return
				}
			}
			t.Errorf("%s\n-kernel +ours:\n%s", scripts[name], cmp.Diff(want, got))
		})
	}
}
