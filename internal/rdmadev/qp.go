package rdmadev

import (
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// From rdma_netlink.h.
const (
	getPort, getQPs, getDomains = 5, 10, 14

	attrQPs, attrDomains           = 19, 46
	attrLocalQPN, attrRemoteQPN    = 21, 22
	attrType, attrState            = 26, 27
	attrThread, attrKernelName     = 28, 29
	attrInterfaceIndex, attrDomain = 50, 60
	attrDriverDetails              = 97
)

// MaxQPs bounds one device's listing.
const MaxQPs = 1 << 16

// Thread is a thread's ID, as the caller's PID namespace has it.
type Thread int32

// Domain is a protection domain's number on its device.
type Domain uint32

// QP is a queue pair that a program has made.
type QP struct {
	Number, Remote mad.QPN
	// Port is zero until the QP has left RESET.
	Port uint8
	// Type and State are the kernel's enum ib_qp_type and enum ib_qp_state.
	Type, State uint8
	// Thread made it. It is zero if that has exited, or is hidden from the caller.
	Thread Thread
	// Domain is valid if HasDomain. An XRC target has none.
	Domain    Domain
	HasDomain bool
}

// ListsRemote reports whether Remote is the QP's. For other types than RC, UC and UD, the kernel leaves it zero though there is one.
func (qp *QP) ListsRemote() bool {
	const typeRC, typeUD = 2, 4
	return qp.Type >= typeRC && qp.Type <= typeUD
}

// eachResource visits the entries of a reply's table, but for the kernel's own.
func eachResource(reply []byte, table uint16, visit func(attributes)) {
	eachAttribute(parseAttributes(reply)[table], func(_ uint16, value []byte) {
		if entry := parseAttributes(value); !entry.has(attrKernelName) {
			visit(entry)
		}
	})
}

func parseQP(a attributes) QP {
	return QP{Number: mad.QPN(a.number(attrLocalQPN)), Remote: mad.QPN(a.number(attrRemoteQPN)), Port: uint8(a.number(attrPortIndex)),
		Type: uint8(a.number(attrType)), State: uint8(a.number(attrState)), Thread: Thread(a.number(attrThread)),
		Domain: Domain(a.number(attrDomain)), HasDomain: a.has(attrDomain)}
}

// dump fails for a table of more than MaxQPs entries.
func dump(index Index, command int, table uint16, visit func(attributes)) error {
	count := 0
	// Without this, the kernel leaves out the QPs of a driver's own types, such as mlx5's DC.
	details := nl.NewRtAttr(attrDriverDetails, nl.Uint8Attr(1))
	err := newRequest(command, unix.NLM_F_DUMP, indexAttr(index), details).ExecuteIter(unix.NETLINK_RDMA, 0, func(reply []byte) bool {
		eachResource(reply, table, func(entry attributes) {
			count++
			visit(entry)
		})
		return count <= MaxQPs
	})
	if count > MaxQPs {
		return fmt.Errorf("the device has more than %d, which is the most that are listed; rdma resource show lists any number", MaxQPs)
	}
	return err
}

// QPs lists a device's. The kernel asks the driver about each, which on an adapter is a firmware command.
func QPs(index Index) (all []QP, err error) {
	err = dump(index, getQPs, attrQPs, func(entry attributes) { all = append(all, parseQP(entry)) })
	return all, err
}

// IsQP1Failed reports whether a port's QP 1 is in the error state, where it sends and receives nothing.
// The kernel does not bring it back.
func IsQP1Failed(index Index, port uint8) (bool, error) {
	const stateError, portShift = 6, 24
	// Each port has a QP 1, so the kernel's table has the port in the number.
	qp, err := getQP(index, port, mad.QPN(port)<<portShift|mad.GSIQPN)
	return qp.State == stateError, err
}

// FindQP finds one by its number, also of the kernel's own.
func FindQP(index Index, port uint8, number mad.QPN) (qp QP, isThere bool) {
	qp, err := getQP(index, port, number)
	return qp, err == nil
}

func getQP(index Index, port uint8, number mad.QPN) (QP, error) {
	numberAttr := nl.NewRtAttr(attrLocalQPN, nl.Uint32Attr(uint32(number)))
	replies, err := newRequest(getQPs, 0, indexAttr(index), portAttr(port), numberAttr).Execute(unix.NETLINK_RDMA, 0)
	if len(replies) == 0 {
		return QP{}, err
	}
	return parseQP(parseAttributes(replies[0])), err
}

// DomainMakers has the thread that made each protection domain, where that is known.
func DomainMakers(index Index) (map[Domain]Thread, error) {
	makers := map[Domain]Thread{}
	err := dump(index, getDomains, attrDomains, func(entry attributes) {
		makers[Domain(entry.number(attrDomain))] = Thread(entry.number(attrThread))
	})
	return makers, err
}
