package flowmap

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// The drawing has at most maxDrawn groups. Up to maxLevel of them have level labels, and up to maxLabelled edges have any.
const maxDrawn, maxLevel, maxLabelled = 40, 10, 20

// The ring is centred on zero, in a drawing of 1,100 by its Height.
const nodeRadius, longestLabel = 17, 24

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
	// Degrees is how far the label is turned.
	Degrees float64
	Pods    int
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

// drawn chooses the groups with trouble first, then those that many talk to, and then the large ones.
func (m *Map) drawn() []*group {
	chosen := slices.Clone(m.groups)
	slices.SortStableFunc(chosen, func(a, b *group) int {
		return cmp.Or(cmp.Compare(b.worst, a.worst), cmp.Compare(b.edges, a.edges), cmp.Compare(len(b.pods), len(a.pods)))
	})
	chosen = chosen[:min(len(chosen), maxDrawn)]
	slices.SortFunc(chosen, compareGroups)
	return chosen
}

func (m *Map) layOut() *ring {
	groups := m.drawn()
	isCrowded := len(groups) > maxLevel
	radii, margin := point{300, 150}, 110.0
	if isCrowded {
		radii, margin = point{310, 310}, 240
	}
	r := &ring{Height: 2 * (radii.Y + margin), HalfHeight: radii.Y + margin, Omitted: len(m.groups) - len(groups)}
	places := map[*group]point{}
	for i, g := range groups {
		angle := math.Pi + 2*math.Pi*float64(i)/float64(len(groups))
		places[g] = point{radii.X * math.Cos(angle), radii.Y * math.Sin(angle)}
		r.Nodes = append(r.Nodes, nodeAt(g, places[g], isCrowded))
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
			r.Lines = append(r.Lines, loopAt(e, from, between[pair], isCrowded))
		} else {
			r.Lines = append(r.Lines, r.arcBetween(e, from, to, between[pair], isCrowded))
		}
		between[pair]++
	}
	r.HasLabels = len(r.Lines) <= maxLabelled && !isCrowded
	return r
}

// nodeAt puts the label beside the group, on the outer side. In a crowd it points outwards, like a spoke.
func nodeAt(g *group, at point, isCrowded bool) drawnNode {
	n := drawnNode{group: g, At: at, Anchor: "start", Pods: len(g.pods),
		Label: shortened(g.Name, longestLabel), Place: shortened(cmp.Or(g.Namespace, g.Size()), longestLabel)}
	outwards := point{math.Copysign(1, at.X), 0}
	if isCrowded {
		outwards = at.unit()
		n.Degrees = math.Atan(at.Y/at.X) * 180 / math.Pi
	}
	if outwards.X < 0 {
		n.Anchor = "end"
	}
	n.LabelAt = at.plus(outwards.times(nodeRadius + 10))
	return n
}

// arcBetween bends to its left, so that the two directions do not cover each other. In a crowd it also
// bends inwards, away from the groups between its ends.
func (r *ring) arcBetween(e *edge, from, to point, earlier int, isCrowded bool) drawnEdge {
	bend := to.minus(from).unit().left().times(24 + 56*float64(earlier))
	control := from.plus(to).times(0.5).plus(bend)
	if isCrowded {
		control = control.times(0.5)
	}
	start := from.plus(control.minus(from).unit().times(nodeRadius + 2))
	end := to.plus(control.minus(to).unit().times(nodeRadius + 4))

	line := drawnEdge{edge: e, Path: fmt.Sprintf("M%v Q%v %v", start, control, end)}
	for _, t := range []float64{0.5, 0.3, 0.7, 0.2, 0.8} {
		line.LabelAt = start.times((1 - t) * (1 - t)).plus(control.times(2 * t * (1 - t))).plus(end.times(t * t))
		if !r.hasLabelNear(line.LabelAt) {
			break
		}
	}
	return line
}

func (r *ring) hasLabelNear(at point) bool {
	const width, height = 150, 20
	return slices.ContainsFunc(r.Lines[:min(len(r.Lines), maxLabelled)], func(other drawnEdge) bool {
		return math.Abs(other.LabelAt.X-at.X) < width && math.Abs(other.LabelAt.Y-at.Y) < height
	})
}

// loopAt is for a group's flows among its own pods. It goes outside the ring, unless labels are there.
func loopAt(e *edge, at point, earlier int, isCrowded bool) drawnEdge {
	along, size := point{0, math.Copysign(1, at.Y)}, 48+26*float64(earlier)
	if isCrowded {
		along = at.unit().times(-1)
	}
	base, side := at.plus(along.times(nodeRadius)), along.left().times(0.9*size)
	tip := base.plus(along.times(size))
	path := fmt.Sprintf("M%v C%v %v %v", base.plus(side.times(0.1)), tip.plus(side), tip.minus(side), base.minus(side.times(0.1)))
	return drawnEdge{e, path, base.plus(along.times(0.75 * size))}
}
