package cni

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/plugin"
)

func (c *call) add(ctx context.Context) error {
	for _, w := range c.warnings {
		c.log.Warn(w)
	}
	if c.awaitingGUID {
		return types.NewError(types.ErrTryAgainLater, "try again later: ibKubernetesEnabled is set, and ib-kubernetes has not yet marked the pod's GUID as configured", "")
	}
	result, err := c.previous()
	if err != nil {
		return err
	}
	pod, err := netns.Open(c.args.Netns)
	if err != nil {
		return fmt.Errorf("CNI_NETNS: %w", err)
	}
	defer pod.Close()
	if home, err := netns.Current(); err == nil {
		defer home.Close()
		if home.ID() == pod.ID() {
			return types.NewError(types.ErrInvalidEnvironmentVariables, "CNI_NETNS is the host's own namespace", "")
		}
	}

	switch {
	case c.resourceName != "" && c.deviceID == "":
		err = c.addAllocated(ctx, pod, result)
	case c.isChained(pod, result):
		c.Request = plugin.Request{Chained: true, SoftRoCE: c.SoftRoCE, Isolate: c.Isolate,
			RequireRDMA: c.RequireRDMA, AllowUDP: c.AllowUDP, RDMAName: c.RDMAName, GrantedPKey: c.GrantedPKey}
		fallthrough
	case c.Device != "" || c.Bridge != "" || len(c.Masters) > 0:
		err = c.attach(ctx, pod, c.args.IfName, result)
	default:
		return types.NewError(types.ErrInvalidNetworkConfig, "no deviceID arrived: give the NetworkAttachmentDefinition the annotation "+
			`k8s.v1.cni.cncf.io/resourceName, and have the pod request that resource; or set "deviceID", "master" or "bridge"`, "")
	}
	if err != nil {
		return err
	}
	return c.print(result)
}

// addAllocated attaches the VFs that the kubelet gave the pod. Most pods have none.
func (c *call) addAllocated(ctx context.Context, pod *netns.NS, result *current.Result) error {
	var devices []string
	err := c.withAgent(func() (err error) {
		devices, err = c.agent.Devices(ctx, c.pod, c.resourceName)
		return err
	})
	if len(devices) > 0 && c.IPAM.Type == "whereabouts" {
		return types.NewError(types.ErrInvalidNetworkConfig, "ipam: whereabouts frees every address that is not in a Multus "+
			"annotation, as those of a network with resourceName are not; use the type "+nodeBlocks, "")
	}
	request := c.Request
	for i := 0; i < len(devices) && err == nil; i++ {
		c.Request = request
		err = c.useDevice(devices[i])
		if err == nil {
			err = c.attach(ctx, pod, c.interfacePrefix+strconv.Itoa(i), result)
		}
	}
	c.deviceID = ""
	if err != nil {
		return undoAfter(ctx, err, c.del)
	}
	return nil
}

// attach makes one attachment, or leaves nothing.
func (c *call) attach(ctx context.Context, pod *netns.NS, ifName string, result *current.Result) error {
	key := record.Key{ContainerID: c.args.ContainerID, IfName: ifName}
	unlock, err := c.store.Lock(key, true)
	if err != nil {
		return err
	}
	defer unlock()
	if err := c.clearStale(ctx, key); err != nil {
		return err
	}
	rec := &record.Record{BootID: record.BootID(), CNIIfName: c.args.IfName, DeviceInfo: c.deviceInfoFile, IPAM: c.IPAM.Type != "" && !c.Chained,
		Attachment: record.Attachment{Key: key, Pod: c.pod, Network: c.Name, Netns: c.args.Netns, NetnsID: pod.ID(), Nonce: nonce(), DeviceID: c.deviceID,
			PKey: c.pkey, OwnPKey: !c.hasPKey, TrafficClass: c.trafficClass, HasTrafficClass: c.hasTrafficClass, HopLimit: c.hopLimit,
			Policy: c.policy, AllowDEVX: c.allowDEVX, AllowCMOnly: c.allowCMOnly}}
	if err := c.host.Plan(rec, pod, &c.Request); err != nil {
		return err
	}
	if err := c.complete(ctx, rec, pod, result); err != nil {
		return undoAfter(ctx, err, func(ctx context.Context) error { return c.dismantle(ctx, rec) })
	}
	return nil
}

