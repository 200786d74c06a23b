//go:build verbs

package verbs

// #include <infiniband/verbs.h>
import "C"

import (
	"fmt"
	"sync"
	"syscall"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Device is an open adapter whose QPs share one protection domain and one
// completion queue, for a program that has many connections and its own data path.
type Device struct {
	adapter mad.GUID
	context *C.struct_ibv_context
	limits  C.struct_ibv_device_attr
	pd      *C.struct_ibv_pd
	cq      *C.struct_ibv_cq

	mu  sync.Mutex
	qps map[*QP]struct{}
}

// deviceQueue is the size of a Device's completion queue.
const deviceQueue = 4096

// Open opens an adapter; client.Route and cm.Connection name theirs.
func Open(adapter mad.GUID) (d *Device, err error) {
	d = &Device{adapter: adapter, qps: map[*QP]struct{}{}}
	d.context, err = openAdapter(adapter)
	if err != nil {
		return nil, err
	}
	if rc := C.ibv_query_device(d.context, &d.limits); rc != 0 {
		err = syscall.Errno(rc)
	} else if d.pd, err = C.ibv_alloc_pd(d.context); d.pd != nil {
		d.cq, err = C.ibv_create_cq(d.context, deviceQueue, nil, nil, 0)
	}
	if d.cq == nil {
		_ = d.Close()
		return nil, fmt.Errorf("setting up RDMA device %v: %w", adapter, err)
	}
	return d, nil
}

// NewQP makes a QP without buffers, so without Send and Receive: post to Raw.
// Of cfg, MessageSize does not apply.
func (d *Device) NewQP(cfg Config) *QP {
	q := New(cfg)
	q.device = d
	d.mu.Lock()
	defer d.mu.Unlock()
	d.qps[q] = struct{}{}
	return q
}

// Close closes the device's QPs too.
func (d *Device) Close() error {
	d.mu.Lock()
	qps := d.qps
	d.qps = nil
	d.mu.Unlock()
	for q := range qps {
		_ = q.Close()
	}
	if d.cq != nil {
		C.ibv_destroy_cq(d.cq)
	}
	if d.pd != nil {
		C.ibv_dealloc_pd(d.pd)
	}
	if d.context != nil {
		C.ibv_close_device(d.context)
	}
	d.cq, d.pd, d.context = nil, nil, nil
	return nil
}
