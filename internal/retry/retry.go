// Package retry has the one loop for waiting on something that nothing announces.
package retry

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// Pace says how long the pauses between tries are. Each is twice the last.
type Pace struct {
	First, Longest time.Duration
	// Limit is when the last try may start, counted from the first. Zero allows one try.
	Limit time.Duration
	// Jitter changes each pause at random by up to this part of it, for callers that come in crowds.
	Jitter float64
}

// NoLimit leaves the end to the context.
const NoLimit = time.Duration(math.MaxInt64)

var errNotYet = errors.New("not yet")

// Until calls try at once, and then again until it is done, the limit is reached or ctx ends.
// It reports whether the last try was done.
func (p Pace) Until(ctx context.Context, try func() (done bool)) bool {
	pauses := &backoff.ExponentialBackOff{InitialInterval: p.First, MaxInterval: p.Longest, Multiplier: 2,
		RandomizationFactor: p.Jitter}
	_, err := backoff.Retry(ctx, func() (none struct{}, err error) {
		if !try() {
			err = errNotYet
		}
		return none, err
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(max(p.Limit, time.Nanosecond))) // its zero is no limit
	return err == nil
}

// While calls try for as long as it fails with an error that isPassing knows. It returns the last try's error.
func (p Pace) While(ctx context.Context, isPassing func(error) bool, try func() error) (err error) {
	p.Until(ctx, func() bool {
		err = try()
		return err == nil || !isPassing(err)
	})
	return err
}

// Is makes While's test for one kind of error.
func Is(kind error) func(error) bool {
	return func(err error) bool { return errors.Is(err, kind) }
}

// Any is While's test for a try that only success ends.
func Any(error) bool { return true }

// Sleep is one pause. It reports false if ctx has ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
