// Package kube is the agent's side towards the kubelet and the container runtime: the
// device plugin, the pod resources API, CDI specs, NRI and the VFs of DRA claims. It knows
// nothing of connections, and never speaks to the Kubernetes API.
package kube

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/claims"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube/pools"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/yamlfile"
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
	runtimeSockets                               []string
	injectEnv, requireInjection                  bool
	claims                                       claims.Config
	// hasController means that a controller runs beside the agent, so that its silence is a fault.
	hasController bool
}

// AddFlags adds the settings to the agent's.
func (c *Config) AddFlags(f *pflag.FlagSet) {
	f.StringVar(&c.kubeletDir, "kubelet-dir", "", "the kubelet's root, for its device plugin and pod resources sockets")
	f.StringVar(&c.pools, "device-pools", "", "a file of pools, which turns the device plugin on")
	f.StringVar(&c.cdiDir, "cdi-dir", "/var/run/cdi", "where the device plugin writes CDI specs")
	f.StringVar(&c.libDir, "lib-dir", DefaultLibDir, "where install put the preload library on the host")
	f.StringVar(&c.nriSocket, "nri-socket", "", "the runtime's NRI socket, to inject the preload library without the device plugin")
	f.StringSliceVar(&c.runtimeSockets, "runtime-sockets", nil,
		"where the runtime's CRI socket may be, to ask about CDI, and to stop a container without the library")
	f.BoolVar(&c.injectEnv, "inject-env", false, "through NRI, give containers the variables that the command env prints, unless they have them")
	f.BoolVar(&c.requireInjection, "require-injection", true, "stop a pod that would start without its VF, its verbs device or the preload library")
	f.StringVar(&c.claims.Networks, "claim-networks", "", "a file of the networks that DRA claims may use")
	f.StringVar(&c.claims.CNIDir, "cni-bin-dir", "/opt/cni/bin", "where the host has the CNI plugins, which are run for claims")
	f.StringVar(&c.claims.HostMounts, "host-mounts", "", "the host's mount namespace, such as /proc/1/ns/mnt, to run those plugins in")
	f.BoolVar(&c.hasController, "expect-controller", false, "have doctor fail while rdma-cm-plugin-controller is silent")
}

// Services are the running parts.
type Services struct {
	cfg   *Config
	store record.Store
	agent nodeapi.Client
	log   *zap.Logger
	pools []pools.Pool
	// claims is there even with DRA off, for those that an earlier agent has prepared.
	claims  *claims.Manager
	scans   scans
	health  health
	missed  missedContainers
	specDir *cdi.Cache
	// preparing serialises the calls that prepare claims.
	preparing sync.Mutex
}

// New checks the config, and starts nothing.
func New(cfg *Config, store record.Store, agent nodeapi.Client, log *zap.Logger) (*Services, error) {
	switch {
	case cfg.injectEnv && cfg.nriSocket == "":
		return nil, errors.New("inject-env needs nri-socket too")
	case cfg.claims.Networks != "" && cfg.nriSocket == "":
		return nil, errors.New("claim-networks needs nri-socket too")
	case cfg.pools != "" && cfg.kubeletDir == "":
		return nil, errors.New("device-pools needs kubelet-dir too")
	}
	all, err := readPools(cfg.pools)
	if err != nil {
		return nil, fmt.Errorf("device-pools file %s: %w", cfg.pools, err)
	}
	if cfg.claims.Networks == "" && slices.ContainsFunc(all, func(p pools.Pool) bool { return p.DRA }) {
		return nil, errors.New("a pool with dra needs claim-networks too")
	}
	specDir, err := openSpecDir(cfg.cdiDir)
	if err != nil {
		return nil, fmt.Errorf("cdi-dir %s: %w", cfg.cdiDir, err)
	}
	claimsConfig := cfg.claims
	claimsConfig.Dir, claimsConfig.Log = filepath.Join(string(store), "claims"), log
	s := &Services{cfg: cfg, store: store, agent: agent, log: log, pools: all, specDir: specDir, claims: claims.New(claimsConfig)}
	s.scans.inventory = pools.NewInventory(sysfs.Host, all)
	s.health.init()
	return s, nil
}

func readPools(path string) ([]pools.Pool, error) {
	if path == "" {
		return nil, nil
	}
	b, err := yamlfile.Read(path)
	if err != nil {
		return nil, err
	}
	return pools.Parse(b)
}

// Run serves until ctx ends.
func (s *Services) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, pool := range s.pools {
		if !pool.DRA {
			plugin := &devicePlugin{Services: s, resource: pool.Name}
			running.Go(func() { s.keep(ctx, devicePluginPart(pool.Name), plugin.serve) })
		}
	}
	if s.cfg.nriSocket != "" {
		running.Go(func() { s.keep(ctx, nriPart, s.serveNRI) })
	}
	running.Wait()
}

// Routes adds ours to the node socket's.
func (s *Services) Routes(mux *http.ServeMux) {
	mux.Handle("GET /v1/findings", nodeapi.Handler(s.listFindings))
	mux.Handle("PUT /v1/findings/controller", nodeapi.Handler(s.putControllerFindings))
	mux.Handle("GET /v1/offers", nodeapi.Handler(func(r *http.Request) ([]nodeapi.Offer, error) { return s.offers(r.Context()), nil }))
	mux.Handle("GET /v1/claims", nodeapi.ListAfter(&s.claims.Changes, s.claims.List))
	mux.Handle("PUT /v1/claims/{uid}", nodeapi.Handler(s.putClaim))
	mux.Handle("PUT /v1/claims/{uid}/pods", nodeapi.Handler(s.putClaimPods))
	mux.Handle("DELETE /v1/claims/{uid}", nodeapi.Handler(s.deleteClaim))
}

// keep starts a part again whenever its peer has restarted or was not there.
func (s *Services) keep(ctx context.Context, name part, serve func(context.Context) error) {
	var last string
	retry.Pace{First: time.Second, Longest: time.Second, Limit: retry.NoLimit}.Until(ctx, func() bool {
		err := serve(ctx)
		if ctx.Err() != nil {
			return true
		}
		s.health.set(name, err)
		if err.Error() != last {
			last = err.Error()
			s.log.Warn("will try again", zap.String("part", string(name)), zap.Error(err))
		}
		return false
	})
}
