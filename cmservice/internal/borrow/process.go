package borrow

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// ProcessesIn lists those in some network namespaces.
func ProcessesIn(namespaces []netns.ID) (pids []int) {
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is well formed
	for _, dir := range processes {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		if isIn(pid, namespaces) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func isIn(pid int, namespaces []netns.ID) bool {
	return slices.Contains(namespaces, namespaceAt(fmt.Sprintf("/proc/%d/ns/net", liveThread(pid))))
}

// DeviceFile is our copy of a process's descriptor for a character device.
type DeviceFile struct {
	FD int
	// Number is the device's dev_t.
	Number uint64
}

// charDeviceAt is zero for any other file. It asks no file system, since a pod's own could hold us up for ever.
func charDeviceAt(dir int, path string, flags int) uint64 {
	var file unix.Statx_t
	err := unix.Statx(dir, path, flags|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &file)
	if err != nil || file.Mode&unix.S_IFMT != unix.S_IFCHR {
		return 0
	}
	return unix.Mkdev(file.Rdev_major, file.Rdev_minor)
}

// DeviceFiles copies a process's descriptors for some devices. A process that has exited has none.
// After an error there may be more.
func DeviceFiles(pid int, numbers []uint64) (files []DeviceFile, err error) {
	t, ok := openThread(pid)
	if !ok {
		return nil, nil
	}
	defer t.close()
	dir := fmt.Sprintf("/proc/%d/fd/", t.id)
	entries, err := os.ReadDir(dir)
	if errors.Is(err, os.ErrPermission) {
		return nil, err
	}
	for _, entry := range entries {
		device := charDeviceAt(unix.AT_FDCWD, dir+entry.Name(), 0)
		if !slices.Contains(numbers, device) {
			continue
		}
		descriptor, _ := strconv.Atoi(entry.Name())
		fd, err := unix.PidfdGetfd(t.pidfd, descriptor, 0)
		switch {
		case errors.Is(err, unix.EBADF), errors.Is(err, unix.ESRCH):
		case err != nil:
			return files, fmt.Errorf("taking a descriptor of process %d: %w", pid, err)
		case charDeviceAt(fd, "", unix.AT_EMPTY_PATH) == device:
			files = append(files, DeviceFile{fd, device})
		default:
			// The process has put another file there, and closing that can wait for the pod.
			go unix.Close(fd)
		}
	}
	return files, nil
}

// IsSameFile reports whether two of our descriptors come from one open. It is false if the kernel cannot tell.
func IsSameFile(a, b int) bool {
	const kcmpFile = 0
	self := uintptr(os.Getpid())
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, self, self, kcmpFile, uintptr(a), uintptr(b), 0)
	return errno == 0 && order == 0
}

// MapsDevice reports whether a process has a mapping of one of some devices, which keeps that file open.
func MapsDevice(pid int, numbers []uint64) bool {
	mappings, _ := filepath.Glob(fmt.Sprintf("/proc/%d/map_files/*", liveThread(pid))) // the pattern is well formed
	return slices.ContainsFunc(mappings, func(path string) bool { return slices.Contains(numbers, charDeviceAt(unix.AT_FDCWD, path, 0)) })
}

var parkedFiles = regexp.MustCompile(`(?m)^scm_fds:\s+[1-9]`)

// HasParkedFiles reports whether files wait in one of a process's sockets, which keeps them open.
func HasParkedFiles(pid int) bool {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", liveThread(pid))) // the pattern is well formed
	return slices.ContainsFunc(descriptors, func(path string) bool {
		info, _ := os.ReadFile(path) // it may have been closed
		return parkedFiles.Match(info)
	})
}

// Kill ends a process, unless its ID has by now gone to one outside the namespaces.
func Kill(pid int, namespaces []netns.ID) (killed bool) {
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	defer unix.Close(pidfd)
	return isIn(pid, namespaces) && unix.PidfdSendSignal(pidfd, unix.SIGKILL, nil, 0) == nil
}
