package client

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Why a connection has ended. A verb's own failures are the codes of package cm.
var (
	ErrDisconnected = errors.New("disconnected")
	ErrPortGone     = errors.New("the pod lost the interface or its address")
	ErrBroken       = errors.New("the connection was broken; rdma-cm-plugin why gives the cause")
)

// RejectError is a REJ from the peer.
type RejectError struct {
	cm.Rejection
	service mad.ServiceID
	pkey    mad.PKey
	mtu     mad.MTU
}

func (e *RejectError) Error() string {
	msg := fmt.Sprintf("rejected: %v (reason %d)", e.Reason, uint16(e.Reason))
	if e.Reason == mad.RejectInvalidServiceID {
		return msg + fmt.Sprintf(": nothing listens on %v in partition %v", e.service, e.pkey)
	}
	if most := e.MaxMTU(); most != 0 {
		return msg + fmt.Sprintf(": the path MTU here is %d, and the peer takes at most %d", e.mtu.Bytes(), most.Bytes())
	}
	for _, data := range [][]byte{e.Info, e.PrivateData} {
		data = bytes.TrimRight(data, "\x00")
		if len(data) > 0 && e.Reason == mad.RejectConsumer {
			msg += fmt.Sprintf(": %q", data)
		}
	}
	return msg
}

// NoAnswerError means that every retry went unanswered.
type NoAnswerError struct {
	// Detail is the agent's account, with the likely cause.
	Detail string
}

func (e *NoAnswerError) Error() string { return e.Detail }

// Timeout is true, as for a net.Error.
func (*NoAnswerError) Timeout() bool { return true }
