package netdump

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/vishvananda/netlink"
)

func TestAnInterruptedDumpIsNeverTakenForWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		interruptions := 3
		dump := func() ([]int, error) {
			interruptions--
			if interruptions >= 0 {
				return []int{1}, netlink.ErrDumpInterrupted
			}
			return []int{1, 2}, nil
		}
		if all, err := Whole(dump); err != nil || !slices.Equal(all, []int{1, 2}) {
			t.Errorf("after three interruptions: %v, %v", all, err)
		}
		interruptions = 1 << 30
		if _, err := Whole(dump); !errors.Is(err, netlink.ErrDumpInterrupted) {
			t.Errorf("with no end to them: %v", err)
		}
	})
}
