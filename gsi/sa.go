package gsi

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

const (
	saTries    = 4
	maxSAPaths = 1 << 14
	// A peer's LID can change without a word to us, so a path is asked for again after saPathFresh.
	// If the administrator then takes over saPatience, a path of up to saPathLife is better than none.
	saPathFresh, saPathLife = 3 * time.Second, 5 * time.Minute
	saPatience              = 400 * time.Millisecond
	saNoRecords             = 3 << 8
	// saGUID follows the subnet prefix in the administrator's well-known GID.
	saGUID = 0x0200000000000002
)

// ErrNoPath means that the subnet administrator knows no such path.
var ErrNoPath = errors.New("the subnet administrator has no path")

// SA asks a port's subnet administrator for paths, and remembers the answers.
// It is safe for concurrent use.
type SA struct {
	file    io.ReadWriteCloser
	agent   uint32
	timeout time.Duration
	flights singleflight.Group
	reading sync.WaitGroup

	mu    sync.Mutex
	where Datagram
	// needsGRH is set once the port has refused an address without a global route header.
	needsGRH bool
	lid      mad.LID
	epoch    int
	nextTID  uint32
	waiting  map[uint32]chan mad.MAD
	paths    *simplelru.LRU[mad.PathRequest, knownPath]
}

type knownPath struct {
	mad.PathRecord
	// answered is zero if there is no such path.
	answered time.Time
}

func (p *knownPath) isYoungerThan(age time.Duration) bool {
	return !p.answered.IsZero() && time.Since(p.answered) < age
}

// OpenSA opens a channel of its own to the administrator of an InfiniBand link.
func OpenSA(ns *netns.NS, link *Link) (*SA, error) {
	fd, err := openNode(ns, link.UmadNode)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), link.UmadNode)
	agent, err := register(fd, mad.ClassSA, 2)
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("registering for SA queries on %s: %w", link.Device, err)
	}
	return newSA(file, agent, link, time.Second), nil
}

func newSA(file io.ReadWriteCloser, agent uint32, link *Link, timeout time.Duration) *SA {
	sa := &SA{file: file, agent: agent, timeout: timeout, waiting: map[uint32]chan mad.MAD{}}
	sa.paths, _ = simplelru.NewLRU[mad.PathRequest, knownPath](maxSAPaths, nil) // it fails only for a size of zero
	sa.Follow(link)
	sa.reading.Go(sa.read)
	return sa
}

// Follow takes a link's new state. If the SM or our LID has changed, every path is suspect.
func (sa *SA) Follow(link *Link) {
	sa.mu.Lock()
	defer sa.mu.Unlock()
	where := Datagram{RemoteLID: link.SMLID, SL: link.SMSL, PKeyIndex: link.SAPKeyIndex, HopLimit: 1}
	if len(link.Addresses) > 0 {
		copy(where.RemoteGID[:8], link.Addresses[0].GID[:])
		binary.BigEndian.PutUint64(where.RemoteGID[8:], saGUID)
	}
	if where != sa.where || link.LID != sa.lid {
		sa.where, sa.lid = where, link.LID
		sa.epoch++
		sa.paths.Purge()
	}
}

// Forget drops the paths to a GID that has stopped answering, or is gone.
func (sa *SA) Forget(to mad.GID) {
	sa.mu.Lock()
	defer sa.mu.Unlock()
	for _, key := range sa.paths.Keys() {
		if key.DGID == to {
			sa.paths.Remove(key)
		}
	}
}

// Close ends the channel.
func (sa *SA) Close() {
	_ = sa.file.Close()
	sa.reading.Wait()
}

func (sa *SA) read() {
	var p umadPacket
	for {
		n, err := sa.file.Read(p.bytes())
		if err != nil {
			return
		}
		// The kernel hands back a request that timed out, with a status.
		if h := p.mad.Header(); n == len(p.bytes()) && p.status == 0 && h.Method == mad.MethodGetResp {
			sa.mu.Lock()
			select {
			case sa.waiting[uint32(h.TID)] <- p.mad:
			default:
			}
			sa.mu.Unlock()
		}
	}
}

