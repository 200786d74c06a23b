package subnet

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"go4.org/netipx"
	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/announce"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
)

// Every port of the partition gets each ARP request, and the whole subnet has one administrator.
// So after the first search, little is asked unless something shows a change.
const (
	// A new address is asked for firstTries times, answerWait apart, in bursts.
	firstTries, answerWait = 2, 250 * time.Millisecond
	burst, burstPause      = 64, 5 * time.Millisecond

	// At each tick one unanswered address is asked for again, one that has been silent for silentFor,
	// and pathsPerTick paths that are older than pathAge.
	tick               = time.Second
	silentFor, pathAge = 30 * time.Second, 5 * time.Second
	pathsPerTick       = 2
	// After a doubt everything is asked for again, but not within doubtPause of the last time.
	doubtPause = 5 * time.Second

	queriesAtOnce, queryWait = 16, 2 * time.Second
)

// searcher is the Directory's goroutine.
type searcher struct {
	*Directory
	// link is nil until the first task.
	link   *gsi.Link
	wanted wanted
	// asked has the addresses that have had their first search.
	asked map[netip.Addr]bool
	// next is the place in wanted.ips of the one to ask for again.
	next int
	// listener is nil unless the interface could be opened.
	listener            *announce.Listener
	lastTick, lastDoubt time.Time
}

func (s *searcher) run(ctx context.Context) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	defer s.closeListener()
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.wake:
		case <-ticker.C:
		}
		s.work(ctx)
	}
}

func (s *searcher) work(ctx context.Context) {
	task, isDoubted := s.takeWork()
	now := time.Now()
	var hasMoved bool
	if task != nil {
		hasMoved = s.link != nil && (s.link.LID != task.link.LID || s.link.SMLID != task.link.SMLID)
		s.follow(task)
	}
	if s.link == nil {
		return
	}
	if isDoubted {
		clear(s.asked)
	}
	s.askForNew(ctx)
	var oldPaths int
	if now.Sub(s.lastTick) > tick/2 {
		s.lastTick, oldPaths = now, pathsPerTick
		s.askAgain(ctx, now)
	}
	s.checkPaths(ctx, now, oldPaths, hasMoved || isDoubted)

	s.mu.Lock()
	s.status = Status{IsComplete: s.canAsk() && !s.peers.hasUnanswered(), IsCut: s.wanted.isCut}
	s.mu.Unlock()
	s.tellChanges()
	if task != nil {
		for _, done := range task.done {
			close(done)
		}
	}
}

func (s *searcher) tellChanges() {
	if s.peers.takeChanged() {
		s.cfg.Changed()
	}
}

func (s *searcher) takeWork() (next *task, isDoubted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next, s.task = s.task, nil
	if s.isDoubted && time.Since(s.lastDoubt) >= doubtPause {
		s.isDoubted, s.lastDoubt, isDoubted = false, time.Now(), true
	}
	return next, isDoubted
}

func (s *searcher) canAsk() bool { return s.listener != nil && s.link.Up && s.link.Carrier }

func (s *searcher) follow(t *task) {
	isSameInterface := s.link != nil && s.link.IfIndex == t.link.IfIndex
	if !isSameInterface || !s.canAsk() {
		s.closeListener()
		s.asked = map[netip.Addr]bool{}
	}
	s.link = t.link
	var onLink []netip.Prefix
	err := s.cfg.NS.Do(func() (err error) {
		onLink, err = s.openInterface()
		return err
	})
	if err != nil {
		s.cfg.Log.Warn("cannot look for the pod's InfiniBand peers", zap.String("interface", s.link.IfName), zap.Error(err))
	}
	var own mad.GID
	if len(s.link.Addresses) > 0 {
		own = s.link.Addresses[0].GID
	}
	s.wanted = wantedOf(t.open, onLink, own)
	// An address that is denied and then allowed again is new.
	stillAsked := map[netip.Addr]bool{}
	for _, ip := range s.wanted.ips {
		stillAsked[ip] = s.asked[ip]
	}
	s.asked = stillAsked
	for _, gid := range s.wanted.gids {
		s.peers.hear(access.Peer{GID: gid}, time.Now())
	}
}

// openInterface runs inside the pod, and gives the interface's addresses with their subnets.
func (s *searcher) openInterface() (onLink []netip.Prefix, err error) {
	nic, err := netlink.LinkByIndex(s.link.IfIndex)
	if err != nil {
		return nil, err
	}
	addresses, err := netdump.Addresses(nic)
	if err != nil {
		return nil, err
	}
	for _, a := range addresses {
		if prefix, ok := netipx.FromStdIPNet(a.IPNet); ok {
			onLink = append(onLink, prefix)
		}
	}
	if s.listener != nil {
		return onLink, nil
	}
	listener, err := announce.Listen(&net.Interface{Index: s.link.IfIndex, HardwareAddr: nic.Attrs().HardwareAddr})
	if err != nil {
		return onLink, err
	}
	s.listener = listener
	s.running.Go(func() { s.listen(listener) })
	return onLink, nil
}

