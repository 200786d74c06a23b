//go:build verbs

package verbs

/*
#cgo LDFLAGS: -libverbs
#include <endian.h>
#include <infiniband/verbs.h>
static uint64_t guid_of(struct ibv_device *d) { return be64toh(ibv_get_device_guid(d)); }
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Config describes a QP. Its zero value is an RC QP for 16 messages of 4 KiB each way.
type Config struct {
	// Transport is RC or UC.
	Transport mad.Transport
	// Depth is how many receives are posted, and MessageSize the room in each.
	Depth, MessageSize int
	// AfterInit runs between INIT and RTR, when receives can be posted and no
	// packet can have come yet.
	AfterInit func(*QP) error
}

// QP implements client.QP.
type QP struct {
	cfg Config

	mu      sync.RWMutex
	qp      *C.struct_ibv_qp
	adapter mad.GUID
	// own is set for a QP from New, and device for one of a Device's.
	own     *resources
	device  *Device
	wrapped bool
	// used means that qp has been readied for a connection.
	used atomic.Bool
}

// New makes a QP. It is created on the right adapter when a connection needs it.
func New(cfg Config) *QP {
	cfg.Depth, cfg.MessageSize = cmp.Or(cfg.Depth, 16), cmp.Or(cfg.MessageSize, 4096)
	return &QP{cfg: cfg}
}

// Wrap drives a struct ibv_qp that the caller made and keeps. Of cfg, only AfterInit applies.
func Wrap(qp unsafe.Pointer, cfg Config) *QP {
	raw := (*C.struct_ibv_qp)(qp)
	return &QP{cfg: cfg, qp: raw, adapter: mad.GUID(C.guid_of(raw.context.device)), wrapped: true}
}

// Raw is the struct ibv_qp, or nil before the first connection.
func (q *QP) Raw() unsafe.Pointer { return unsafe.Pointer(q.qp) }

var errClosed = errors.New("the QP is closed, or has no connection yet")

// Offer implements client.QP.
func (q *QP) Offer(adapter mad.GUID, o *cm.Offer) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.qp == nil && !q.wrapped {
		if err := q.create(adapter); err != nil {
			q.destroy()
			return err
		}
		q.used.Store(false)
	}
	if q.qp == nil || q.adapter != adapter {
		return fmt.Errorf("the QP is on adapter %v, and the path starts at %v", q.adapter, adapter)
	}
	var device C.struct_ibv_device_attr
	if q.device != nil {
		device = q.device.limits
	} else if rc := C.ibv_query_device(q.qp.context, &device); rc != 0 {
		return fmt.Errorf("querying the RDMA device: %w", syscall.Errno(rc))
	}
	o.QPN, o.NewQP, o.SRQ = mad.QPN(q.qp.qp_num), !q.used.Load(), q.qp.srq != nil
	o.ResponderResources = uint8(min(C.int(o.ResponderResources), device.max_qp_rd_atom))
	o.InitiatorDepth = uint8(min(C.int(o.InitiatorDepth), device.max_qp_init_rd_atom))
	return nil
}

func (q *QP) modify(to string, attr *C.struct_ibv_qp_attr, mask C.int) error {
	q.mu.RLock()
	defer q.mu.RUnlock()
	if q.qp == nil {
		return errClosed
	}
	if q.qp.qp_type == C.IBV_QPT_UC {
		attr.qp_access_flags &= C.IBV_ACCESS_REMOTE_WRITE
		mask &^= C.IBV_QP_MAX_DEST_RD_ATOMIC | C.IBV_QP_MIN_RNR_TIMER | C.IBV_QP_TIMEOUT | C.IBV_QP_RETRY_CNT |
			C.IBV_QP_RNR_RETRY | C.IBV_QP_MAX_QP_RD_ATOMIC
	}
	if rc := C.ibv_modify_qp(q.qp, attr, mask); rc != 0 {
		return fmt.Errorf("taking QP %d to %s: %w", q.qp.qp_num, to, syscall.Errno(rc))
	}
	return nil
}

func addressVector(r *cm.Route) (ah C.struct_ibv_ah_attr) {
	ah.dlid, ah.sl, ah.static_rate, ah.port_num = C.uint16_t(r.RemoteLID), C.uint8_t(r.SL), C.uint8_t(r.Rate), C.uint8_t(r.PortNum)
	if r.Global {
		ah.is_global = 1
		*(*mad.GID)(unsafe.Pointer(&ah.grh.dgid)) = r.RemoteGID
		ah.grh.flow_label, ah.grh.sgid_index = C.uint32_t(r.FlowLabel), C.uint8_t(r.GIDIndex)
		ah.grh.hop_limit, ah.grh.traffic_class = C.uint8_t(r.HopLimit), C.uint8_t(r.TrafficClass)
	}
	return ah
}

func setAlternate(attr *C.struct_ibv_qp_attr, r *cm.Route) C.int {
	attr.alt_ah_attr, attr.alt_port_num = addressVector(r), C.uint8_t(r.PortNum)
	attr.alt_pkey_index, attr.alt_timeout = C.uint16_t(r.PKeyIndex), C.uint8_t(r.AckTimeout)
	return C.IBV_QP_ALT_PATH
}

// Ready implements client.QP.
func (q *QP) Ready(c *cm.Connection) error {
	q.used.Store(true)
	initial, rtr, rts := c.Init(), c.RTR(), c.RTS()
	attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT, port_num: C.uint8_t(initial.PortNum),
		pkey_index: C.uint16_t(initial.PKeyIndex), qp_access_flags: C.uint(initial.Access)}
	err := q.modify("INIT", &attr, C.IBV_QP_STATE|C.IBV_QP_PORT|C.IBV_QP_PKEY_INDEX|C.IBV_QP_ACCESS_FLAGS)
	if err == nil && !q.wrapped && q.device == nil {
		err = q.postReceives()
	}
	if err == nil && q.cfg.AfterInit != nil {
		err = q.cfg.AfterInit(q)
	}
	if err != nil {
		return err
	}

	attr = C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTR, ah_attr: addressVector(&rtr.Route), path_mtu: uint32(rtr.Route.MTU),
		dest_qp_num: C.uint32_t(rtr.RemoteQPN), rq_psn: C.uint32_t(rtr.ReceivePSN),
		max_dest_rd_atomic: C.uint8_t(rtr.ResponderResources), min_rnr_timer: C.uint8_t(rtr.MinRNRTimer)}
	mask := C.int(C.IBV_QP_STATE | C.IBV_QP_AV | C.IBV_QP_PATH_MTU | C.IBV_QP_DEST_QPN | C.IBV_QP_RQ_PSN |
		C.IBV_QP_MAX_DEST_RD_ATOMIC | C.IBV_QP_MIN_RNR_TIMER)
	if !rtr.Alternate.IsZero() {
		mask |= setAlternate(&attr, &rtr.Alternate)
	}
	if err := q.modify("RTR", &attr, mask); err != nil {
		return err
	}

	attr = C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTS, sq_psn: C.uint32_t(rts.SendPSN), timeout: C.uint8_t(rts.AckTimeout),
		retry_cnt: C.uint8_t(rts.RetryCount), rnr_retry: C.uint8_t(rts.RNRRetryCount), max_rd_atomic: C.uint8_t(rts.InitiatorDepth),
		path_mig_state: C.IBV_MIG_REARM}
	mask = C.IBV_QP_STATE | C.IBV_QP_SQ_PSN | C.IBV_QP_TIMEOUT | C.IBV_QP_RETRY_CNT | C.IBV_QP_RNR_RETRY | C.IBV_QP_MAX_QP_RD_ATOMIC
	if rts.Rearm {
		mask |= C.IBV_QP_PATH_MIG_STATE
	}
	return q.modify("RTS", &attr, mask)
}

// LoadAlternate arms a connected QP with the alternate path that a LAP agreed.
func (q *QP) LoadAlternate(r cm.Route) error {
	attr := C.struct_ibv_qp_attr{path_mig_state: C.IBV_MIG_REARM}
	return q.modify("its alternate path", &attr, setAlternate(&attr, &r)|C.IBV_QP_PATH_MIG_STATE)
}

// Migrate switches to the alternate path now; see client.Endpoint.ForceMigration.
func (q *QP) Migrate() error {
	return q.modify("its alternate path", &C.struct_ibv_qp_attr{path_mig_state: C.IBV_MIG_MIGRATED}, C.IBV_QP_PATH_MIG_STATE)
}

// Fail implements client.QP. It can only fail on a QP that is past using.
func (q *QP) Fail() {
	_ = q.modify("ERROR", &C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, C.IBV_QP_STATE)
}

// Reset implements client.QP.
func (q *QP) Reset() {
	_ = q.modify("RESET", &C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RESET}, C.IBV_QP_STATE)
}

// Close frees what New made. A wrapped QP is only let go.
func (q *QP) Close() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.destroy()
	if q.device != nil {
		q.device.forget(q)
	}
	return nil
}

func (d *Device) forget(q *QP) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.qps, q)
}
