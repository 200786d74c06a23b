// Package kube is the agent's side towards the kubelet and the container
// runtime: the device plugin, the pod resources API, CDI specs and NRI. It knows
// nothing of connections.
package kube

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// Where the preload library is, on the host and in containers.
const (
	PreloadName   = "librdma-cm-preload.so"
	DefaultLibDir = "/var/lib/rdma-cm-plugin/lib"
	containerDir  = "/opt/rdma-cm-plugin"
	PreloadPath   = containerDir + "/" + PreloadName
)

// Config says which parts run. Each is off while its path is empty.
type Config struct {
	kubeletDir, pools, cdiDir, libDir, nriSocket string
	injectEnv                                    bool
}

// AddFlags adds the settings to the agent's.
func (c *Config) AddFlags(f *pflag.FlagSet) {
	f.StringVar(&c.kubeletDir, "kubelet-dir", "", "the kubelet's root, for its device plugin and pod resources sockets")
	f.StringVar(&c.pools, "device-pools", "", "a file of pools, which turns the device plugin on")
	f.StringVar(&c.cdiDir, "cdi-dir", "/var/run/cdi", "where the device plugin writes CDI specs")
	f.StringVar(&c.libDir, "lib-dir", DefaultLibDir, "where install put the preload library on the host")
	f.StringVar(&c.nriSocket, "nri-socket", "", "the runtime's NRI socket, to inject the preload library without the device plugin")
	f.BoolVar(&c.injectEnv, "inject-env", false, "through NRI, give containers the variables that the command env prints, unless they have them")
}

// Services are the running parts.
type Services struct {
	cfg   *Config
	store record.Store
	agent nodeapi.Client
	sys   sysfs.FS
	log   *zap.Logger
	pools []Pool
	// specs serialises the writers of CDI specs.
	specs sync.Mutex
}

// New checks the config, and starts nothing.
func New(cfg *Config, store record.Store, agent nodeapi.Client, log *zap.Logger) (*Services, error) {
	s := &Services{cfg: cfg, store: store, agent: agent, sys: sysfs.Host, log: log}
	if cfg.injectEnv && cfg.nriSocket == "" {
		return nil, errors.New("inject-env needs nri-socket too")
	}
	if cfg.pools == "" {
		return s, nil
	}
	if cfg.kubeletDir == "" {
		return nil, errors.New("device-pools needs kubelet-dir too")
	}
	b, err := text.ReadYAML(cfg.pools)
	if err == nil {
		s.pools, err = ParsePools(b)
	}
	if err != nil {
		return nil, fmt.Errorf("device-pools file %s: %w", cfg.pools, err)
	}
	return s, nil
}

// Run serves until ctx ends.
func (s *Services) Run(ctx context.Context) {
	var running sync.WaitGroup
	for i := range s.pools {
		running.Go(func() { s.keep(ctx, "device plugin "+s.pools[i].Name, (&devicePlugin{Services: s, index: i}).serve) })
	}
	if s.cfg.nriSocket != "" {
		running.Go(func() { s.keep(ctx, "NRI plugin", s.serveNRI) })
	}
	running.Wait()
}

// keep starts a part again whenever its peer has restarted or was not there.
func (s *Services) keep(ctx context.Context, name string, serve func(context.Context) error) {
	for last := ""; ctx.Err() == nil; {
		if err := serve(ctx); err != nil && err.Error() != last && ctx.Err() == nil {
			last = err.Error()
			s.log.Warn("will try again", zap.String("part", name), zap.Error(err))
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}

func dial(path string) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+path, grpc.WithTransportCredentials(insecure.NewCredentials()))
}

// Devices lists what the kubelet has allocated to a pod from a resource.
func (s *Services) Devices(ctx context.Context, namespace, pod, resource string) ([]string, error) {
	if s.cfg.kubeletDir == "" {
		return nil, errors.New("the agent does not know the kubelet; start it with --kubelet-dir")
	}
	conn, err := dial(filepath.Join(s.cfg.kubeletDir, "pod-resources", "kubelet.sock"))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	all, err := podresources.NewPodResourcesListerClient(conn).List(ctx, &podresources.ListPodResourcesRequest{}, grpc.MaxCallRecvMsgSize(16<<20))
	if err != nil {
		return nil, fmt.Errorf("asking the kubelet for the pod's devices: %w", err)
	}
	ids := []string{}
	for _, p := range all.GetPodResources() {
		for _, container := range p.GetContainers() {
			for _, d := range container.GetDevices() {
				if p.GetName() == pod && p.GetNamespace() == namespace && d.GetResourceName() == resource {
					ids = append(ids, d.GetDeviceIds()...)
				}
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}
