// Package netns identifies network namespaces, runs code inside them, and moves
// links and RDMA devices between them. It knows nothing of pods or of the CM.
package netns

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrGone means that a path is missing, or is no longer a network namespace.
var ErrGone = errors.New("not a network namespace")

// ID is a namespace's inode number. It is unique for as long as the namespace lives.
type ID uint64

// NS is an open namespace. Holding it open keeps the namespace alive.
type NS struct {
	file *os.File
	id   ID
}

// Open opens the network namespace at a path.
func Open(path string) (*NS, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	isMissing := errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ESRCH)
	if isMissing || (err != nil && isOtherFile(path)) {
		return nil, fmt.Errorf("%q: %w", path, ErrGone)
	} else if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	kind, err := unix.IoctlRetInt(int(f.Fd()), unix.NS_GET_NSTYPE)
	if err != nil || kind != unix.CLONE_NEWNET || unix.Fstat(int(f.Fd()), &st) != nil {
		_ = f.Close()
		return nil, fmt.Errorf("%q: %w", path, ErrGone)
	}
	return &NS{f, ID(st.Ino)}, nil
}

// isOtherFile reports a path that leads to no namespace. A descriptor under /proc may have become a socket, which cannot be opened.
func isOtherFile(path string) bool {
	var system unix.Statfs_t
	return unix.Statfs(path, &system) == nil && system.Type != unix.NSFS_MAGIC
}

// Current opens the calling thread's namespace.
func Current() (*NS, error) { return Open("/proc/thread-self/ns/net") }

// New makes an empty namespace, which lives until it is closed and unused.
func New() (ns *NS, err error) {
	home, err := Current()
	if err != nil {
		return nil, err
	}
	defer home.Close()
	err = home.Do(func() (err error) {
		err = unix.Unshare(unix.CLONE_NEWNET)
		if err == nil {
			ns, err = Current()
		}
		return err
	})
	return ns, err
}

// ID identifies the namespace.
func (ns *NS) ID() ID { return ns.id }

// Cookie is a namespace's number, which unlike its ID no later one gets.
type Cookie uint64

// Cookie takes Linux 5.14.
func (ns *NS) Cookie() (cookie Cookie, err error) {
	err = ns.Do(func() error {
		socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(socket)
		number, err := unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		cookie = Cookie(number)
		return err
	})
	return cookie, err
}

// Path names the namespace to other processes, while it is open.
func (ns *NS) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.file.Fd()) }

// IsAt reports whether a path still leads to this namespace.
func (ns *NS) IsAt(path string) bool {
	there, err := os.Stat(path)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	here, err := ns.file.Stat()
	return err != nil || os.SameFile(here, there)
}

// Close lets the namespace go.
func (ns *NS) Close() { _ = ns.file.Close() }

func (ns *NS) control(f func(fd int) error) error {
	raw, err := ns.file.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

func (ns *NS) enter() error {
	return ns.control(func(fd int) error { return unix.Setns(fd, unix.CLONE_NEWNET) })
}

// Do runs f inside the namespace. Sockets that f opens stay there; goroutines
// that it starts do not.
func (ns *NS) Do(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		// To others the main thread's namespace is the process's: kubectl exec would join the pod.
		// While this goroutine holds that thread, the next gets another.
		if unix.Gettid() == os.Getpid() {
			defer runtime.UnlockOSThread()
			done <- ns.Do(f)
			return
		}
		home, err := Current()
		if err != nil {
			runtime.UnlockOSThread()
			done <- err
			return
		}
		err = ns.enter()
		if err != nil {
			err = fmt.Errorf("entering a network namespace (this takes CAP_SYS_ADMIN): %w", err)
		} else {
			err = f()
		}
		// A thread that cannot go home stays locked, and so dies with the goroutine.
		if home.enter() == nil {
			runtime.UnlockOSThread()
		}
		home.Close()
		done <- err
	}()
	return <-done
}

// Netlink opens a route netlink handle inside the namespace.
func (ns *NS) Netlink() (h *netlink.Handle, err error) {
	err = ns.Do(func() (err error) {
		h, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	})
	return h, err
}

// Sysfs mounts sysfs as the namespace sees it, attached to no directory. Read
// it under /proc/self/fd.
func (ns *NS) Sysfs() (root *os.File, err error) {
	err = ns.Do(func() error {
		config, err := unix.Fsopen("sysfs", unix.FSOPEN_CLOEXEC)
		if err != nil {
			return err
		}
		defer unix.Close(config)
		if err := unix.FsconfigCreate(config); err != nil {
			return err
		}
		fd, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_RDONLY)
		if err == nil {
			root = os.NewFile(uintptr(fd), "sysfs")
		}
		return err
	})
	return root, err
}
