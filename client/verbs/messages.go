//go:build verbs

package verbs

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

/*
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
static int post_send(struct ibv_qp *qp, struct ibv_mr *mr, uint32_t size) {
	struct ibv_sge sge = {(uintptr_t)mr->addr, size, mr->lkey};
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
	return ibv_post_send(qp, &wr, &bad);
}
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
			err = posted(C.post_receive(q.qp, r.mr, C.size_t(i*q.cfg.MessageSize), C.uint32_t(q.cfg.MessageSize)))
		}
		return err
	})
}

// complete polls for one completion, less and less often, and passes it to then.
func (q *QP) complete(ctx context.Context, receive bool, then func(*resources, *C.struct_ibv_wc) error) error {
	var wc C.struct_ibv_wc
	var found bool
	var err error
	// Each try looks at ctx itself, so that a completion which has come still counts.
	retry.Pace{First: time.Microsecond, Longest: time.Millisecond, Limit: retry.NoLimit}.Until(context.Background(), func() bool {
		err = q.with(func(r *resources) error {
			cq := r.sent
			if receive {
				cq = r.heard
			}
			found = C.ibv_poll_cq(cq, 1, &wc) > 0
			switch {
			case !found:
				return ctx.Err()
			case wc.status == C.IBV_WC_WR_FLUSH_ERR:
				return io.EOF
			case wc.status != C.IBV_WC_SUCCESS:
				return fmt.Errorf("the work request failed: %s", C.GoString(C.ibv_wc_status_str(wc.status)))
			}
			return then(r, &wc)
		})
		return found || err != nil
	})
	return err
}

// Send sends one message and waits for its completion. It returns io.EOF once
// the connection has ended. If ctx ends first, the QP fails.
func (q *QP) Send(ctx context.Context, message []byte) error {
	if len(message) > q.cfg.MessageSize {
		return fmt.Errorf("the message has %d bytes, and MessageSize is %d", len(message), q.cfg.MessageSize)
	}
	var own *resources
	if err := q.with(func(r *resources) error { own = r; return nil }); err != nil {
		return err
	}
	own.sending.Lock()
	defer own.sending.Unlock()
	if err := q.with(func(r *resources) error { return posted(C.post_send(q.qp, r.mr, C.uint32_t(copy(r.memory, message)))) }); err != nil {
		return err
	}
	err := q.complete(ctx, false, func(*resources, *C.struct_ibv_wc) error { return nil })
	if err != nil {
		q.Fail() // the adapter may still be reading the buffer
	}
	return err
}

// Receive waits for one message. It returns io.EOF once the connection has ended.
func (q *QP) Receive(ctx context.Context) (message []byte, err error) {
	err = q.complete(ctx, true, func(r *resources, wc *C.struct_ibv_wc) error {
		message = bytes.Clone(r.memory[wc.wr_id:][:wc.byte_len])
		_ = posted(C.post_receive(q.qp, r.mr, wc.wr_id, C.uint32_t(q.cfg.MessageSize))) // fails only after the end
		return nil
	})
	return message, err
}
