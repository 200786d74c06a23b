// Package load makes connections as fast as a path allows, and times them.
package load

import (
	"context"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
)

// Job is a run of connections, to the addresses in turn.
type Job struct {
	Client    *client.Client
	Addresses []string
	// Source, if set, is the address to dial from.
	Source          netip.Addr
	Count, Parallel int
	// Hold leaves the connections open, for as long as Client is.
	Hold bool
	// NewQP, if set, gives each connection a queue pair.
	NewQP func() client.QP
	// Progress, if set, is called every second.
	Progress func(done int)
}

// Result has the connections that were made.
type Result struct {
	Elapsed time.Duration
	// Connects are the set-up times, sorted.
	Connects []time.Duration
}

// Rate is connections a second.
func (r Result) Rate() float64 { return float64(len(r.Connects)) / r.Elapsed.Seconds() }

// Percentile needs at least one connection.
func (r Result) Percentile(p int) time.Duration { return r.Connects[(len(r.Connects)-1)*p/100] }

// Run stops at the first failure.
func (j *Job) Run(ctx context.Context) (Result, error) {
	var next, done atomic.Int64
	times, began := make([]time.Duration, j.Count), time.Now()
	group, ctx := errgroup.WithContext(ctx)
	for range min(j.Parallel, j.Count) {
		group.Go(func() error {
			// Each worker has a context of its own, or they would all contend for one.
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			for i := next.Add(1) - 1; i < int64(j.Count); i = next.Add(1) - 1 {
				start, dialer := time.Now(), client.Dialer{Client: j.Client, Source: j.Source}
				if j.NewQP != nil {
					dialer.QP = j.NewQP()
				}
				conn, err := dialer.Dial(ctx, j.Addresses[i%int64(len(j.Addresses))])
				took := time.Since(start)
				if err == nil && !j.Hold {
					err = conn.Disconnect(ctx)
				}
				if err != nil {
					return err
				}
				times[done.Add(1)-1] = took
			}
			return nil
		})
	}
	finished, ticker := make(chan error), time.NewTicker(time.Second)
	defer ticker.Stop()
	go func() { finished <- group.Wait() }()
	for {
		select {
		case err := <-finished:
			r := Result{time.Since(began), times[:done.Load()]}
			slices.Sort(r.Connects)
			return r, err
		case <-ticker.C:
			if j.Progress != nil {
				j.Progress(int(done.Load()))
			}
		}
	}
}
