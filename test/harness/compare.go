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
// moods hit them alike. It prints each one's median, range, and ratio to the first, and returns those ratios.
func Compare(t testing.TB, title, unit string, rounds int, sides ...Side) (ratios []float64) {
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
		ratios = append(ratios, median/samples[0][rounds/2])
		fmt.Printf("RESULT %s: %-16s median %.4g %s (%.4g to %.4g in %d runs), %.2f× %s\n", title, side.Name,
			median, unit, samples[i][0], samples[i][rounds-1], rounds, ratios[i], sides[0].Name)
	}
	return ratios
}

// Headline is a row of the table that make bench ends with.
type Headline struct {
	// Place orders the rows.
	Place int
	Work  string
	// Target is the most that the ratio of times should be.
	Target float64
}

// Print gives test/bench/table.sh the row.
func (h Headline) Print(ratio float64) {
	verdict := "met"
	if ratio > h.Target {
		verdict = "missed"
	}
	fmt.Printf("HEADLINE %d | %s | %.2f× | at most %.2f× | %s |\n", h.Place, h.Work, ratio, h.Target, verdict)
}
