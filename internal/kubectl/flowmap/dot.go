package flowmap

import (
	"bufio"
	"fmt"
	"io"
	"strings"
)

// dotEscapes keeps a label text. Graphviz reads both backslashes and HTML's entities in one.
var dotEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;")

// dotLabel makes one of some lines.
func dotLabel(lines ...string) string {
	for i := range lines {
		lines[i] = dotEscapes.Replace(lines[i])
	}
	return `"` + strings.Join(lines, `\n`) + `"`
}

// WriteDOT has every workload and edge, for Graphviz.
func (m *Map) WriteDOT(to io.Writer) error {
	out := bufio.NewWriter(to)
	// Graphviz takes no string of more than 16 KiB.
	title := append([]string{"RDMA flows: " + m.scope}, m.notes[:min(len(m.notes), 4)]...)
	fmt.Fprintf(out, "digraph rdma {\n\trankdir=LR\n\tlabel=%s\n\tnode [shape=box, style=rounded]\n", dotLabel(title...))
	numbers := map[*group]int{}
	for i, g := range m.groups {
		numbers[g] = i
		fmt.Fprintf(out, "\tn%d [label=%s]\n", i, dotLabel(g.String(), g.Size()))
	}
	for _, e := range m.edges {
		direction, style := "none", "solid"
		if e.IsDialled {
			direction = "forward"
		}
		if e.State != allowed {
			style = "dashed"
		}
		fmt.Fprintf(out, "\tn%d -> n%d [label=%s, color=%q, dir=%s, style=%s]\n", numbers[e.From], numbers[e.To], dotLabel(e.Label()), e.State.Colour(), direction, style)
	}
	fmt.Fprintln(out, "}")
	return out.Flush()
}
