package flowmap

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/workload"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var pictures = flag.String("pictures", "", "a folder for a picture of each page; sample.png is the README's")

func podsOf(namespace, app string, count int) (pods []*corev1.Pod) {
	for i := range count {
		pods = append(pods, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprint(app, "-", i), Labels: map[string]string{"app": app}}})
	}
	return pods
}

func newInput(scope string) *Input {
	return &Input{Scope: scope, Time: time.Date(2026, 1, 31, 8, 0, 0, 0, time.UTC)}
}

// connect adds both ends' flows. Port 0 is for QPs without a CM, and a nil to for the peer named outside.
func (in *Input) connect(from, to *corev1.Pod, outside string, port uint16, verdict nodeapi.Verdict) {
	out := nodeapi.Flow{Kind: nodeapi.Connected, Peer: outside, Verdict: verdict, QPs: 1}
	back := out
	if port != 0 {
		out.UsedCM, out.ServiceID = true, mad.SpaceTCP.Service(port)
		back = out
		out.Direction, back.Direction = "out", "in"
	}
	in.Flows = append(in.Flows, workload.Flow{Flow: &out, Own: from, Other: to})
	if to != nil {
		in.Flows = append(in.Flows, workload.Flow{Flow: &back, Own: to, Other: from})
	}
}

// sample has a job whose ranks talk in a ring and a tree, and one rank that its peers cannot reach.
func sample(ranks int) *Input {
	in := newInput("training")
	train, storage := podsOf("training", "train", ranks), podsOf("storage", "checkpoints", 3)
	for i, pod := range train {
		for step := 1; step < ranks; step *= 2 {
			in.connect(pod, train[(i+step)%ranks], "", 0, nodeapi.Allowed)
		}
		in.connect(pod, storage[i%3], "", 4420, nodeapi.Allowed)
	}
	for _, step := range []int{1, 2, 4} {
		in.Faults = append(in.Faults, Fault{Own: train[ranks/2-step], Other: train[ranks/2], Count: 1})
	}
	in.connect(podsOf("training", "loader", 1)[0], nil, "198.51.100.5", 20049, nodeapi.Allowed)
	in.connect(podsOf("training", "notebook", 1)[0], storage[0], "", 4420, nodeapi.Denied)
	in.connect(podsOf("training", "eval", 1)[0], storage[0], "", 4420, nodeapi.WouldDeny)
	return in
}

