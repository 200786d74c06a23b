// Package view prints the node API's answers for people, the same on a node and from kubectl.
// What it prints of a pod's or a peer's goes through text.Safe.
package view

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/url"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// Row is one line's cells.
type Row []string

// Table prints aligned columns. It aligns a screenful at a time, so that a long listing streams.
type Table struct {
	w    *tabwriter.Writer
	rows int
}

// NewTable starts with a header, if there is one.
func NewTable(out io.Writer, header ...string) *Table {
	t := &Table{w: tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	if len(header) > 0 {
		t.Add(header...)
	}
	return t
}

func safeCell(cell string) string { return text.Safe(cmp.Or(cell, "-")) }

// Add adds a row. An empty cell shows as a dash.
func (t *Table) Add(cells ...string) {
	safe := make([]string, len(cells))
	for i, cell := range cells {
		safe[i] = safeCell(cell)
	}
	fmt.Fprintln(t.w, strings.Join(safe, "\t"))
	t.rows++
	if t.rows%1000 == 0 {
		_ = t.Flush() // the last flush reports a broken output
	}
}

// Flush prints the rows so far.
func (t *Table) Flush() error { return t.w.Flush() }

// PrintTable prints some rows for each element.
func PrintTable[T any](out io.Writer, header Row, all []T, rows func(*T) []Row) error {
	t := NewTable(out, header...)
	for i := range all {
		for _, row := range rows(&all[i]) {
			t.Add(row...)
		}
	}
	return t.Flush()
}

// PrintFixed is for rows that come one at a time, so that the columns cannot be fitted to them.
func PrintFixed(out io.Writer, widths []int, row Row) error {
	var line strings.Builder
	for i, width := range widths {
		fmt.Fprintf(&line, "%-*s  ", width, safeCell(row[i]))
	}
	_, err := fmt.Fprintln(out, strings.TrimRight(line.String(), " "))
	return err
}

// PrintJSON indents.
func PrintJSON[T any](out io.Writer, v T) error {
	e := json.NewEncoder(text.JSONWriter{To: out})
	e.SetIndent("", "  ")
	return e.Encode(v)
}

// PrintJSONLine is for a watch.
func PrintJSONLine[T any](out io.Writer, v T) error {
	return json.NewEncoder(text.JSONWriter{To: out}).Encode(v)
}

// PrintError keeps an error's lines, and escapes the rest.
func PrintError(out io.Writer, program string, err error) {
	for line := range strings.Lines(program + ": " + err.Error()) {
		fmt.Fprintln(out, text.Safe(strings.TrimSuffix(line, "\n")))
	}
}

// CheckFormat checks the flag --output.
func CheckFormat(format string) error {
	if format != "table" && format != "json" {
		return fmt.Errorf("--output is %q: write table or json", format)
	}
	return nil
}

// The help of commands that both command lines have.
const (
	ListenersHelp  = "List listeners and SIDR registrations"
	StatsHelp      = "Show the counters of messages, traffic and errors"
	ClearHelp      = "count from zero after showing them; the metrics do not change"
	DisconnectHelp = "End a connection: stop its QP, and tell both programs"
)

// The help of the filters that both command lines have.
const (
	PKeyHelp      = "only this partition, such as 0x8001"
	PeerHelp      = "only this peer: an address, a GID or a CIDR"
	ConnStateHelp = "only this state, such as ESTABLISHED"
	QPStateHelp   = "only this state, such as RTS or ERR"
	SinceHelp     = "only what is newer than an age such as 10m, or a time such as 2026-01-31T08:00:00Z"
)

// NoPodMatches words a filter's flags.
func NoPodMatches(filter url.Values) string {
	var flags []string
	for _, name := range slices.Sorted(maps.Keys(filter)) {
		flags = append(flags, "--"+name+" "+filter.Get(name))
	}
	return "no pod that this agent serves matches " + strings.Join(flags, " ") + "; pods lists them"
}