// PathFor finds a reversible path. Concurrent askers share one query.
func (sa *SA) PathFor(ctx context.Context, key mad.PathRequest) (mad.PathRecord, error) {
	path, epoch := sa.known(key)
	if path.isYoungerThan(saPathFresh) {
		return path.PathRecord, nil
	}
	hasOldPath := path.isYoungerThan(saPathLife)
	if hasOldPath {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, saPatience)
		defer cancel()
	}
	record, err := sa.await(ctx, key, epoch)
	if hasOldPath && errors.Is(err, unix.ETIMEDOUT) {
		return path.PathRecord, nil
	}
	return record, err
}

func (sa *SA) await(ctx context.Context, key mad.PathRequest, epoch int) (mad.PathRecord, error) {
	select {
	case r := <-sa.flights.DoChan(fmt.Sprint(key, epoch), func() (any, error) { return sa.query(key, epoch) }):
		return r.Val.(mad.PathRecord), r.Err
	case <-ctx.Done():
		return mad.PathRecord{}, fmt.Errorf("the subnet administrator did not answer in time: %w", unix.ETIMEDOUT)
	}
}

func (sa *SA) known(key mad.PathRequest) (path knownPath, epoch int) {
	sa.mu.Lock()
	defer sa.mu.Unlock()
	path, _ = sa.paths.Get(key)
	return path, sa.epoch
}

func (sa *SA) query(key mad.PathRequest, epoch int) (mad.PathRecord, error) {
	// Another query may have ended between this asker's look at the cache and now.
	if path, _ := sa.known(key); path.isYoungerThan(saPathFresh) {
		return path.PathRecord, nil
	}
	for range saTries {
		reply, err := sa.exchange(key)
		switch status := reply.Header().Status; {
		case errors.Is(err, unix.ETIMEDOUT):
		case err != nil:
			return mad.PathRecord{}, fmt.Errorf("asking the subnet administrator: %w", err)
		case status&mad.StatusBusy != 0:
			time.Sleep(sa.timeout / 4)
		case status == saNoRecords:
			sa.Forget(key.DGID)
			return mad.PathRecord{}, fmt.Errorf("%w to %v in partition %v: both ports must be members, and one a full member", ErrNoPath, key.DGID, key.PKey)
		case status != 0:
			return mad.PathRecord{}, fmt.Errorf("%w to %v (status %#04x)", ErrNoPath, key.DGID, uint16(status))
		default:
			sa.remember(key, reply.PathRecord(), epoch)
			return reply.PathRecord(), nil
		}
	}
	return mad.PathRecord{}, fmt.Errorf("the subnet administrator did not answer %d queries; is a subnet manager running? %w", saTries, unix.ETIMEDOUT)
}

func (sa *SA) remember(key mad.PathRequest, record mad.PathRecord, epoch int) {
	sa.mu.Lock()
	defer sa.mu.Unlock()
	if epoch == sa.epoch {
		sa.paths.Add(key, knownPath{record, time.Now()})
	}
}

func (sa *SA) exchange(key mad.PathRequest) (mad.MAD, error) {
	answer := make(chan mad.MAD, 1)
	sa.mu.Lock()
	sa.nextTID++
	tid, d := sa.nextTID, sa.where
	d.Global = sa.needsGRH
	sa.waiting[tid] = answer
	sa.mu.Unlock()
	defer func() {
		sa.mu.Lock()
		defer sa.mu.Unlock()
		delete(sa.waiting, tid)
	}()

	d.MAD = key.Query(mad.TID(tid))
	err := sa.write(&d)
	// Only this error shows that a port demands a global route header; sysfs does not.
	if errors.Is(err, unix.EINVAL) && !d.Global {
		d.Global = true
		err = sa.write(&d)
		sa.mu.Lock()
		sa.needsGRH = sa.needsGRH || err == nil
		sa.mu.Unlock()
	}
	if err != nil {
		return mad.MAD{}, err
	}
	select {
	case reply := <-answer:
		return reply, nil
	case <-time.After(sa.timeout):
		return mad.MAD{}, unix.ETIMEDOUT
	}
}

func (sa *SA) write(d *Datagram) error {
	var p umadPacket
	p.pack(sa.agent, d)
	// Without a timeout the kernel would not route the response to us.
	p.timeoutMS = uint32(sa.timeout.Milliseconds())
	_, err := sa.file.Write(p.bytes())
	return err
}
