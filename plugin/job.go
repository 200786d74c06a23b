package plugin

import (
	"context"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// job is one attachment being made or unmade. An undo has no Request, and no
// pod if the namespace is gone.
type job struct {
	*Host
	*Request
	rec *record.Record
	pod *netns.NS
	// ownsDevice means that a chained interface is a device of its own.
	ownsDevice bool
	// adopted means that an earlier plugin has already put the RDMA device in the pod.
	adopted bool
	// infiniBand means that a chained interface is IPoIB.
	infiniBand bool
}

// inPod runs f on the pod's interface, which it looks up anew.
func (j *job) inPod(f func(netlink.Link) error) error {
	return j.pod.Do(func() error {
		link, err := netlink.LinkByName(j.rec.IfName)
		if err != nil {
			return fmt.Errorf("%s in the pod: %w", j.rec.IfName, err)
		}
		return f(link)
	})
}

// shortName is an interface or RDMA device name that is this attachment's alone.
func (j *job) shortName(prefix string) string {
	hash := j.rec.Hash()
	return (prefix + hex.EncodeToString(hash[:]))[:unix.IFNAMSIZ-1]
}

// await retries f until it succeeds or the time is up.
func await(limit time.Duration, f func() error) error {
	pace := retry.Pace{First: time.Millisecond, Longest: 100 * time.Millisecond, Limit: limit}
	return pace.While(context.Background(), retry.Any, f)
}

func misconfigured(format string, args ...any) error {
	return configError(fmt.Sprintf(format, args...))
}
