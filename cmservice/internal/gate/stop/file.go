package stop

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qpowner"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
)

// device is a Device with its verbs file.
type device struct {
	Device
	rdmadev.VerbsFile
}

// file is a borrowed verbs file. It keeps its QPs alive, even after their program has exited, so it is closed soon.
type file struct {
	fd     int
	device *device
	// holders have a descriptor for it. There is at least one.
	holders []nodeapi.Process
}

func numbersOf(devices []device) (numbers []uint64) {
	for _, d := range devices {
		numbers = append(numbers, d.Number)
	}
	return numbers
}

// processOf has only the ID of one whose main thread has ended.
func processOf(pid int) nodeapi.Process {
	process := qpowner.OwnerOf(rdmadev.Thread(pid)).Process
	process.PID = int32(pid)
	return process
}

// borrowFiles has each file once, though a program's children have it too.
func borrowFiles(pids []int, devices []device) (files []*file, err error) {
	numbers := numbersOf(devices)
	for _, pid := range pids {
		copies, failure := borrow.DeviceFiles(pid, numbers)
		err = errors.Join(err, failure)
		if len(copies) == 0 {
			continue
		}
		holder := processOf(pid)
		for _, borrowed := range copies {
			known := slices.IndexFunc(files, func(f *file) bool { return borrow.IsSameFile(f.fd, borrowed.FD) })
			if known < 0 {
				files = append(files, &file{borrowed.FD, &devices[slices.Index(numbers, borrowed.Number)], []nodeapi.Process{holder}})
				continue
			}
			files[known].holders = append(files[known].holders, holder)
			_ = unix.Close(borrowed.FD)
		}
	}
	return files, err
}

// qpHandles may have some that are no QP's.
func (f *file) qpHandles() ([]handle, error) {
	// The kernel gives out the lowest free handle, and no adapter has room for more objects than this.
	const handleLimit = 1 << 20
	handles, err := f.listHandles(objectQP)
	if len(handles) < maxListed {
		return handles, err
	}
	handles = make([]handle, handleLimit)
	for i := range handles {
		handles[i] = handle(i)
	}
	return handles, nil
}

// readQP reports false unless the handle is that of a QP which carries data.
func (f *file) readQP(h handle) (qp QP, ok bool) {
	found, err := f.queryQP(h)
	if err != nil || !found.state.carriesData() {
		return qp, false
	}
	qp = QP{Holders: f.holders, Primary: f.device.destinationOf(&found.primary), Source: found.primary.source,
		RemoteQPN: mad.QPN(found.remoteQPN) & mad.MaxQPN}
	if found.migrationState != 0 {
		qp.Alternate = f.device.destinationOf(&found.alternate)
	}
	return qp, true
}

func (d *device) destinationOf(path *qpDestination) access.Destination {
	to := access.Destination{Device: d.Index, Port: path.portNum}
	if slices.Contains(d.InfiniBandPorts, to.Port) {
		to.LID = mad.LID(path.lid)
	}
	if path.isGlobal != 0 {
		to.GID = path.gid
	}
	return to
}

func (f *file) hasDEVXObjects() bool {
	handles, _ := f.listHandles(objectDEVX) // it fails where the device has no DEVX
	return len(handles) > 0
}
