package testnet

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Pod is a namespace that the CNI plugin can be called for.
type Pod struct {
	Node *Node
	// Name is also the container ID.
	Name, Namespace string
	NS              *netns.NS
	// Path is CNI_NETNS.
	Path string
	// CNIPath is where IPAM plugins are.
	CNIPath string
}

// NewPod makes a pod with only loopback.
func (n *Node) NewPod(name string) (*Pod, error) {
	ns, err := netns.New()
	if err != nil {
		return nil, err
	}
	p := &Pod{Node: n, Name: name, Namespace: "default", NS: ns, Path: ns.Path(), CNIPath: "/usr/lib/cni"}
	n.Cluster.mu.Lock()
	n.Cluster.pods = append(n.Cluster.pods, p)
	n.Cluster.mu.Unlock()
	return p, ns.Do(func() error { return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}) })
}

// Config is a network config for this node, with more keys: `"bridge": "br0"`.
func (n *Node) Config(keys string) string {
	return fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "rdma", "type": "rdma-cm-plugin", "agentSocket": %q, "stateDir": %q, %s}`, n.Agent, n.StateDir(), keys)
}

// CNICommand is the plugin as a runtime would call it.
func (p *Pod) CNICommand(verb, ifName, config string) *exec.Cmd {
	cmd := exec.Command(p.Node.Cluster.Binary)
	cmd.Env = append(os.Environ(), "CNI_COMMAND="+verb, "CNI_CONTAINERID="+p.Name, "CNI_NETNS="+p.Path, "CNI_IFNAME="+ifName, "CNI_PATH="+p.CNIPath,
		"CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAME="+p.Name+";K8S_POD_NAMESPACE="+p.Namespace)
	cmd.Stdin = strings.NewReader(config)
	return cmd
}

// Output runs a command in a namespace. An error includes what it printed.
func Output(ns *netns.NS, cmd *exec.Cmd) (string, error) {
	var out bytes.Buffer
	cmd.Stdout = &out
	if cmd.Stderr == nil {
		cmd.Stderr = &out
	}
	err := Start(ns, cmd)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, bytes.TrimSpace(out.Bytes()))
	}
	return out.String(), err
}

// CNI calls the plugin for an interface, with Config(keys).
func (p *Pod) CNI(verb, ifName, keys string) (string, error) {
	return Output(p.Node.NS, p.CNICommand(verb, ifName, p.Node.Config(keys)))
}

// AddPod makes a pod with a software VF named net1, and gives that addresses.
func (n *Node) AddPod(name, keys string, addresses ...string) (*Pod, error) {
	p, err := n.NewPod(name)
	if err != nil {
		return nil, err
	}
	return p, p.Attach("net1", strings.TrimSuffix(`"bridge": "`+Bridge+`", `+keys, ", "), addresses...)
}

// Attach is ADD without IPAM: it adds the addresses itself, and waits until the agent serves them.
func (p *Pod) Attach(ifName, keys string, addresses ...string) error {
	if _, err := p.CNI("ADD", ifName, keys); err != nil {
		return err
	}
	if err := AddAddresses(p.NS, ifName, addresses...); err != nil {
		return err
	}
	var scope nodeapi.Scope
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		scope, _ = p.Node.Agent.Attachment(context.Background(), record.Key{ContainerID: p.Name, IfName: ifName})
		if scope.Up && !slices.ContainsFunc(addresses, func(want string) bool {
			return !slices.ContainsFunc(scope.Addresses, func(a nodeapi.Address) bool { return a.IP == netip.MustParsePrefix(want).Addr() })
		}) {
			return nil
		}
	}
	return fmt.Errorf("the agent does not serve %v on %s: %+v", addresses, p.Name, scope)
}

// AddAddresses takes CIDRs, and brings the interface up.
func AddAddresses(ns *netns.NS, ifName string, addresses ...string) error {
	return ns.Do(func() error {
		link, err := netlink.LinkByName(ifName)
		if err != nil {
			return err
		}
		for _, text := range addresses {
			address, err := netlink.ParseAddr(text)
			if err != nil {
				return err
			}
			if address.IP.To4() == nil {
				address.Flags = unix.IFA_F_NODAD
			}
			if err := netlink.AddrAdd(link, address); err != nil {
				return err
			}
		}
		return netlink.LinkSetUp(link)
	})
}

// Client opens a session with the agent from inside the pod.
func (p *Pod) Client() (*client.Client, error) { return client.Open(client.Config{Within: p.NS.Do}) }

// Run runs rdma-cm-plugin inside the pod.
func (p *Pod) Run(ctx context.Context, args ...string) (string, error) {
	return Output(p.NS, exec.CommandContext(ctx, p.Node.Cluster.Binary, args...))
}
