package view

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// RateHeader is for RateRow.
var RateHeader = Row{"POD", "SENT", "RECEIVED", "ERRORS/S", "CONNECTS/S", "FAILURES/S", "NOTE"}

// bitRate is in the units that links are sold in.
func bitRate(bytesPerSecond float64) string {
	bits, units := 8*bytesPerSecond, []string{"bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"}
	for bits >= 1000 && len(units) > 1 {
		bits, units = bits/1000, units[1:]
	}
	return fmt.Sprintf("%.1f %s", bits, units[0])
}

// RateRow shows a dash, and not zero, for what was not counted.
func RateRow(r *nodeapi.Rate) Row {
	var sent, received string
	var notes []string
	if r.Counted {
		sent, received = bitRate(r.SentBytes), bitRate(r.ReceivedBytes)
	}
	if r.RDMADevice != "" {
		notes = append(notes, "all its users together")
	} else if r.Shared {
		notes = append(notes, "its traffic on a shared device is not counted by pod")
	}
	if r.DEVX {
		notes = append(notes, devxErrors)
	}
	note := strings.Join(notes, "; ")
	if r.RDMADevice != "" {
		return Row{"(shared) " + r.RDMADevice, sent, received, errorRate(r), "", "", note}
	}
	return Row{r.String(), sent, received, errorRate(r), fmt.Sprintf("%.1f", r.Connections), fmt.Sprintf("%.1f", r.Failures), note}
}

func errorRate(r *nodeapi.Rate) string {
	isWhole := !r.ErrorsUnknown && !r.DEVX
	switch {
	case r.Counted && isWhole:
		return fmt.Sprintf("%.1f", r.Errors)
	case r.Errors > 0:
		return fmt.Sprintf("%.1f+", r.Errors)
	}
	return ""
}

// PrintRates ends with the totals, if there are several rates. split gives an element's rate, and its cells under before.
func PrintRates[T any](out io.Writer, before Row, all []T, split func(*T) (Row, *nodeapi.Rate)) error {
	t := NewTable(out, slices.Concat(before, RateHeader)...)
	total := nodeapi.Rate{Identity: nodeapi.Identity{Pod: "(total)"}}
	for i := range all {
		cells, r := split(&all[i])
		t.Add(slices.Concat(cells, RateRow(r))...)
		total.Add(r)
	}
	if len(all) > 1 {
		t.Add(slices.Concat(make(Row, len(before)), RateRow(&total))...)
	}
	return t.Flush()
}

// Top has the flags of a live view.
type Top struct {
	Interval time.Duration
	sortBy   string
	count    int
}

// AddFlags gives the defaults too.
func (t *Top) AddFlags(f *pflag.FlagSet) {
	f.DurationVar(&t.Interval, "interval", 2*time.Second, "the time that each view covers, 500ms to 1m")
	f.StringVar(&t.sortBy, "sort", "traffic", "traffic, errors or connects")
	f.IntVarP(&t.count, "count", "c", 0, "stop after this many views (default: on a terminal never, and else one)")
}

var sortKeys = map[string]func(*nodeapi.Rate) float64{
	"traffic":  func(r *nodeapi.Rate) float64 { return r.SentBytes + r.ReceivedBytes },
	"errors":   func(r *nodeapi.Rate) float64 { return r.Errors + r.Failures },
	"connects": func(r *nodeapi.Rate) float64 { return r.Connections },
}

// Compare puts the busiest first.
func (t *Top) Compare(a, b *nodeapi.Rate) int {
	key := sortKeys[t.sortBy]
	return cmp.Or(cmp.Compare(key(b), key(a)), cmp.Compare(a.String(), b.String()))
}

// Run calls show for each view. On a terminal a table replaces the last one, and is cut to fit.
func (t *Top) Run(ctx context.Context, out io.Writer, format string, show func(context.Context, io.Writer) error) error {
	switch {
	case sortKeys[t.sortBy] == nil:
		return fmt.Errorf("--sort is %q: write traffic, errors or connects", t.sortBy)
	case t.Interval < nodeapi.LeastInterval || t.Interval > nodeapi.MostInterval:
		return fmt.Errorf("--interval is %v: the allowed range is %v to %v", t.Interval, nodeapi.LeastInterval, nodeapi.MostInterval)
	case t.count < 0:
		return errors.New("--count must not be less than 0")
	}
	file, isFile := out.(*os.File)
	live := isFile && format == "table" && term.IsTerminal(int(file.Fd()))
	views := cmp.Or(t.count, 1)
	if live && t.count == 0 {
		views = math.MaxInt
	}
	var display *screen
	if live && views > 1 {
		ctx, display = openScreen(ctx, file, os.Stdin)
		defer display.close()
	}
	for range views {
		var view bytes.Buffer
		err := show(ctx, &view)
		if ctx.Err() != nil {
			return nil // Ctrl-C or q is how it ends
		}
		if err != nil {
			return err
		}
		content := view.Bytes()
		if display != nil {
			content = display.frame(content, t.Interval)
		}
		if _, err := out.Write(content); err != nil {
			return err
		}
	}
	return nil
}