func (s *searcher) closeListener() {
	if s.listener != nil {
		s.listener.Close()
	}
	s.listener = nil
}

// listen hears the answers, and the announcement with which a new pod starts.
func (d *Directory) listen(listener *announce.Listener) {
	for {
		ip, hardware, err := listener.Next()
		if err != nil {
			return
		}
		d.hear(ip, hardware)
	}
}

func (d *Directory) hear(ip netip.Addr, hardware net.HardwareAddr) {
	gid, isIPoIB := gsi.GIDOfNeighbour(hardware)
	if isIPoIB && d.peers.hear(access.Peer{GID: gid, IP: ip}, time.Now()) {
		d.signal()
	}
}

// askForNew opens the gate to those who answer as it goes.
func (s *searcher) askForNew(ctx context.Context) {
	if !s.canAsk() {
		return
	}
	unknown := slices.DeleteFunc(slices.Clone(s.wanted.ips), func(ip netip.Addr) bool { return s.asked[ip] })
	for _, ip := range unknown {
		s.asked[ip] = true
	}
	for range firstTries {
		unknown = slices.DeleteFunc(unknown, s.peers.has)
		s.ask(ctx, unknown)
		for end := time.Now().Add(answerWait); len(unknown) > 0 && time.Now().Before(end); {
			if !retry.Sleep(ctx, answerWait/10) {
				return
			}
			unknown = slices.DeleteFunc(unknown, s.peers.has)
			s.checkPaths(ctx, time.Time{}, 0, false)
			s.tellChanges()
		}
	}
}

func (s *searcher) askAgain(ctx context.Context, now time.Time) {
	if !s.canAsk() {
		return
	}
	ips := s.peers.toAskAgain(now.Add(-silentFor))
	for range s.wanted.ips {
		s.next = (s.next + 1) % len(s.wanted.ips)
		if ip := s.wanted.ips[s.next]; !s.peers.has(ip) {
			ips = append(ips, ip)
			break
		}
	}
	s.ask(ctx, ips)
}

// ask waits for the answers only on IPv6, where the kernel asks for us.
func (s *searcher) ask(ctx context.Context, ips []netip.Addr) {
	var asking sync.WaitGroup
	defer asking.Wait()
	for i, ip := range ips {
		if i%burst == burst-1 && !retry.Sleep(ctx, burstPause) {
			return
		}
		if ip.Is4() {
			_ = s.listener.Ask(ip) // one that is lost is asked for again
			continue
		}
		hop := gsi.Hop{IfIndex: s.link.IfIndex, Next: ip}
		asking.Go(func() {
			waiting, cancel := context.WithTimeout(ctx, answerWait)
			defer cancel()
			hardware, _ := gsi.FindNeighbour(waiting, s.cfg.NS, hop) // most addresses are nobody's
			s.hear(ip, hardware)
		})
	}
}

// checkPaths asks for the new peers' paths, and for some or all of the old ones. LIDs seldom change alone,
// so if one has, it asks for all.
func (s *searcher) checkPaths(ctx context.Context, now time.Time, oldPaths int, all bool) {
	gids := s.peers.toCheck(now.Add(-pathAge), oldPaths)
	if all {
		gids = s.peers.toCheck(time.Now(), MaxPeers)
	}
	if len(gids) == 0 {
		return
	}
	hasMoved := s.peers.setPaths(gids, s.query(ctx, gids), time.Now())
	if hasMoved && !all {
		s.checkPaths(ctx, now, 0, true)
	}
}

// query leaves out the GIDs on which the administrator says nothing.
func (s *searcher) query(ctx context.Context, gids []mad.GID) map[mad.GID]path {
	answers := map[mad.GID]path{}
	sa := s.cfg.Administrator(ctx)
	if sa == nil || len(s.link.Addresses) == 0 {
		return answers
	}
	var mu sync.Mutex
	queries, ctx := errgroup.WithContext(ctx)
	queries.SetLimit(queriesAtOnce)
	for _, gid := range gids {
		if ctx.Err() != nil {
			break
		}
		queries.Go(func() error {
			waiting, cancel := context.WithTimeout(ctx, queryWait)
			defer cancel()
			record, err := sa.PathFor(waiting, mad.PathRequest{SGID: s.link.Addresses[0].GID, DGID: gid, PKey: s.link.Granted})
			if err != nil && !errors.Is(err, gsi.ErrNoPath) {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			answers[gid] = path{record.DLID, record.HopLimit > 0}
			return nil
		})
	}
	_ = queries.Wait() // after one has gone unanswered, the rest wait for their turn at a later tick
	return answers
}
