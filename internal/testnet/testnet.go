// Package testnet builds a cluster out of network namespaces, for the demo, the
// tests and the benchmarks. Its agents and its CNI plugin are the real binary.
// The namespaces have no names, so they end with the process.
package testnet

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Cluster is nodes joined by one switch.
type Cluster struct {
	// Binary is rdma-cm-plugin; Dir takes the nodes' sockets, state and logs.
	Binary, Dir string
	Switch      *netns.NS

	mu    sync.Mutex
	nodes []*Node
	pods  []*Pod
}

// Node is a namespace with a bridge named Bridge, and an agent.
type Node struct {
	Cluster *Cluster
	Name    string
	NS      *netns.NS
	Agent   nodeapi.Client
	// Flags are added to the agent's at every Start.
	Flags   []string
	process *exec.Cmd
	exited  chan struct{}
}

// Bridge is each node's.
const Bridge = "br0"

// New makes a cluster without nodes.
func New(binary, dir string) (*Cluster, error) {
	ns, err := netns.New()
	if err != nil {
		return nil, fmt.Errorf("making a network namespace: %w", err)
	}
	c := &Cluster{Binary: binary, Dir: dir, Switch: ns}
	return c, ns.Do(addBridge)
}

func addBridge() error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Flags = Bridge, net.FlagUp
	// Bridges need no addresses, and their IPv6 chatter would be noise in captures.
	_ = os.WriteFile("/proc/sys/net/ipv6/conf/default/disable_ipv6", []byte("1"), 0)
	return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs})
}

func joinBridge(name string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	bridge, err := netlink.LinkByName(Bridge)
	if err != nil {
		return err
	}
	return cmp.Or(netlink.LinkSetMaster(link, bridge), netlink.LinkSetUp(link))
}

// AddNode makes a node and starts its agent.
func (c *Cluster) AddNode(name string, flags ...string) (*Node, error) {
	ns, err := netns.New()
	if err != nil {
		return nil, err
	}
	n := c.Adopt(name, ns, flags...)
	if err := ns.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = "uplink"
		veth := netlink.NewVeth(attrs)
		veth.PeerName = name
		if err := cmp.Or(addBridge(), netlink.LinkAdd(veth), joinBridge("uplink")); err != nil {
			return err
		}
		peer, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		return c.Switch.TakeLink(peer, name)
	}); err != nil {
		return nil, err
	}
	if err := c.Switch.Do(func() error { return joinBridge(name) }); err != nil {
		return nil, err
	}
	// The kernel tells a bridge of a new carrier within a second, or as soon as someone looks.
	for ns, name := range map[*netns.NS]string{ns: "uplink", c.Switch: name} {
		if err := ns.Do(func() error { _, err := netlink.LinkByName(name); return err }); err != nil {
			return nil, err
		}
	}
	return n, n.Start()
}

// Adopt makes a node of an existing namespace, and does not start its agent.
func (c *Cluster) Adopt(name string, ns *netns.NS, flags ...string) *Node {
	n := &Node{Cluster: c, Name: name, NS: ns, Agent: nodeapi.Client(filepath.Join(c.Dir, name+".sock")), Flags: flags}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nodes = append(c.nodes, n)
	return n
}

// Close kills the agents and lets the namespaces go.
func (c *Cluster) Close() {
	for _, n := range c.nodes {
		n.Stop(syscall.SIGKILL)
		n.NS.Close()
	}
	for _, p := range c.pods {
		p.NS.Close()
	}
	c.Switch.Close()
}

// StateDir is the agent's and the plugin's.
func (n *Node) StateDir() string { return filepath.Join(n.Cluster.Dir, n.Name) }

// Log is what the node's agents have written.
func (n *Node) Log() string {
	b, _ := os.ReadFile(n.StateDir() + ".log")
	return string(b)
}

// PID is the agent's.
func (n *Node) PID() int { return n.process.Process.Pid }

// Start runs a command in a namespace. It dies with this process.
func Start(ns *netns.NS, cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return ns.Do(cmd.Start)
}

// Start starts the agent, and waits until it has restored its pods.
func (n *Node) Start() error {
	return n.StartUntil(func(s nodeapi.Status) bool { return s.Restoring == 0 })
}

// StartUntil starts the agent, and waits until it answers with such a status.
func (n *Node) StartUntil(isReady func(nodeapi.Status) bool) error {
	log, err := os.OpenFile(n.StateDir()+".log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(n.Cluster.Binary, append([]string{"agent", "--socket", string(n.Agent), "--state-dir", n.StateDir()}, n.Flags...)...)
	cmd.Stdout, cmd.Stderr = log, log
	if err := Start(n.NS, cmd); err != nil {
		return err
	}
	exited := make(chan struct{})
	n.process, n.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // Stop reports the status
		close(exited)
	}()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		status, err := n.Status()
		if err == nil && isReady(status) {
			return nil
		}
		select {
		case <-exited:
			return fmt.Errorf("the agent of %s did not start: %s", n.Name, n.Log())
		case <-time.After(time.Millisecond):
		}
	}
	return fmt.Errorf("the agent of %s does not answer: %s", n.Name, n.Log())
}

// Stop signals the agent, and returns its exit status.
func (n *Node) Stop(signal syscall.Signal) int {
	if n.process == nil {
		return 0
	}
	_ = n.process.Process.Signal(signal) // it may have exited
	<-n.exited
	return n.process.ProcessState.ExitCode()
}

// Status asks the agent.
func (n *Node) Status() (nodeapi.Status, error) {
	return nodeapi.Get[nodeapi.Status](context.Background(), n.Agent, "status", nil)
}
