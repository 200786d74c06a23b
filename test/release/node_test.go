package release

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// socket is a node's or a pod's for HTTP.
type socket struct {
	name, address string
	ns            *netns.NS
}

func nodeSocket(n *testnet.Node) socket { return socket{"node", string(n.Agent), n.NS} }

func podSocket(p *testnet.Pod) socket { return socket{"pod", "@rdma-cm-api", p.NS} }

func (s socket) ask(t *testing.T, method, path string) (status int, body string) {
	var c net.Conn
	OK(t, s.ns.Do(func() (err error) {
		c, err = net.Dial("unix", s.address)
		return err
	}))
	defer c.Close()
	fmt.Fprintf(c, "%s %s HTTP/1.0\r\n\r\n", method, path)
	response, err := http.ReadResponse(bufio.NewReader(c), nil)
	OK(t, err)
	defer response.Body.Close()
	if path == endless {
		return response.StatusCode, ""
	}
	return response.StatusCode, string(Must(io.ReadAll(response.Body))(t))
}

const endless = "/v1/capture"

func (s socket) get(t *testing.T, path string) string {
	_, body := s.ask(t, http.MethodGet, path)
	return body
}

// has tells a route's own refusal from the one for a route that does not exist.
func (s socket) has(t *testing.T, method, path string) (status int, found bool) {
	const unknown = "/no/such/route"
	unknownStatus, unknownBody := s.ask(t, method, unknown)
	status, body := s.ask(t, method, path)
	return status, status != unknownStatus || strings.ReplaceAll(body, path, unknown) != unknownBody
}

// workload is one node, on which a release's Go client holds a connection from a to b. One dial has failed.
type workload struct {
	a, b   *testnet.Pod
	connID string
	// added is what the plugin printed for another pod.
	added string
}

func startWorkload(t *testing.T, r Release, binary string) workload {
	c := Cluster(t)
	c.Binary = binary
	// An early retry would add to the counters of one version only.
	n := Node(t, c, "node", "--retry-floor", "0", "--pprof", "--shared-pod-rate", "100000000")
	w := workload{a: Must(n.AddPod("a", tenant, ipA+"/24"))(t), b: Must(n.AddPod("b", tenant, ipB+"/24"))(t)}
	listen(t, r.Binary(), w.b)
	hold(t, r, w.a, ipB)
	Fails(t, Err(run(w.a, r.Binary(), "ping", ipB, "--port", "1")), "rejected")
	Eventually(t, "both ends are established", func() bool { return len(EstablishedConns(t, n)) == 2 })
	w.connID = Get[[]nodeapi.Conn](t, n, "conns", "pod=a&state=established")[0].ID
	w.added = Must(Must(n.NewPod("c"))(t).CNI("ADD", "net1", bridged))(t)
	return w
}

// answers ends by clearing the counters.
func (w workload) answers(t *testing.T, documented []string) facts {
	f, sockets := facts{}, []socket{nodeSocket(w.a.Node), podSocket(w.a)}
	present := strings.NewReplacer("/ID", "/"+w.connID, "CONTAINER/INTERFACE", "a/net1")
	absent := strings.NewReplacer("/ID", "/00000001", "CONTAINER/INTERFACE", "absent/net1")
	for _, method := range []string{http.MethodGet, http.MethodPut, http.MethodDelete} {
		for _, s := range sockets {
			for _, route := range documented {
				path := absent.Replace(route)
				if method == http.MethodGet {
					path = present.Replace(route)
				}
				status, found := s.has(t, method, path)
				if !found {
					continue
				}
				f.add("%s answers %s %s with %d", s.name, method, route, status)
				if method == http.MethodGet && strings.HasPrefix(route, "/v1/") && route != endless {
					f.addShape(t, s.name+" "+route, s.get(t, path))
				}
			}
		}
	}
	for _, filter := range []string{"pod=a", "namespace=default", "namespace=other", "pkey=0x8001", "pkey=0x8002", "peer=" + ipB} {
		f.add("%s selects %d connections", filter, len(Get[[]nodeapi.Conn](t, w.a.Node, "conns", "state=established&"+filter)))
	}
	return f
}

func (w workload) metrics(t *testing.T) facts {
	parser, f := expfmt.NewTextParser(model.LegacyValidation), facts{}
	for name, family := range Must(parser.TextToMetricFamilies(strings.NewReader(nodeSocket(w.a.Node).get(t, "/metrics"))))(t) {
		if !strings.HasPrefix(name, "rdma_cm_") {
			continue
		}
		for _, series := range family.GetMetric() {
			var labels []string
			for _, label := range series.GetLabel() {
				labels = append(labels, label.GetName()+"="+label.GetValue())
			}
			// A refused attempt stays in time-wait for a while, and so may be gone in one version's run.
			if !strings.Contains(fmt.Sprint(labels), "TIMEWAIT") {
				f.add("%s%v is a %v", name, labels, family.GetType())
			}
			for _, bucket := range series.GetHistogram().GetBucket() {
				f.add("%s has a bucket up to %v", name, bucket.GetUpperBound())
			}
		}
	}
	return f
}

// printed has the JSON of a version's commands and of the workload's plugin.
func (w workload) printed(t *testing.T, binary string) facts {
	f := facts{}
	f.addShape(t, "ADD", w.added)
	for _, command := range [][]string{{"pods"}, {"listeners"}, {"conns"}, {"why"}, {"stats"}, {"describe", w.connID}, {"doctor"}} {
		cmd := exec.Command(binary, append(command, "--socket", string(w.a.Node.Agent), "-o", "json")...)
		cmd.Stderr = io.Discard
		out, _ := testnet.Output(w.a.Node.NS, cmd) // doctor fails, for want of an installed plugin
		f.addShape(t, command[0], out)
	}
	return f
}

func TestRoutesJSONAndMetrics(t *testing.T) {
	EachRelease(t, func(t *testing.T, r Release) {
		released, today := startWorkload(t, r, r.Binary()), startWorkload(t, r, Binary())
		kept(t, released.metrics(t), today.metrics(t), "rdma_cm_messages_total[direction=sent namespace=default pod=a type=req] is a COUNTER")
		want := released.printed(t, r.Binary())
		for _, binary := range []string{Binary(), r.Binary()} {
			kept(t, want, today.printed(t, binary), "describe has .attributes.primary.pkey, a string", "ADD has .interfaces[].mac, a string")
		}
		var documented []string
		for _, route := range regexp.MustCompile("[` ](/[\\w/-]+)[`?]").FindAllStringSubmatch(read(t, r.Source(t), "docs/node-api.md"), -1) {
			documented = append(documented, route[1])
		}
		kept(t, released.answers(t, documented), today.answers(t, documented),
			"node answers PUT /v1/attachments/CONTAINER/INTERFACE with 400", "pod answers DELETE /v1/conns/ID with 404", "node answers GET /debug/pprof/ with 200",
			"node /v1/why has [].reason, a string", "pod=a selects 1 connections")
	})
}
