package worker

import (
	"testing"
	"time"
)

func TestGathering(t *testing.T) {
	const eachInput, turns, storm = 10 * time.Microsecond, 10_000, 1000
	for _, c := range []struct {
		name            string
		inputs, backlog int
		least, most     int
	}{
		{"little is under way", leastUsefulBatch, leastBacklog - 1, 0, 0},
		{"inputs keep coming", leastUsefulBatch, storm, turns, turns},
		{"the batches are full anyway", largestBatch, storm, 0, 0},
		{"the program takes one step at a time", leastUsefulBatch - 1, storm, 1, turns / 400},
	} {
		var p pace
		gatherings := 0
		for range turns {
			p.inputs = c.inputs
			wait := p.endTurn(time.Duration(c.inputs)*eachInput, c.backlog)
			if wait > largestBatch*eachInput {
				t.Fatalf("when %s, it waits %v", c.name, wait)
			}
			if wait > 0 {
				gatherings++
			}
		}
		if gatherings < c.least || gatherings > c.most {
			t.Errorf("when %s, inputs gather %d times; want %d to %d", c.name, gatherings, c.least, c.most)
		}
	}
}
