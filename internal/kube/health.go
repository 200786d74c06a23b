package kube

import (
	"errors"
	"sync"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// part is one that registers with the kubelet or the runtime.
type part string

const nriPart part = "NRI plugin"

func devicePluginPart(resource string) part { return part("device plugin " + resource) }

// health is what doctor is told.
type health struct {
	mu sync.Mutex
	// parts has nil for one that is registered, and nothing for one that has yet to try.
	parts map[part]error
	// controller is the controller's last report, which came at reportedAt.
	controller []nodeapi.Finding
	reportedAt time.Time
}

func (h *health) init() { h.parts = map[part]error{} }

func (h *health) set(name part, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.parts[name] = err
}

// check says why a part is not registered.
func (h *health) check(name part) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	err, hasTried := h.parts[name]
	if !hasTried {
		return errors.New("it has not registered yet")
	}
	return err
}
