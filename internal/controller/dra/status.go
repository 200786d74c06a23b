package dra

import (
	"context"
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/retry"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// followClaims keeps each prepared claim's status equal to what the agent has done.
func (d *Driver) followClaims(ctx context.Context) {
	// written has each claim as it was when its status was last known to be right.
	written := map[nodeapi.UID]nodeapi.Claim{}
	nodeapi.Follow(ctx, d.cfg.Agent, "claims", func(claims []nodeapi.Claim, err error) {
		if err != nil {
			return
		}
		current := map[nodeapi.UID]nodeapi.Claim{}
		for _, claim := range claims {
			// A claim that no pod holds may have been reserved for another meanwhile.
			if claim.Holder == "" || !reflect.DeepEqual(claim, written[claim.UID]) {
				if failure := retry.RetryOnConflict(retry.DefaultRetry, func() error { return d.syncClaim(ctx, &claim) }); failure != nil {
					err = errors.Join(err, failure)
					continue
				}
			}
			current[claim.UID] = claim
		}
		written = current
		d.statuses.Set("writing claims' statuses", err)
	})
}

func (d *Driver) syncClaim(ctx context.Context, ours *nodeapi.Claim) error {
	const patience = 5 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	api := d.cfg.Client.ResourceV1().ResourceClaims(ours.Namespace)
	claim, err := api.Get(ctx, ours.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && nodeapi.UID(claim.UID) != ours.UID {
		return nil // the kubelet has yet to release it
	}
	if err != nil {
		return err
	}
	if pods := podsOf(claim); !slices.Equal(pods, ours.Pods) {
		// It fails if the claim has just been released. Otherwise this is called again.
		_, _ = nodeapi.Put[struct{}](ctx, d.cfg.Agent, claimRoute(ours.UID)+"/pods", pods)
	}
	next := claim.DeepCopy()
	setStatuses(next, ours)
	if equality.Semantic.DeepEqual(next.Status, claim.Status) {
		return nil
	}
	_, err = api.UpdateStatus(ctx, next, metav1.UpdateOptions{})
	return err
}

// setStatuses leaves other drivers' devices alone.
func setStatuses(claim *resourceapi.ResourceClaim, ours *nodeapi.Claim) {
	for _, result := range ourResults(claim) {
		device := slices.IndexFunc(ours.Devices, func(d nodeapi.ClaimedDevice) bool { return d.ID == deviceID(result.Device) })
		if device < 0 {
			continue
		}
		at := slices.IndexFunc(claim.Status.Devices, func(s resourceapi.AllocatedDeviceStatus) bool {
			return s.Driver == published.DriverName && s.Pool == result.Pool && s.Device == result.Device
		})
		if at < 0 {
			at = len(claim.Status.Devices)
			claim.Status.Devices = append(claim.Status.Devices, resourceapi.AllocatedDeviceStatus{Driver: published.DriverName, Pool: result.Pool, Device: result.Device})
		}
		setStatus(&claim.Status.Devices[at], ours, &ours.Devices[device])
	}
}

func setStatus(status *resourceapi.AllocatedDeviceStatus, claim *nodeapi.Claim, device *nodeapi.ClaimedDevice) {
	data, _ := json.Marshal(published.StatusData{Network: device.Network, Pod: claim.Holder})
	status.Data, status.NetworkData = &runtime.RawExtension{Raw: data}, nil
	ready := metav1.Condition{Type: "Ready", Status: metav1.ConditionFalse, Reason: "NotInAPod"}
	switch {
	case device.Interface != nil:
		ready.Status, ready.Reason = metav1.ConditionTrue, "Attached"
		status.NetworkData = &resourceapi.NetworkDeviceData{InterfaceName: device.Interface.Name, HardwareAddress: device.Interface.MAC}
		for _, address := range device.Interface.Addresses[:min(len(device.Interface.Addresses), resourceapi.NetworkDeviceDataMaxIPs)] {
			status.NetworkData.IPs = append(status.NetworkData.IPs, address.String())
		}
	case claim.Problem != "":
		ready.Reason, ready.Message = "AttachFailed", text.Safe(claim.Problem)
	}
	meta.SetStatusCondition(&status.Conditions, ready)
}
