package claims

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"time"

	"github.com/containernetworking/cni/libcni"
	current "github.com/containernetworking/cni/pkg/types/100"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// cniTimeout is what runtimes give a network's plugins.
const cniTimeout = 2 * time.Minute

// call is one device's plugins and their arguments.
type call struct {
	cni     *libcni.CNIConfig
	plugins *libcni.NetworkConfigList
	args    *libcni.RuntimeConf
}

// withPlugins runs f where a runtime would: among the host's files, which IPAM plugins keep their leases and credentials in.
func (m *Manager) withPlugins(ctx context.Context, s *stored, device int, f func(context.Context, *call) error) error {
	plugins, err := pluginsOf(s.Configs[device], s.Devices[device].ID)
	if err != nil {
		return err
	}
	pod := s.Sandbox.Pod
	c := &call{libcni.NewCNIConfigWithCacheDir([]string{m.cfg.CNIDir}, m.cfg.Dir, nil), plugins,
		&libcni.RuntimeConf{ContainerID: s.Sandbox.ID, NetNS: s.Sandbox.Netns, IfName: s.IfNames[device], Args: [][2]string{{"IgnoreUnknown", "true"},
			{"K8S_POD_NAMESPACE", pod.Namespace}, {"K8S_POD_NAME", pod.Pod}, {"K8S_POD_INFRA_CONTAINER_ID", s.Sandbox.ID}, {"K8S_POD_UID", pod.UID}}}}
	ctx, cancel := context.WithTimeout(ctx, cniTimeout)
	defer cancel()
	if m.cfg.HostMounts == "" {
		return f(ctx, c)
	}
	return inMountNamespace(m.cfg.HostMounts, func() error { return f(ctx, c) })
}

func (m *Manager) add(ctx context.Context, s *stored, device int) (*nodeapi.Interface, error) {
	var result *current.Result
	err := m.withPlugins(ctx, s, device, func(ctx context.Context, c *call) error {
		raw, err := c.cni.AddNetworkList(ctx, c.plugins, c.args)
		if err == nil {
			result, err = current.NewResultFromResult(raw)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	added := &nodeapi.Interface{Name: s.IfNames[device]}
	for _, i := range result.Interfaces {
		if i.Name == added.Name && i.Sandbox != "" {
			added.MAC = i.Mac
		}
	}
	for _, ip := range result.IPs {
		if address, err := netip.ParsePrefix(ip.Address.String()); err == nil {
			added.Addresses = append(added.Addresses, address)
		}
	}
	return added, nil
}

func (m *Manager) del(ctx context.Context, s *stored, device int) error {
	return m.withPlugins(ctx, s, device, func(ctx context.Context, c *call) error { return c.cni.DelNetworkList(ctx, c.plugins, c.args) })
}

// inMountNamespace runs f on a thread that has joined a mount namespace. Programs that f starts are there too.
func inMountNamespace(path string, f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		// The main thread cannot end, and its namespace is the process's. While this goroutine holds it, the next gets another.
		if unix.Gettid() == os.Getpid() {
			defer runtime.UnlockOSThread()
			done <- inMountNamespace(path, f)
			return
		}
		// The thread stays locked, and so ends with the goroutine.
		if err := joinMountNamespace(path); err != nil {
			done <- fmt.Errorf("entering the host's mount namespace %s, which takes a privileged container with hostPID: %w", path, err)
			return
		}
		done <- f()
	}()
	return <-done
}

func joinMountNamespace(path string) error {
	ns, err := os.Open(path)
	if err != nil {
		return err
	}
	defer ns.Close()
	// A thread that shares its root with others may not change it.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(int(ns.Fd()), unix.CLONE_NEWNS)
}
