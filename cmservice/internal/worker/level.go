package worker

import (
	"context"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// levelWait is short, since a container's start may wait for it, once for each interface.
const levelWait = 150 * time.Millisecond

// ServiceLevel is the one that a connection from an interface would get, or nil if it cannot be learnt. It blocks.
func (w *Worker) ServiceLevel(ctx context.Context, ifName string) *uint8 {
	var scope nodeapi.Scope
	var link *gsi.Link
	var sa *gsi.SA
	// A pod that has gone has no link.
	_ = w.do(ctx, func() {
		for _, l := range w.links {
			if l.attachment.IfName == ifName {
				scope, _ = w.core.Scope(l.id)
				link, sa = w.core.Link(l.id), l.ports.SA()
			}
		}
	})
	switch {
	case link == nil:
	case sa != nil:
		return levelOfPartition(ctx, sa, link)
	case link.Ethernet && scope.NoKernelCM == "":
		return w.levelOfClass(link, scope.TrafficClass)
	}
	return nil
}

// levelOfPartition asks for the path from the port to itself.
func levelOfPartition(ctx context.Context, sa *gsi.SA, link *gsi.Link) *uint8 {
	ctx, cancel := context.WithTimeout(ctx, levelWait)
	defer cancel()
	own := link.Addresses[0].GID
	path, err := sa.PathFor(ctx, mad.PathRequest{SGID: own, DGID: own, PKey: link.Granted})
	if err != nil {
		return nil
	}
	return &path.SL
}

// levelOfClass takes nil for the device's default class.
func (w *Worker) levelOfClass(link *gsi.Link, class *uint8) *uint8 {
	i := slices.IndexFunc(link.Addresses, func(a gsi.Address) bool { return a.IP.IsGlobalUnicast() })
	if i < 0 {
		return nil
	}
	from := link.Addresses[i].IP
	classes, err := kernelcm.QueryClasses(w.ns, from, link.InterfaceOf(from).IfIndex)
	if err != nil {
		return nil
	}
	if class == nil {
		class = &classes.Default
	}
	return new(classes.Level(*class))
}
