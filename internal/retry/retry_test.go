package retry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"
)

// The clock is synctest's, so the times are exact.
func TestWhile(t *testing.T) {
	pace := Pace{First: time.Second, Longest: 4 * time.Second, Limit: 12 * time.Second}
	for name, c := range map[string]struct {
		results []error
		timeout time.Duration
		want    string
	}{
		"success":                  {[]error{io.EOF, nil}, time.Hour, "[0s 1s] <nil>"},
		"another error":            {[]error{io.EOF, errors.ErrUnsupported}, time.Hour, "[0s 1s] unsupported operation"},
		"the limit":                {[]error{io.EOF}, time.Hour, "[0s 1s 3s 7s 11s] EOF"},
		"the context":              {[]error{io.EOF}, 2 * time.Second, "[0s 1s] EOF"},
		"a context that has ended": {[]error{nil}, 0, "[0s] <nil>"},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
			defer cancel()
			var tries []time.Duration
			began := time.Now()
			err := pace.While(ctx, Is(io.EOF), func() error {
				tries = append(tries, time.Since(began))
				return c.results[min(len(tries), len(c.results))-1]
			})
			if got := fmt.Sprint(tries, " ", err); got != c.want {
				t.Errorf("%s: %s", name, got)
			}
		})
	}
}

func TestNoTimeMeansOneTry(t *testing.T) {
	tries := 0
	Pace{First: time.Millisecond, Longest: time.Millisecond}.Until(t.Context(), func() bool {
		tries++
		return tries > 1
	})
	if tries != 1 {
		t.Errorf("%d tries", tries)
	}
}