// nonce need not be secret, only new.
func nonce() string { return strconv.FormatUint(rand.Uint64(), 16) }

// undoWait is what is left of the runtime's two minutes, when an ADD has used up its own time.
const undoWait = 25 * time.Second

// undoAfter gives a rollback time of its own, and tells its failure from the one that called for it.
func undoAfter(ctx context.Context, cause error, undo func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoWait)
	defer cancel()
	failure := undo(ctx)
	if failure == nil {
		return cause
	}
	return fmt.Errorf("%w; undoing the ADD failed too, and DEL will try again: %w", cause, failure)
}

// clearStale undoes what an earlier ADD left, so that its changes are not taken
// for the device's original state.
func (c *call) clearStale(ctx context.Context, key record.Key) error {
	old, err := c.store.Read(key)
	if errors.Is(err, record.ErrDamaged) {
		return fmt.Errorf("%w; DEL it first", err)
	}
	if old == nil {
		return err
	}
	if ns, err := old.OpenNetns(); err == nil {
		ns.Close()
		if _, err := c.agent.Attachment(ctx, key); old.Served && err == nil {
			return fmt.Errorf("%s is already attached, from network %q; DEL it first", key.IfName, old.Network)
		}
	}
	return c.undo(ctx, old)
}

func (c *call) complete(ctx context.Context, rec *record.Record, pod *netns.NS, result *current.Result) error {
	if err := c.host.Apply(rec, pod, &c.Request); err != nil {
		return err
	}
	if c.Chained {
		return c.serve(ctx, rec, pod)
	}
	c.log.Debug("step", zap.String("name", "assign addresses"))
	claim, err := c.address(ctx, rec, pod, result)
	if err != nil {
		return err
	}
	if err := c.serve(ctx, rec, pod); err != nil {
		return err
	}
	return claim()
}

// serve finishes the interface, and gives it to the agent.
func (c *call) serve(ctx context.Context, rec *record.Record, pod *netns.NS) error {
	if rec.HopLimit != 0 {
		if err := pod.Do(func() error { return setHopLimit(rec.IfName, rec.HopLimit) }); err != nil {
			return err
		}
	}
	if err := c.joinRails(rec, pod); err != nil {
		return err
	}
	c.log.Debug("step", zap.String("name", "record"))
	rec.Served = true
	if err := cmp.Or(writeDeviceInfo(rec), c.store.Write(rec)); err != nil {
		return err
	}
	c.log.Debug("step", zap.String("name", "register with the agent"))
	err := c.withAgent(func() error { return c.agent.Attach(ctx, &rec.Attachment) })
	if refusal, refused := errors.AsType[*nodeapi.Error](err); refused && refusal.Status == http.StatusInternalServerError && rec.SoftRoCE != "" && rec.RDMAMove != nil {
		return types.NewError(types.ErrInvalidNetworkConfig, fmt.Sprintf("softRoCE: %v; most kernels' Soft-RoCE has no QP 1 after a move "+
			"between namespaces, so before any pod starts, run: rdma system set netns shared", err), "")
	}
	return err
}

// writeDeviceInfo writes the file that Multus copies into the pod's network status.
func writeDeviceInfo(rec *record.Record) error {
	pci, err := sysfs.ParsePCI(rec.DeviceID)
	if rec.DeviceInfo == "" || err != nil {
		return nil //nolint:nilerr // only a PCI device has such a file
	}
	type device struct {
		Address sysfs.PCI `json:"pci-address"`
		PF      sysfs.PCI `json:"pf-pci-address,omitempty"`
		RDMA    string    `json:"rdma-device,omitempty"`
	}
	b, _ := json.Marshal(struct {
		Type    string `json:"type"`
		Version string `json:"version"`
		PCI     device `json:"pci"`
	}{"pci", "1.1.0", device{pci, sysfs.Host.PF(pci), rec.RDMADevice}})
	return atomicfile.Write(rec.DeviceInfo, b, 0o644)
}
