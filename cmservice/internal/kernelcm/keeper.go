package kernelcm

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// A keeper is a datagram socket that its client never reads. A file that is sent
// to it stays open, in its queue, for as long as the client lives. The next agent
// borrows the socket from the client's process, and finds the file there. The
// client takes no part in either, so it may be busy, asleep or stopped.

// maxKept bounds what is read from a keeper, which its client can fill with anything.
const maxKept = 16

// canBorrow reports whether this kernel has pidfd_getfd, which came with Linux 5.6.
var canBorrow = sync.OnceValue(func() bool {
	_, err := unix.PidfdGetfd(-1, 0, 0)
	return errors.Is(err, unix.EBADF)
})

// giveToKeeper runs inside the pod. A file that no agent could take back is not
// given: its IDs would live on with nobody to serve them.
func giveToKeeper(keeper Keeper, f file) error {
	if keeper == 0 {
		return errors.New("its preload library is from an earlier release, or the agent cannot see its process")
	}
	if !canBorrow() {
		return errors.New("the agent may not call pidfd_getfd, which takes Linux 5.6")
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	err = unix.Sendmsg(fd, []byte{0}, unix.UnixRights(int(f)), &unix.SockaddrUnix{Name: keeper.EventSocket()}, 0)
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil // the client has just gone
	}
	return err
}

// borrowed is our copy of a keeper's socket.
type borrowed int

// peek copies the files in the queue, and leaves them there in case this agent is killed too.
func (b borrowed) peek() (files []file, messages int) {
	_ = unix.SetsockoptInt(int(b), unix.SOL_SOCKET, unix.SO_PEEK_OFF, 0)
	for ; messages < maxKept; messages++ {
		control := make([]byte, unix.CmsgSpace(4))
		_, size, _, _, err := unix.Recvmsg(int(b), make([]byte, 1), control, unix.MSG_PEEK|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
		if err != nil {
			break
		}
		headers, _ := unix.ParseSocketControlMessage(control[:size])
		for i := range headers {
			fds, _ := unix.ParseUnixRights(&headers[i])
			for _, fd := range fds {
				files = append(files, file(fd))
			}
		}
	}
	return files, messages
}

// discard takes messages out of the queue, which closes their files.
func (b borrowed) discard(messages int) {
	for range messages {
		_, _, _ = unix.Recvfrom(int(b), make([]byte, 1), unix.MSG_DONTWAIT)
	}
}

// keeperSearch finds keepers among the descriptors of a pod's processes.
type keeperSearch struct {
	pod netns.ID
	// wanted has those not yet found, by what their link under /proc says.
	wanted map[string]Keeper
	found  map[Keeper]borrowed
}

// borrowKeepers runs inside the pod. It tries the clients' own processes, and then
// the pod's others, since a client may have forked and exited.
func borrowKeepers(kept []KeptFile) map[Keeper]borrowed {
	s := keeperSearch{wanted: map[string]Keeper{}, found: map[Keeper]borrowed{}}
	s.pod = namespaceAt("/proc/thread-self/ns/net")
	sockets, _ := os.ReadFile("/proc/thread-self/net/unix")
	links := socketLinks(sockets)
	for _, k := range kept {
		for _, link := range links[k.Keeper.EventSocket()] {
			s.wanted[link] = k.Keeper
		}
	}
	searched := map[int]bool{}
	search := func(pid int) {
		if len(s.wanted) > 0 && !searched[pid] {
			searched[pid] = true
			s.searchProcess(pid)
		}
	}
	for _, k := range kept {
		search(int(k.PID))
	}
	if len(s.wanted) == 0 {
		return s.found
	}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range processes {
		if namespaceAt(dir+"/ns/net") == s.pod {
			pid, _ := strconv.Atoi(filepath.Base(dir))
			search(pid)
		}
	}
	return s.found
}

// socketLinks reads /proc/net/unix, and gives for each name what /proc/PID/fd
// shows for its sockets. A name can hold a newline, so this is only a hint.
func socketLinks(table []byte) map[string][]string {
	const inodeColumn, nameColumn = 6, 7
	links := map[string][]string{}
	for line := range bytes.Lines(table) {
		if columns := strings.Fields(string(line)); len(columns) == nameColumn+1 {
			name := columns[nameColumn]
			links[name] = append(links[name], "socket:["+columns[inodeColumn]+"]")
		}
	}
	return links
}

func namespaceAt(path string) netns.ID {
	var st unix.Stat_t
	_ = unix.Stat(path, &st) // a process that has exited is in none
	return netns.ID(st.Ino)
}

func (s *keeperSearch) searchProcess(pid int) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return
	}
	defer unix.Close(process)
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		link, _ := os.Readlink(dir + entry.Name())
		keeper, wanted := s.wanted[link]
		if !wanted {
			continue
		}
		number, _ := strconv.Atoi(entry.Name())
		fd, err := unix.PidfdGetfd(process, number, 0)
		if err != nil {
			continue
		}
		if !s.isKeeper(fd, keeper) {
			_ = unix.Close(fd)
			continue
		}
		s.found[keeper] = borrowed(fd)
		delete(s.wanted, link)
	}
}

// isKeeper asks the socket itself, so that a pod cannot point us at another's.
func (s *keeperSearch) isKeeper(fd int, keeper Keeper) bool {
	address, _ := unix.Getsockname(fd)
	name, isUnix := address.(*unix.SockaddrUnix)
	kind, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if !isUnix || name.Name != keeper.EventSocket() || kind != unix.SOCK_DGRAM {
		return false
	}
	ns, err := unix.IoctlRetInt(fd, unix.SIOCGSKNS)
	if err != nil {
		return false
	}
	defer unix.Close(ns)
	return namespaceAt(fmt.Sprintf("/proc/self/fd/%d", ns)) == s.pod
}