var hostileNames = []string{`</script><script>window.hacked=1</script>`, `"><img src=x onerror=window.hacked=1>`, `</title></svg><svg onload=window.hacked=1>`,
	`"]; n0 [URL="javascript:1"] \N \`, "&lt;b&gt;{{.}}<!--", "\x1b[2J\u202egnp.exe\n\xff", strings.Repeat("long", 5000)}

func hostile() *Input {
	in := newInput(hostileNames[0])
	in.Notes = hostileNames[:6]
	for _, name := range hostileNames {
		pods := podsOf(name, name, 2)
		in.connect(pods[0], pods[1], "", 0, nodeapi.Allowed)
		in.connect(pods[0], nil, name, 1, nodeapi.Denied)
	}
	return in
}

// tab is a page in Chromium.
type tab struct {
	t   *testing.T
	ctx context.Context

	mu sync.Mutex
	// troubles has the script's errors, and the requests for anything but the page.
	troubles []string
}

func openPage(t *testing.T, name string, in *Input) *tab {
	browser, err := exec.LookPath("chromium")
	if err != nil {
		Skip(t, "chromium is not installed")
	}
	var content bytes.Buffer
	OK(t, New(in).WriteHTML(&content))
	page := "file://" + filepath.Join(t.TempDir(), "map.html")
	OK(t, os.WriteFile(strings.TrimPrefix(page, "file://"), content.Bytes(), 0o600))

	// Chromium has no sandbox for root. It is to resolve no name, and so reaches no other machine.
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(browser), chromedp.WindowSize(1150, 1000), chromedp.WSURLReadTimeout(2*time.Minute),
		chromedp.Flag("no-sandbox", os.Getuid() == 0), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND"))
	ctx, stop := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(stop)
	ctx, _ = chromedp.NewContext(ctx)
	// Only a browser that is asked to close removes its files.
	t.Cleanup(func() { OK(t, chromedp.Cancel(ctx)) })
	b := &tab{t: t, ctx: ctx}
	OK(t, chromedp.Listen(ctx, func(event any) {
		b.mu.Lock()
		defer b.mu.Unlock()
		switch e := event.(type) {
		case *runtime.EventExceptionThrown:
			b.troubles = append(b.troubles, e.ExceptionDetails.Text)
		case *network.EventRequestWillBeSent:
			if e.Request.URL != page && !strings.HasPrefix(e.Request.URL, "data:") {
				b.troubles = append(b.troubles, e.Request.URL)
			}
		}
	}))
	OK(t, chromedp.Do(ctx, chromedp.Navigate(page)))
	if *pictures != "" {
		picture := Must(chromedp.Run(ctx, chromedp.FullScreenshot(100)))(t)
		OK(t, os.WriteFile(filepath.Join(*pictures, name+".png"), picture, 0o600))
	}
	t.Cleanup(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		Equal(t, "the page's troubles", b.troubles, nil)
	})
	return b
}

// ask gives an expression's value as text.
func (b *tab) ask(expression string) string {
	return Must(chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")")))(b.t)
}

// pointAt moves the mouse to a cell of the first matrix, and gives what the page then says.
func (b *tab) pointAt(row, column, ranks int) string {
	const find = `{ const m = document.querySelector("figure svg"); m.scrollIntoView(); m.getBoundingClientRect().toJSON() }`
	box := Must(chromedp.Run(b.ctx, chromedp.Evaluate[map[string]float64](find)))(b.t)
	at := func(rank int) float64 { return (float64(rank) + 0.5) * box["width"] / float64(ranks) }
	OK(b.t, chromedp.Do(b.ctx, chromedp.MouseEvent("mouseMoved", box["x"]+at(column), box["y"]+at(row))))
	return b.ask(`document.querySelector("output").textContent`)
}

// colourAt is that of a cell of the first matrix, as the browser has decoded it.
func (b *tab) colourAt(row, column int) string {
	return b.ask(fmt.Sprintf(`(() => { const c = new OffscreenCanvas(1, 1).getContext("2d"); c.drawImage(document.querySelector("image"), -%d, -%d);
		return "#" + [...c.getImageData(0, 0, 1, 1).data.slice(0, 3)].map(n => n.toString(16).padStart(2, "0")).join("") })()`, column, row))
}

func TestPage(t *testing.T) {
	b := openPage(t, "sample", sample(32))
	Contains(t, b.ask("document.body.innerText"), "38 pods in 5 workloads, and 1 other peer.", "denied: port 4420", "errors: 3",
		"training/train\t→\tstorage/checkpoints\t allowed\tport 4420\t32")
	Equal(t, "the lines", b.ask(`[...document.querySelectorAll("#ring > path")].map(p => p.getAttribute("class"))`), "allowed,allowed,allowed,would-deny,errors,denied")
	Equal(t, "a cell", b.pointAt(10, 2, 32), "train-10 → train-2")
}

func TestPageOfAThousandPods(t *testing.T) {
	in := sample(1000)
	for i := range 1000 {
		in.connect(podsOf("many", fmt.Sprint("app-", i), 1)[0], nil, "198.51.100.5", 20049, nodeapi.Allowed)
	}
	b := openPage(t, "large", in)
	Contains(t, b.ask("document.body.innerText"), "training/train: 1000 pods", "966 more workloads and peers are not drawn")
	Equal(t, "the denials that are drawn", b.ask(`document.querySelectorAll("#ring > path.denied").length`), "1")
	Equal(t, "the cells", []string{b.colourAt(499, 500), b.colourAt(0, 512), b.colourAt(0, 3)}, []string{failed.Colour(), allowed.Colour(), silent.Colour()})
	Equal(t, "the marks", b.ask(`document.querySelectorAll("figure circle").length`), "3")
	Equal(t, "a cell", b.pointAt(499, 500, 1000), "train-499 → train-500")
}

func TestHostileNamesStayTextInThePage(t *testing.T) {
	b := openPage(t, "hostile", hostile())
	shown := b.ask(`document.querySelector("table").textContent`)
	for _, name := range hostileNames[:6] {
		Contains(t, shown, text.Safe(name))
	}
	Contains(t, b.pointAt(0, 1, 2), "-0 → ")
	Equal(t, "what the names have done", b.ask(`[window.hacked, document.querySelectorAll("img, [onload], b").length, document.scripts.length]`), fmt.Sprint(",0,", 1+len(hostileNames)))
	Equal(t, "whether the page is too wide", b.ask("document.documentElement.scrollWidth > innerWidth"), "false")
}

func TestHostileNamesStayTextInDOT(t *testing.T) {
	if Err(exec.LookPath("dot")) != nil {
		Skip(t, "Graphviz is not installed")
	}
	var source bytes.Buffer
	OK(t, New(hostile()).WriteDOT(&source))
	cmd := exec.Command("dot", "-Tjson")
	cmd.Stdin = &source
	var graph struct {
		Objects []struct {
			URL   string
			Drawn []struct{ Text string } `json:"_ldraw_"`
		}
	}
	OK(t, json.Unmarshal(Must(cmd.Output())(t), &graph))
	Equal(t, "the nodes", len(graph.Objects), 2*len(hostileNames))
	var drawn []string
	for _, node := range graph.Objects {
		Equal(t, "a node's link", node.URL, "")
		for _, line := range node.Drawn {
			drawn = append(drawn, line.Text)
		}
	}
	for _, name := range hostileNames[:6] {
		Equal(t, "whether "+name+" is drawn as it is", slices.Contains(drawn, text.Safe(name)), true)
	}
}
