// Package borrow copies descriptors out of a pod's processes, which is how a restarted
// agent takes back what they have kept open for it, and how the gate reaches their QPs. A process takes no part in that, so
// it may be busy, asleep or stopped.
package borrow

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// Possible reports whether this kernel has pidfd_getfd, which came with Linux 5.6.
var Possible = sync.OnceValue(func() bool {
	_, err := unix.PidfdGetfd(-1, 0, 0)
	return errors.Is(err, unix.EBADF)
})

// PossibleFrom reports whether the agent can see a process, and may take its descriptors.
func PossibleFrom(pid int32) bool {
	t, ok := openThread(int(pid))
	if !ok {
		return false
	}
	defer t.close()
	// The kernel checks the permission first.
	_, err := unix.PidfdGetfd(t.pidfd, -1, 0)
	return errors.Is(err, unix.EBADF)
}

// Wanted is a datagram socket that is named like an event socket.
type Wanted struct {
	Token podproto.Token
	// PID is a process that once had it.
	PID int32
}

// Found is our copy of the socket.
type Found struct {
	Socket int
	// pid is the process that has it, and descriptors are that one's.
	pid         int
	descriptors map[string]int
}

// Memory opens the same process's memfd that is named after a token, or returns -1.
func (f Found) Memory(token podproto.Token) int {
	t, ok := openThread(f.pid)
	if !ok {
		return -1
	}
	defer t.close()
	name := "/memfd:" + token.EventSocket()[1:] + " (deleted)"
	if number, has := f.descriptors[name]; has {
		return t.take(number)
	}
	return t.openMapped(name)
}

// search finds sockets among the descriptors of a pod's processes.
type search struct {
	pod netns.ID
	// wanted has those not yet found, by what their link under /proc says.
	wanted map[string]podproto.Token
	found  map[podproto.Token]Found
}

// Sockets runs inside the pod. It tries the named processes, and then the pod's others,
// since a process may have forked and exited.
func Sockets(wanted []Wanted) map[podproto.Token]Found {
	s := search{wanted: map[string]podproto.Token{}, found: map[podproto.Token]Found{}}
	s.pod = namespaceAt("/proc/thread-self/ns/net")
	sockets, _ := os.ReadFile("/proc/thread-self/net/unix")
	links := socketLinks(sockets)
	for _, w := range wanted {
		for _, link := range links[w.Token.EventSocket()] {
			s.wanted[link] = w.Token
		}
	}
	searched := map[int]bool{}
	searchOnce := func(pid int) {
		if len(s.wanted) > 0 && !searched[pid] {
			searched[pid] = true
			s.searchProcess(pid)
		}
	}
	for _, w := range wanted {
		searchOnce(int(w.PID))
	}
	if len(s.wanted) == 0 {
		return s.found
	}
	for _, pid := range ProcessesIn([]netns.ID{s.pod}) {
		searchOnce(pid)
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

func (s *search) searchProcess(pid int) {
	t, ok := openThread(pid)
	if !ok {
		return
	}
	defer t.close()
	descriptors := t.descriptors()
	for link, token := range s.wanted {
		number, has := descriptors[link]
		if !has {
			continue
		}
		fd := t.take(number)
		if fd < 0 {
			continue
		}
		if _, has := s.found[token]; has || !s.isSocketOf(fd, token) {
			_ = unix.Close(fd)
			continue
		}
		s.found[token] = Found{Socket: fd, pid: pid, descriptors: descriptors}
		delete(s.wanted, link)
	}
}

// isSocketOf asks the socket itself, so that a pod cannot point us at another's.
func (s *search) isSocketOf(fd int, token podproto.Token) bool {
	address, _ := unix.Getsockname(fd)
	name, isUnix := address.(*unix.SockaddrUnix)
	kind, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if !isUnix || name.Name != token.EventSocket() || kind != unix.SOCK_DGRAM {
		return false
	}
	ns, err := unix.IoctlRetInt(fd, unix.SIOCGSKNS)
	if err != nil {
		return false
	}
	defer unix.Close(ns)
	return namespaceAt(fmt.Sprintf("/proc/self/fd/%d", ns)) == s.pod
}
