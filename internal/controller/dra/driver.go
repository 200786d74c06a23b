// Package dra is the driver for Dynamic Resource Allocation. It publishes the VFs that the agent
// offers, and passes claims between Kubernetes and the agent, which does the work on devices.
package dra

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/fault"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Config is all that a Driver is given.
type Config struct {
	Node, KubeletDir string
	Client           kubernetes.Interface
	Agent            nodeapi.Client
}

// Driver serves one node.
type Driver struct {
	cfg Config
	// helper is nil until Run has started it.
	helper atomic.Pointer[kubeletplugin.Helper]
	// stop ends Run with an error.
	stop context.CancelCauseFunc
	// publishing is the library's last failure, which came at publishFailed. It tells of no success.
	publishing    fault.Last
	publishFailed atomic.Pointer[time.Time]
	statuses      fault.Last
}

// New starts nothing.
func New(cfg Config) *Driver { return &Driver{cfg: cfg} }

// PrepareResourceClaims implements kubeletplugin.DRAPlugin.
func (d *Driver) PrepareResourceClaims(ctx context.Context, claims []*resourceapi.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range claims {
		devices, err := d.prepare(ctx, claim)
		results[claim.UID] = kubeletplugin.PrepareResult{Devices: devices, Err: err}
	}
	return results, nil
}

func (d *Driver) prepare(ctx context.Context, claim *resourceapi.ResourceClaim) (devices []kubeletplugin.Device, err error) {
	wanted, err := readClaim(claim)
	if err != nil {
		return nil, err
	}
	prepared, err := nodeapi.Put[nodeapi.Prepared](ctx, d.cfg.Agent, claimRoute(wanted.UID), wanted)
	if err != nil {
		return nil, err
	}
	for _, result := range ourResults(claim) {
		devices = append(devices, kubeletplugin.Device{Requests: []string{result.Request}, PoolName: result.Pool, DeviceName: result.Device,
			CDIDeviceIDs: prepared[deviceID(result.Device)]})
	}
	return devices, nil
}

func claimRoute(uid nodeapi.UID) string { return "claims/" + string(uid) }

// UnprepareResourceClaims implements kubeletplugin.DRAPlugin.
func (d *Driver) UnprepareResourceClaims(ctx context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	results := map[types.UID]error{}
	for _, claim := range claims {
		_, results[claim.UID] = nodeapi.Call[struct{}](ctx, d.cfg.Agent, http.MethodDelete, claimRoute(nodeapi.UID(claim.UID)), nil, nil)
	}
	return results, nil
}

// HandleError implements kubeletplugin.DRAPlugin.
func (d *Driver) HandleError(_ context.Context, err error, message string) {
	err = fmt.Errorf("%s: %w", message, err)
	if !errors.Is(err, kubeletplugin.ErrRecoverable) {
		d.stop(err)
		return
	}
	d.publishing.Set("publishing the VFs", err)
	d.publishFailed.Store(new(time.Now()))
}

// WatchHealthStatus implements kubeletplugin.DRAPlugin. A VF without a link is not published.
func (*Driver) WatchHealthStatus(context.Context, chan<- kubeletplugin.DeviceHealthReport) error {
	return kubeletplugin.ErrHealthNotSupported
}

// Findings are for doctor.
func (d *Driver) Findings() (found nodeapi.Findings) {
	const check, apiCure = "DRA", "check that the API server is reachable and serves resource.k8s.io/v1, and the chart's RBAC"
	if helper := d.helper.Load(); helper != nil && helper.RegistrationStatus().GetPluginRegistered() {
		found.Add(nodeapi.OK, check, "", "the driver %s is registered with the kubelet", published.DriverName)
	} else {
		found.Add(nodeapi.Fail, check, "check that the kubelet is 1.34 or later, and the chart's paths.kubelet", "the driver %s is not registered with the kubelet", published.DriverName)
	}
	if at := d.publishFailed.Load(); at != nil && time.Since(*at) < time.Minute {
		found.Add(nodeapi.Warn, check, apiCure, "within the last minute: %v", d.publishing.Err())
	}
	if err := d.statuses.Err(); err != nil {
		found.Add(nodeapi.Warn, check, apiCure, "a claim's status is behind: %v", err)
	}
	return found
}
