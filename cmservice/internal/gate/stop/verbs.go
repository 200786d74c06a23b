package stop

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These follow the kernel's rdma_user_ioctl_cmds.h, ib_user_ioctl_cmds.h and ib_user_verbs.h.
// The ioctl interface serves whoever holds a file. The older write interface serves only its opener.
const (
	verbsIoctl = 0xc0181b01

	methodInvokeWrite, methodInfoHandles         = 0, 1
	attrCoreIn, attrCoreOut, attrWriteCommand    = 0, 1, 2
	attrObjectType, attrHandleCount, attrHandles = 0, 1, 2
	commandQueryQP, commandModifyQP              = 25, 26

	maskState, maskAV, maskAlternatePath, maskMigrationState, maskRemoteQPN = 1 << 0, 1 << 7, 1 << 14, 1 << 18, 1 << 20
)

type objectType uint16

const (
	objectQP objectType = 4
	// objectDEVX is mlx5's. Other drivers use the number for other things.
	objectDEVX objectType = 0x1001
)

type handle uint32

// qpState is the kernel's enum ib_qp_state.
type qpState uint8

const stateRTR, stateError qpState = 2, 6

// carriesData holds from RTR on, until the QP has failed.
func (s qpState) carriesData() bool { return s >= stateRTR && s < stateError }

type attribute struct {
	id, length uint16
	_          uint32
	// data is the value if that has 8 bytes at most, and else its address.
	data uint64
}

type ioctlRequest struct {
	length, object, method, count uint16
	_                             uint64
	driverID                      uint32
	_                             uint32
	attributes                    [3]attribute
}

type qpDestination struct {
	gid               [16]byte
	_                 uint32
	lid               uint16
	_                 uint16
	source            uint8
	_                 [5]uint8
	isGlobal, portNum uint8
}

type queryQPRequest struct {
	_      uint64
	handle handle
	mask   uint32
}

type queryQPResponse struct {
	primary, alternate qpDestination
	_                  [8]uint32
	remoteQPN          uint32
	_                  [2]uint32
	state              qpState
	_                  [2]uint8
	// migrationState is zero unless an alternate path is ready.
	migrationState uint8
	_              [16]uint8
}

type modifyQPRequest struct {
	_      [2]qpDestination
	handle handle
	mask   uint32
	_      [6]uint32
	state  qpState
	_      [15]uint8
}

// call is one ioctl on a verbs file. It keeps the buffers that it names from moving.
type call struct {
	request ioctlRequest
	pinner  runtime.Pinner
}

func constant(id uint16, value uint64) attribute { return attribute{id: id, length: 8, data: value} }

func buffer[T any](c *call, id uint16, values []T) attribute {
	first := &values[0]
	c.pinner.Pin(first)
	return attribute{id: id, length: uint16(len(values) * int(unsafe.Sizeof(*first))), data: uint64(uintptr(unsafe.Pointer(first)))}
}

func (c *call) run(f *file, method uint16, attributes ...attribute) error {
	defer c.pinner.Unpin()
	r := &c.request
	r.method, r.driverID = method, f.device.DriverID
	r.count = uint16(copy(r.attributes[:], attributes))
	r.length = uint16(unsafe.Offsetof(r.attributes)) + r.count*uint16(unsafe.Sizeof(attribute{}))
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(f.fd), verbsIoctl, uintptr(unsafe.Pointer(r)))
	if errno != 0 {
		return errno
	}
	return nil
}

// maxListed is as many handles as an attribute's length can cover.
const maxListed = 1<<16/4 - 1

// listHandles gives maxListed at most.
func (f *file) listHandles(of objectType) ([]handle, error) {
	var c call
	handles, count := make([]handle, maxListed), make([]uint32, 1)
	err := c.run(f, methodInfoHandles, constant(attrObjectType, uint64(of)), buffer(&c, attrHandleCount, count), buffer(&c, attrHandles, handles))
	return handles[:count[0]], err
}

func (f *file) queryQP(h handle) (*queryQPResponse, error) {
	var c call
	request := []queryQPRequest{{handle: h, mask: maskState | maskAV | maskAlternatePath | maskMigrationState | maskRemoteQPN}}
	response := make([]queryQPResponse, 1)
	err := c.run(f, methodInvokeWrite, constant(attrWriteCommand, commandQueryQP), buffer(&c, attrCoreIn, request), buffer(&c, attrCoreOut, response))
	return &response[0], err
}

// failQP moves a QP to the error state, in which it neither sends nor receives.
func (f *file) failQP(h handle) error {
	var c call
	request := []modifyQPRequest{{handle: h, mask: maskState, state: stateError}}
	return c.run(f, methodInvokeWrite, constant(attrWriteCommand, commandModifyQP), buffer(&c, attrCoreIn, request))
}
