package pools

import (
	"cmp"
	"slices"
)

// Spread chooses count of the available VFs, from as many physical functions as it can, so that a
// pod's rails do not share a port. Of equals it takes from the one that has most left.
func Spread(vfs []VF, available, required []string, count int) []string {
	pfOf := map[string]string{}
	for _, vf := range vfs {
		pfOf[vf.ID] = vf.PFAddress
	}
	chosen := slices.Clone(required)
	rest := slices.DeleteFunc(slices.Clone(available), func(id string) bool { return slices.Contains(required, id) })
	taken, left := map[string]int{}, map[string]int{}
	for _, id := range chosen {
		taken[pfOf[id]]++
	}
	for _, id := range rest {
		left[pfOf[id]]++
	}
	for len(chosen) < count && len(rest) > 0 {
		best := slices.MinFunc(rest, func(a, b string) int {
			return cmp.Or(taken[pfOf[a]]-taken[pfOf[b]], left[pfOf[b]]-left[pfOf[a]], cmp.Compare(a, b))
		})
		chosen = append(chosen, best)
		rest = slices.DeleteFunc(rest, func(id string) bool { return id == best })
		taken[pfOf[best]]++
		left[pfOf[best]]--
	}
	return chosen
}
