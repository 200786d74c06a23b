package plugin

import (
	"fmt"

	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Plan chooses the device, completes the record and stores it. It changes
// nothing else, except to reclaim a VF from a pod that is gone.
func (h *Host) Plan(rec *record.Record, pod *netns.NS, r *Request) (err error) {
	j := &job{Host: h, Request: r, rec: rec, pod: pod}
	exists := pod.Do(func() error { _, err := netlink.LinkByName(rec.IfName); return err }) == nil
	if exists != r.Chained {
		return fmt.Errorf("the pod %s an interface named %s", map[bool]string{true: "already has", false: "lacks"}[exists], rec.IfName)
	}
	switch {
	case r.Chained:
		err = j.planChained()
	case r.Bridge != "":
		err = j.planVeth()
	default:
		unlock, lockErr := h.store.Lock(record.Key{}, true)
		if lockErr != nil {
			return lockErr
		}
		defer unlock()
		err = j.planVF()
	}
	if err == nil {
		err = j.planRDMA()
	}
	if err != nil {
		return err
	}
	return h.store.Write(rec)
}
