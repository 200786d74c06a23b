package harness

import (
	"fmt"
	"slices"
	"testing"
)

// Side is one contestant of a comparison; Run measures it once.
type Side struct {
	Name string
	Run  func() float64
}

// Compare runs the sides in turn, round after round, so that the machine's
// moods hit them alike. It prints each one's median, range, and ratio to the first.
func Compare(t testing.TB, title, unit string, rounds int, sides ...Side) {
	t.Helper()
	samples := make([][]float64, len(sides))
	for range rounds {
		for i, side := range sides {
			samples[i] = append(samples[i], side.Run())
		}
	}
	for i, side := range sides {
		slices.Sort(samples[i])
		median := samples[i][rounds/2]
		fmt.Printf("RESULT %s: %-16s median %.4g %s (%.4g to %.4g in %d runs), %.2f× %s\n", title, side.Name,
			median, unit, samples[i][0], samples[i][rounds-1], rounds, median/samples[0][rounds/2], sides[0].Name)
	}
}
