package gsi

import (
	"encoding/binary"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Limits are an adapter's bounds on a connection.
type Limits struct {
	ResponderResources, InitiatorDepth uint8
	AckDelay                           mad.Timeout
}

// usualLimits are those of current HCAs, and serve where no device answers.
var usualLimits = Limits{16, 16, 16}

// QueryLimits asks the device with the two verbs commands that need no driver
// library. A driver that insists on its own arguments gets the usual limits.
func QueryLimits(ns *netns.NS, link *Link) Limits {
	if link.VerbsNode == "" {
		return usualLimits
	}
	fd, err := openNode(ns, link.VerbsNode)
	if err != nil {
		return usualLimits
	}
	defer unix.Close(fd)

	// From ib_user_verbs.h.
	const getContext, queryDevice, contextSize, deviceSize = 0, 1, 8, 176
	const responderAt, initiatorAt, ackDelayAt = 88, 100, 170
	response := make([]byte, deviceSize)
	var pin runtime.Pinner
	pin.Pin(&response[0])
	defer pin.Unpin()
	order := binary.NativeEndian
	ask := func(command uint32, size uint16) bool {
		b := order.AppendUint16(order.AppendUint16(order.AppendUint32(nil, command), 4), size/4)
		_, err := unix.Write(fd, order.AppendUint64(b, uint64(uintptr(unsafe.Pointer(&response[0])))))
		return err == nil
	}
	if !ask(getContext, contextSize) {
		return usualLimits
	}
	_ = unix.Close(int(order.Uint32(response))) // the context's event descriptor
	if !ask(queryDevice, deviceSize) {
		return usualLimits
	}
	return Limits{uint8(min(order.Uint32(response[responderAt:]), 255)), uint8(min(order.Uint32(response[initiatorAt:]), 255)),
		mad.Timeout(response[ackDelayAt])}
}
