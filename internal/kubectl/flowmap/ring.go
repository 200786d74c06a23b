package flowmap

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// The drawing has at most maxDrawn groups, and its edges have labels only if there are at most maxLabelled.
const maxDrawn, maxLabelled = 40, 20

// The ring is centred on zero, in a drawing of 1,100 by its Height.
const nodeRadius, longestLabel = 17, 28

type point struct{ X, Y float64 }

func (p point) plus(q point) point    { return point{p.X + q.X, p.Y + q.Y} }
func (p point) minus(q point) point   { return point{p.X - q.X, p.Y - q.Y} }
func (p point) times(k float64) point { return point{p.X * k, p.Y * k} }
func (p point) unit() point           { return p.times(1 / math.Hypot(p.X, p.Y)) }

// left is the direction a quarter turn from p.
func (p point) left() point    { return point{p.Y, -p.X} }
func (p point) String() string { return fmt.Sprintf("%.1f,%.1f", p.X, p.Y) }

// ring has the groups on an ellipse, and the edges between them.
type ring struct {
	Nodes              []drawnNode
	Lines              []drawnEdge
	Height, HalfHeight float64
	// Omitted counts the groups that have no room.
	Omitted   int
	HasLabels bool
}

type drawnNode struct {
	*group
	At, LabelAt point
	// Label is its name, and Place its namespace.
	Label, Place string
	// Anchor is the label's text-anchor.
	Anchor string
	Pods   int
}

type drawnEdge struct {
	*edge
	// Path is in SVG's notation.
	Path    string
	LabelAt point
}

func shortened(name string, longest int) string {
	if runes := []rune(name); len(runes) > longest {
		return string(runes[:longest-1]) + "…"
	}
	return name
}

// drawn chooses the groups with trouble first, and then the large ones.
func (m *Map) drawn() []*group {
	chosen := slices.Clone(m.groups)
	slices.SortStableFunc(chosen, func(a, b *group) int {
		return cmp.Or(cmp.Compare(b.worst, a.worst), cmp.Compare(len(b.pods), len(a.pods)))
	})
	chosen = chosen[:min(len(chosen), maxDrawn)]
	slices.SortFunc(chosen, compareGroups)
	return chosen
}

func (m *Map) layOut() *ring {
	groups := m.drawn()
	radii := point{300, max(150, 13*float64(len(groups)))}
	r := &ring{Height: 2 * (radii.Y + 60), HalfHeight: radii.Y + 60, Omitted: len(m.groups) - len(groups)}
	places := map[*group]point{}
	for i, g := range groups {
		angle := math.Pi + 2*math.Pi*float64(i)/float64(len(groups))
		places[g] = point{radii.X * math.Cos(angle), radii.Y * math.Sin(angle)}
		r.Nodes = append(r.Nodes, nodeAt(g, places[g]))
	}

	// between counts the edges so far of each pair, so that the next goes round them.
	between := map[[2]*group]int{}
	for _, e := range slices.Backward(m.edges) {
		from, hasFrom := places[e.From]
		to, hasTo := places[e.To]
		if !hasFrom || !hasTo {
			continue
		}
		pair := [2]*group{e.From, e.To}
		if e.From == e.To {
			r.Lines = append(r.Lines, loopAt(e, from, between[pair]))
		} else {
			r.Lines = append(r.Lines, arcBetween(e, from, to, between[pair]))
		}
		between[pair]++
	}
	r.HasLabels = len(r.Lines) <= maxLabelled
	return r
}

// nodeAt puts the label beside the group, on the outer side.
func nodeAt(g *group, at point) drawnNode {
	n := drawnNode{group: g, At: at, Label: shortened(g.Name, longestLabel), Place: shortened(cmp.Or(g.Namespace, g.Size()), longestLabel),
		Anchor: "start", Pods: len(g.pods)}
	n.LabelAt = at.plus(at.unit().times(nodeRadius + 14))
	if at.X < 0 {
		n.Anchor = "end"
	}
	return n
}

// arcBetween bends to its left, so that the two directions do not cover each other.
func arcBetween(e *edge, from, to point, earlier int) drawnEdge {
	middle := from.plus(to).times(0.5)
	bend := to.minus(from).unit().left().times(24 + 56*float64(earlier))
	control := middle.plus(bend)
	start := from.plus(control.minus(from).unit().times(nodeRadius + 2))
	end := to.plus(control.minus(to).unit().times(nodeRadius + 4))
	return drawnEdge{e, fmt.Sprintf("M%v Q%v %v", start, control, end), middle.plus(bend.times(0.5))}
}

// loopAt is for a group's flows among its own pods. It hangs above or below the group, on the side of the ring's middle.
func loopAt(e *edge, at point, earlier int) drawnEdge {
	along, size := point{0, 1}, 56+30*float64(earlier)
	if at.Y > 1 {
		along.Y = -1
	}
	base, side := at.plus(along.times(nodeRadius)), along.left().times(0.7*size)
	tip := base.plus(along.times(size))
	path := fmt.Sprintf("M%v C%v %v %v", base.plus(side.times(0.1)), tip.plus(side), tip.minus(side), base.minus(side.times(0.1)))
	return drawnEdge{e, path, base.plus(along.times(0.75 * size))}
}
