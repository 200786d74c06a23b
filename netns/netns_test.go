package netns_test

import (
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestAReusedDescriptorIsAGoneNamespace(t *testing.T) {
	for kind, fd := range map[string]int{
		"socket":  Must(unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0))(t),
		"eventfd": Must(unix.Eventfd(0, 0))(t),
		"epoll":   Must(unix.EpollCreate1(0))(t),
		"folder":  Must(unix.Open(t.TempDir(), unix.O_RDONLY, 0))(t),
	} {
		_, err := netns.Open(fmt.Sprint("/proc/self/fd/", fd))
		Equal(t, "whether it is gone as a "+kind, errors.Is(err, netns.ErrGone), true)
		OK(t, unix.Close(fd))
	}
}
