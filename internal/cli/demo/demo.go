// Package demo shows the project at work on a machine without RDMA hardware.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/pcap"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

type demo struct {
	out     io.Writer
	cluster *testnet.Cluster
}

// Run needs the right to make network namespaces; see testnet.Sandbox. If
// capture is not empty, the server pod's MADs are saved there.
func Run(ctx context.Context, out io.Writer, capture string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "rdma-cm-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	cluster, err := testnet.New(self, dir)
	if err != nil {
		return err
	}
	defer cluster.Close()
	err = (&demo{out, cluster}).run(ctx, capture)
	if ctx.Err() != nil {
		return errors.New("interrupted; nothing is left behind")
	}
	return err
}

func (d *demo) say(format string, args ...any) { fmt.Fprintf(d.out, "\n"+format+"\n", args...) }

// show runs a command in a namespace and prints it as if typed there.
func (d *demo) show(ctx context.Context, where string, ns *netns.NS, hidden []string, args ...string) error {
	out, err := testnet.Output(ns, exec.CommandContext(ctx, d.cluster.Binary, append(args, hidden...)...))
	fmt.Fprintf(d.out, "\n  %s$ rdma-cm-plugin %s\n", where, strings.Join(args, " "))
	for line := range strings.Lines(out) {
		fmt.Fprint(d.out, strings.TrimRight("  "+line, " \n"), "\n")
	}
	return err
}

const onlyStoragePort = `{"default": "deny", "rules": [{"action": "allow", "ports": [4420]}]}`

func (d *demo) build() (pods []*testnet.Pod, err error) {
	d.say("1. Two nodes start their agents, and the CNI plugin gives three pods a software VF each.\n")
	var nodes [2]*testnet.Node
	for i, name := range []string{"node-1", "node-2"} {
		nodes[i], err = d.cluster.AddNode(name)
		if err != nil {
			return nil, err
		}
	}
	for i, spec := range []struct {
		name, pkey string
		node       int
	}{{"trainer", "0x8001", 0}, {"storage", "0x8001", 1}, {"outsider", "0x8002", 0}} {
		address := fmt.Sprintf("192.0.2.%d", i+1)
		p, err := nodes[spec.node].AddPod(spec.name, fmt.Sprintf(`"pkey": %q, "policy": %s`, spec.pkey, onlyStoragePort), address+"/24")
		if err != nil {
			return nil, err
		}
		fmt.Fprintf(d.out, "  ADD %-8s on %s  %s  partition %s\n", spec.name, p.Node.Name, address, spec.pkey)
		pods = append(pods, p)
	}
	return pods, nil
}

func (d *demo) run(ctx context.Context, capture string) error {
	fmt.Fprintln(d.out, "This shows connection set-up, with real CM messages in RoCEv2 packets.\nMoving data takes an RDMA device; make lab does that in a guest.")
	pods, err := d.build()
	if err != nil {
		return err
	}
	trainer, storage, outsider := pods[0], pods[1], pods[2]
	recorded := func() error { return nil }
	if capture != "" {
		recorded, err = record(ctx, storage, capture)
		if err != nil {
			return err
		}
	}
	server, err := storage.Client()
	if err != nil {
		return err
	}
	defer server.Close()
	l, err := (&client.ListenConfig{Client: server}).Listen(ctx, ":4420")
	if err != nil {
		return err
	}
	go func() {
		for err := error(nil); err == nil; {
			_, err = l.Accept(ctx)
		}
	}()

	d.say("2. storage listens on port 4420, and trainer connects across the nodes.")
	ping := []string{"ping", "192.0.2.2", "--port", "4420", "--count"}
	if err := d.show(ctx, "trainer", trainer.NS, nil, append(ping, "3")...); err != nil {
		return err
	}
	d.say("3. outsider is on the same wire but in another partition, and is refused.")
	if d.show(ctx, "outsider", outsider.NS, nil, append(ping, "1")...) == nil {
		return errors.New("a pod of another partition was let in")
	}
	if err := d.show(ctx, "node-2", storage.Node.NS, []string{"--socket", string(storage.Node.Agent)}, "why"); err != nil {
		return err
	}
	if err := d.inspect(ctx, trainer); err != nil {
		return err
	}
	if err := d.showFlows(ctx, storage, trainer); err != nil {
		return err
	}
	_ = server.Close()
	for _, p := range pods {
		if _, err := p.CNI("DEL", "net1", `"bridge": "br0"`); err != nil {
			return err
		}
	}
	d.say("7. The pods are deleted and the agents stop. Nothing is left behind.")
	return recorded()
}

func (d *demo) inspect(ctx context.Context, pod *testnet.Pod) error {
	session, err := pod.Client()
	if err != nil {
		return err
	}
	defer session.Close()
	conn, err := (&client.Dialer{Client: session}).Dial(ctx, "192.0.2.2:4420")
	if err != nil {
		return err
	}
	d.say("4. trainer holds a connection open. The connection table has it, and the pings in time-wait.")
	socket := []string{"--socket", string(pod.Node.Agent)}
	if err := cmp.Or(d.show(ctx, "node-1", pod.Node.NS, socket, "conns"), conn.Disconnect(ctx)); err != nil {
		return err
	}
	d.say("5. It disconnects. The agent still has its message ladder.")
	return d.show(ctx, "node-1", pod.Node.NS, socket, "describe", nodeapi.ConnID(conn.Info().LocalID))
}

func (d *demo) showFlows(ctx context.Context, storage, trainer *testnet.Pod) error {
	d.say("6. The network's policy allows only port 4420. storage tries another, and both nodes remember who has talked to whom.")
	if d.show(ctx, "storage", storage.NS, nil, "ping", "192.0.2.1", "--port", "22", "--count", "1") == nil {
		return errors.New("a port that policy denies was reached")
	}
	for _, node := range []*testnet.Node{trainer.Node, storage.Node} {
		if err := d.show(ctx, node.Name, node.NS, []string{"--socket", string(node.Agent)}, "flows"); err != nil {
			return err
		}
	}
	return nil
}

// record captures until the pod is deleted, which wait waits for.
func record(ctx context.Context, pod *testnet.Pod, path string) (wait func() error, err error) {
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	w, err := pcap.NewWriter(file)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	started, done := make(chan struct{}), make(chan error, 1)
	go func() {
		err := nodeapi.Each(ctx, pod.Node.Agent, "capture", url.Values{"pod": {pod.Name}}, func() { close(started) }, w.Write)
		done <- errors.Join(err, file.Close())
	}()
	select {
	case <-started:
		return func() error { return <-done }, nil
	case err := <-done:
		return nil, err
	}
}
