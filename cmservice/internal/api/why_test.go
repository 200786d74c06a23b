package api

import (
	"testing"
	"time"
)

func FuzzTimesInQueries(f *testing.F) {
	for _, seed := range []string{"10m", "-1s", "2026-01-31T08:00:00Z"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		now := time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC).AddDate(0, 0, 2)
		if since, err := parseSince(text, now); err == nil && since.After(now) {
			t.Errorf("since %q is after now", text)
		}
		if d, err := parseInterval(text); err == nil && (d < 500*time.Millisecond || d > time.Minute) {
			t.Errorf("the interval %q is out of range", text)
		}
	})
}
