//go:build verbs

package verbs

import (
	"fmt"
	"sync"
	"syscall"
	"unsafe"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

/*
#include <endian.h>
#include <stdlib.h>
#include <infiniband/verbs.h>

static struct ibv_mr *register_memory(struct ibv_pd *pd, void *at, size_t size) {
	return ibv_reg_mr(pd, at, size, IBV_ACCESS_LOCAL_WRITE);
}
static int post_receive(struct ibv_qp *qp, struct ibv_mr *mr, size_t offset, uint32_t size) {
	struct ibv_sge sge = {(uintptr_t)mr->addr + offset, size, mr->lkey};
	struct ibv_recv_wr wr = {.wr_id = offset, .sg_list = &sge, .num_sge = 1}, *bad;
	return ibv_post_recv(qp, &wr, &bad);
}
static uint64_t guid_of(struct ibv_device *d) { return be64toh(ibv_get_device_guid(d)); }
*/
import "C"

// resources are what a QP from New is made of. The first message's room in
// memory is for sending, and the rest for receiving.
type resources struct {
	context     *C.struct_ibv_context
	pd          *C.struct_ibv_pd
	sent, heard *C.struct_ibv_cq
	memory      []byte
	mr          *C.struct_ibv_mr
	sending     sync.Mutex
}

func (q *QP) create(adapter mad.GUID) (err error) {
	const maxMemory = 1 << 30
	depth, size := q.cfg.Depth, q.cfg.MessageSize
	if depth < 1 || size < 1 || depth >= maxMemory/size || q.cfg.Transport > mad.UC {
		return fmt.Errorf("a QP is RC or UC, with Depth × MessageSize under %d bytes", maxMemory)
	}
	if d := q.device; d != nil {
		q.adapter = d.adapter
		return q.createQP(d.pd, d.cq, d.cq, depth)
	}
	r := &resources{}
	q.own, q.adapter = r, adapter
	r.context, err = openAdapter(adapter)
	if err != nil {
		return err
	}
	r.pd, err = C.ibv_alloc_pd(r.context)
	if r.pd == nil {
		return fmt.Errorf("allocating a protection domain: %w", err)
	}
	for _, cq := range []**C.struct_ibv_cq{&r.sent, &r.heard} {
		*cq, err = C.ibv_create_cq(r.context, C.int(depth), nil, nil, 0)
		if *cq == nil {
			return fmt.Errorf("creating a completion queue: %w", err)
		}
	}
	r.memory = unsafe.Slice((*byte)(C.malloc(C.size_t((depth+1)*size))), (depth+1)*size)
	r.mr, err = C.register_memory(r.pd, unsafe.Pointer(&r.memory[0]), C.size_t(len(r.memory)))
	if r.mr == nil {
		return fmt.Errorf("registering %d bytes (is the locked-memory limit too low?): %w", len(r.memory), err)
	}
	return q.createQP(r.pd, r.sent, r.heard, 1)
}

func (q *QP) createQP(pd *C.struct_ibv_pd, sent, heard *C.struct_ibv_cq, sends int) (err error) {
	attr := C.struct_ibv_qp_init_attr{send_cq: sent, recv_cq: heard, qp_type: C.IBV_QPT_RC,
		cap: C.struct_ibv_qp_cap{max_send_wr: C.uint32_t(sends), max_recv_wr: C.uint32_t(q.cfg.Depth), max_send_sge: 1, max_recv_sge: 1}}
	if q.cfg.Transport == mad.UC {
		attr.qp_type = C.IBV_QPT_UC
	}
	q.qp, err = C.ibv_create_qp(pd, &attr)
	if q.qp == nil {
		return fmt.Errorf("creating a QP: %w", err)
	}
	return nil
}

func (q *QP) destroy() {
	r, qp := q.own, q.qp
	q.own, q.qp = nil, nil
	if qp != nil && !q.wrapped {
		C.ibv_destroy_qp(qp)
	}
	if r == nil {
		return
	}
	if r.mr != nil {
		C.ibv_dereg_mr(r.mr)
	}
	C.free(unsafe.Pointer(unsafe.SliceData(r.memory)))
	for _, cq := range []*C.struct_ibv_cq{r.sent, r.heard} {
		if cq != nil {
			C.ibv_destroy_cq(cq)
		}
	}
	if r.pd != nil {
		C.ibv_dealloc_pd(r.pd)
	}
	if r.context != nil {
		C.ibv_close_device(r.context)
	}
}

// with runs f while the resources cannot be freed.
func (q *QP) with(f func(*resources) error) error {
	q.mu.RLock()
	defer q.mu.RUnlock()
	if q.own == nil {
		return errClosed
	}
	return f(q.own)
}

func posted(rc C.int) error {
	if rc != 0 {
		return fmt.Errorf("posting a work request: %w", syscall.Errno(rc))
	}
	return nil
}

func (q *QP) postReceives() error {
	return q.with(func(r *resources) (err error) {
		// An earlier connection's flushed requests are not this one's.
		for wc := new(C.struct_ibv_wc); C.ibv_poll_cq(r.heard, 1, wc) > 0 || C.ibv_poll_cq(r.sent, 1, wc) > 0; {
			continue
		}
		for i := 1; i <= q.cfg.Depth && err == nil; i++ {
			err = q.postReceive(r, i*q.cfg.MessageSize)
		}
		return err
	})
}

func (q *QP) postReceive(r *resources, offset int) error {
	return posted(C.post_receive(q.qp, r.mr, C.size_t(offset), C.uint32_t(q.cfg.MessageSize)))
}

func openAdapter(adapter mad.GUID) (*C.struct_ibv_context, error) {
	var n C.int
	list, err := C.ibv_get_device_list(&n)
	if list == nil {
		return nil, fmt.Errorf("listing RDMA devices: %w", err)
	}
	defer C.ibv_free_device_list(list)
	for _, device := range unsafe.Slice(list, n) {
		if mad.GUID(C.guid_of(device)) == adapter {
			context, err := C.ibv_open_device(device)
			if context == nil {
				return nil, fmt.Errorf("opening RDMA device %v: %w", adapter, err)
			}
			return context, nil
		}
	}
	return nil, fmt.Errorf("the container sees no RDMA device with GUID %v: it needs a VF or Soft-RoCE, and its file under /dev/infiniband", adapter)
}
