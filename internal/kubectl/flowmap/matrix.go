package flowmap

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"html/template"
	"image"
	"image/color"
	"image/png"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/workload"
)

// A page has the matrices of the maxMatrices largest workloads, and each the first maxRanks pods and maxMarks marks.
const maxMatrices, maxRanks, maxMarks = 12, 4096, 256

// matrix is a workload's flows from pod to pod.
type matrix struct {
	Workload *group
	// Ranks names the pods of its rows and columns. Omitted counts those without room.
	Ranks   []string
	Omitted int
	// Image has a pixel for each pair. Marks ring the bad ones, where a pixel is too small to see.
	Image template.URL
	Marks []mark
}

type mark struct {
	Row, Column int
	State       state
}

func (m *Map) matrices() (all []matrix, err error) {
	jobs := slices.DeleteFunc(slices.Clone(m.groups), func(g *group) bool { return len(g.pods) < 2 || len(g.inside) == 0 })
	slices.SortStableFunc(jobs, func(a, b *group) int { return len(b.pods) - len(a.pods) })
	for _, g := range jobs[:min(len(jobs), maxMatrices)] {
		one, err := matrixOf(g)
		if err != nil {
			return nil, err
		}
		all = append(all, one)
	}
	return all, nil
}

func matrixOf(g *group) (matrix, error) {
	const largestWithoutMarks = 100
	pods := slices.SortedFunc(maps.Keys(g.pods), workload.CompareRanks)
	pods = pods[:min(len(pods), maxRanks)]
	m, ranks := matrix{Workload: g, Omitted: len(g.pods) - len(pods)}, map[*corev1.Pod]int{}
	for rank, pod := range pods {
		m.Ranks, ranks[pod] = append(m.Ranks, safe(pod.Name)), rank
	}

	var palette color.Palette
	for _, s := range states {
		palette = append(palette, s.colour)
	}
	pixels := image.NewPaletted(image.Rect(0, 0, len(pods), len(pods)), palette)
	for pair, s := range g.inside {
		row, hasRow := ranks[pair[0]]
		column, hasColumn := ranks[pair[1]]
		if !hasRow || !hasColumn {
			continue
		}
		pixels.SetColorIndex(column, row, uint8(s))
		if s > allowed && len(pods) > largestWithoutMarks {
			m.Marks = append(m.Marks, mark{row, column, s})
		}
	}
	slices.SortFunc(m.Marks, func(a, b mark) int { return cmp.Or(cmp.Compare(b.State, a.State), a.Row-b.Row, a.Column-b.Column) })
	m.Marks = m.Marks[:min(len(m.Marks), maxMarks)]

	var encoded bytes.Buffer
	err := png.Encode(&encoded, pixels)
	m.Image = template.URL("data:image/png;base64," + base64.StdEncoding.EncodeToString(encoded.Bytes()))
	return m, err
}
