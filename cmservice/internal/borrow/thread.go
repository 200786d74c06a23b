package borrow

import (
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// thread is one that still has its process's descriptors. That is the main thread, unless it has ended before the others.
type thread struct{ id, pidfd int }

// liveThread is zero if the process has none.
func liveThread(pid int) int {
	hasNamespace := func(id int) bool { return namespaceAt(fmt.Sprintf("/proc/%d/task/%d/ns/net", pid, id)) != 0 }
	if hasNamespace(pid) {
		return pid
	}
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid)) // a process that has exited has none
	for _, entry := range threads {
		if id, _ := strconv.Atoi(entry.Name()); hasNamespace(id) {
			return id
		}
	}
	return 0
}

// openThread takes Linux 6.9 for any but the main thread.
func openThread(pid int) (t thread, ok bool) {
	const ofThread = unix.O_EXCL // PIDFD_THREAD
	t.id = liveThread(pid)
	flags := ofThread
	if t.id == pid {
		flags = 0
	}
	var err error
	t.pidfd, err = unix.PidfdOpen(t.id, flags)
	return t, err == nil
}

func (t thread) close() { _ = unix.Close(t.pidfd) }

// take copies a descriptor, or returns -1.
func (t thread) take(number int) int {
	fd, err := unix.PidfdGetfd(t.pidfd, number, 0)
	if err != nil {
		return -1
	}
	return fd
}

// descriptors has the numbers, by what their link under /proc says.
func (t thread) descriptors() map[string]int {
	descriptors := map[string]int{}
	for name, link := range linksIn(fmt.Sprintf("/proc/%d/fd/", t.id)) {
		descriptors[link], _ = strconv.Atoi(name)
	}
	return descriptors
}

// openMapped opens a memfd that is mapped, and has no descriptor left, or returns -1.
func (t thread) openMapped(name string) int {
	dir := fmt.Sprintf("/proc/%d/map_files/", t.id)
	for entry, link := range linksIn(dir) {
		if link != name {
			continue
		}
		// A pod can give a file of its own such a name, or map another there meanwhile. So nothing is
		// opened, with the agent's rights, until it has shown itself to be ordinary memory.
		handle, err := unix.Open(dir+entry, unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return -1
		}
		defer unix.Close(handle)
		return reopenMemory(handle, name)
	}
	return -1
}

func reopenMemory(handle int, name string) int {
	path := fmt.Sprintf("/proc/self/fd/%d", handle)
	var file unix.Statx_t
	err := unix.Statx(handle, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &file)
	link, _ := os.Readlink(path)
	if err != nil || link != name || !isOnMemfdDevice(&file) {
		return -1
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return -1
	}
	return fd
}

// isOnMemfdDevice compares with a memfd of our own: the kernel has one file system for all.
func isOnMemfdDevice(file *unix.Statx_t) bool {
	own, err := unix.MemfdCreate("probe", unix.MFD_CLOEXEC)
	if err != nil {
		return false
	}
	defer unix.Close(own)
	var st unix.Stat_t
	return unix.Fstat(own, &st) == nil && st.Dev == unix.Mkdev(file.Dev_major, file.Dev_minor)
}

// linksIn has the targets of a folder's links, by name.
func linksIn(dir string) map[string]string {
	links := map[string]string{}
	entries, _ := os.ReadDir(dir) // a process that has exited has none
	for _, entry := range entries {
		links[entry.Name()], _ = os.Readlink(dir + entry.Name())
	}
	return links
}

func namespaceAt(path string) netns.ID {
	var st unix.Stat_t
	_ = unix.Stat(path, &st) // a process that has exited is in none
	return netns.ID(st.Ino)
}
