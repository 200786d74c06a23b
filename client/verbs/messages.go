//go:build verbs

package verbs

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

/*
#include <infiniband/verbs.h>

static int post_send(struct ibv_qp *qp, struct ibv_mr *mr, uint32_t size) {
	struct ibv_sge sge = {(uintptr_t)mr->addr, size, mr->lkey};
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
	return ibv_post_send(qp, &wr, &bad);
}
*/
import "C"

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
		_ = q.postReceive(r, int(wc.wr_id)) // fails only after the end
		return nil
	})
	return message, err
}
