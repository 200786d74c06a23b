package kernelcm

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Device is the kernel CM's file, which the module rdma_ucm makes.
const Device = "/dev/infiniband/rdma_cm"

// resolveTimeoutMS is generous: the agent has resolved the same neighbour a moment before.
const resolveTimeoutMS = 3000

// file is an open Device. Only the process that opened it can write to it.
type file int

func openFile() (file, error) {
	fd, err := unix.Open(Device, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("opening %s: %w", Device, err)
	}
	return file(fd), nil
}

func (f file) close() { _ = unix.Close(int(f)) }

// send writes a command that has no response.
func send[In any](f file, command ucmabi.Command, in In) error { return write(f, command, in, 0) }

func write[In any](f file, command ucmabi.Command, in In, responseSize uintptr) error {
	message := struct {
		header ucmabi.Header
		body   In
	}{ucmabi.Header{Command: command, Size: uint16(unsafe.Sizeof(in)), Room: uint16(responseSize)}, in}
	for {
		_, err := unix.Write(int(f), ucmabi.Bytes(&message))
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// ask writes the command that build makes, given the address for its response.
func ask[Out, In any](f file, command ucmabi.Command, build func(ucmabi.Pointer) In) (*Out, error) {
	out := new(Out)
	var pin runtime.Pinner
	pin.Pin(out)
	defer pin.Unpin()
	return out, write(f, command, build(ucmabi.Pointer(uintptr(unsafe.Pointer(out)))), unsafe.Sizeof(*out))
}

func askAbout[Out any](f file, command ucmabi.Command, id ID, argument uint32) (*Out, error) {
	return ask[Out](f, command, func(response ucmabi.Pointer) ucmabi.Question {
		return ucmabi.Question{Response: response, ID: id, Argument: argument}
	})
}

func option[Value any](f file, id ID, level, name uint32, value Value) error {
	var pin runtime.Pinner
	pin.Pin(&value)
	defer pin.Unpin()
	address := ucmabi.Pointer(uintptr(unsafe.Pointer(&value)))
	return send(f, ucmabi.SetOption,
		ucmabi.SetOptionArgs{Value: address, ID: id, Level: level, Name: name, Size: uint32(unsafe.Sizeof(value))})
}

// create makes an ID in the calling thread's network namespace.
func (f file) create(key Key, space mad.PortSpace, qpType ucmabi.QPType) (ID, error) {
	id, err := ask[ID](f, ucmabi.CreateID, func(response ucmabi.Pointer) ucmabi.CreateIDArgs {
		return ucmabi.CreateIDArgs{User: key, Response: response, Space: space, QPType: qpType}
	})
	return *id, err
}

// destroy can wait for over a minute, until a message of the ID's has had all its retries.
func (f file) destroy(id ID) {
	_, _ = askAbout[uint32](f, ucmabi.DestroyID, id, 0) // it fails only for an ID that is gone
}

// take moves an ID here, with its events, from a file that may be another process's.
func (f file) take(id ID, from file) error {
	_, err := askAbout[uint32](f, ucmabi.MigrateID, id, uint32(from))
	return err
}

func (f file) bind(id ID, address netip.AddrPort, ifIndex int) error {
	return send(f, ucmabi.BindIP, ucmabi.BindIPArgs{Address: newAddress(address, ifIndex), ID: id})
}

// resolve is for an ID that is bound.
func (f file) resolve(id ID, to netip.AddrPort, ifIndex int) error {
	return send(f, ucmabi.ResolveIP, ucmabi.ResolveIPArgs{To: newAddress(to, ifIndex), ID: id, TimeoutMS: resolveTimeoutMS})
}

// resolveGID binds an ID to the start of a path, on any port number, and resolves a service at its end.
func (f file) resolveGID(id ID, path *cm.Path, service mad.ServiceID) error {
	const anyPort = ^uint64(math.MaxUint16)
	size := uint16(ucmabi.Size[ucmabi.InfiniBand]())
	return send(f, ucmabi.ResolveAddr, ucmabi.ResolveAddrArgs{ID: id, TimeoutMS: resolveTimeoutMS, FromSize: size, ToSize: size,
		From: newGIDAddress(path.LocalGID, path.PKey, mad.SpaceIB.Service(0), anyPort),
		To:   newGIDAddress(path.RemoteGID, path.PKey, service, math.MaxUint64)})
}

// setPath takes the place of resolving a route.
func (f file) setPath(id ID, p *cm.Path) error {
	record := p.Record()
	return option(f, id, ucmabi.LevelIB, ucmabi.OptionPath, ucmabi.PathData{Flags: ucmabi.PrimaryPath, Record: record.Bytes()})
}

func (f file) route(id ID) (*ucmabi.RouteResponse, error) {
	return askAbout[ucmabi.RouteResponse](f, ucmabi.QueryRoute, id, 0)
}

func (f file) attributes(id ID, state uint32) (*ucmabi.QPAttributes, error) {
	return askAbout[ucmabi.QPAttributes](f, ucmabi.InitQPAttr, id, state)
}

// notify fails with EISCONN if the connection is established, and with EINVAL unless a REP awaits its RTU.
func (f file) notify(id ID) error {
	return send(f, ucmabi.Notify, ucmabi.Order{ID: id, Argument: ucmabi.CommunicationEstablished})
}

// nextEvent is for a file that polls readable. It might otherwise block, since a
// client that holds a copy of the file can clear its O_NONBLOCK.
func (f file) nextEvent() (*ucmabi.EventResponse, error) {
	return ask[ucmabi.EventResponse](f, ucmabi.GetEvent, func(response ucmabi.Pointer) ucmabi.Pointer { return response })
}
