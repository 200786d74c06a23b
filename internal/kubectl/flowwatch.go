package kubectl

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/retry"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

const (
	watchPause = 2 * time.Second
	// maxCatchUp bounds how far back a watch asks once a node answers again.
	maxCatchUp = time.Hour
)

// flowWatch asks again and again. A stream from each node would hold as many of the API server's connections.
type flowWatch struct {
	*session
	flags []string
	show  func(*flow) error
	news  nodeapi.FlowNews
	// started is when the first round began.
	started time.Time
	absent  absences
	// told is the last note about those who do not answer.
	told string
}

func (s *session) watchFlows(ctx context.Context, flags []string) error {
	w := &flowWatch{session: s, flags: flags, started: time.Now(), absent: absences{}}
	w.show = func(f *flow) error { return view.PrintJSONLine(s.out, f) }
	if s.format == "table" {
		widths := append([]int{16}, view.FlowWidths...)
		_ = view.PrintFixed(s.out, widths, flowHeader) // the first row reports a broken output
		w.show = func(f *flow) error { return view.PrintFixed(s.out, widths, flowRow(f)) }
	}

	from, err := w.round(ctx, time.Time{})
	for err == nil && retry.Sleep(ctx, watchPause) {
		from, err = w.round(ctx, from)
	}
	// Ctrl-C is how a watch ends.
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

// round shows what is new from a time on, which is zero in the first. It returns that time for the next.
func (w *flowWatch) round(ctx context.Context, from time.Time) (next time.Time, err error) {
	began, isFirst := time.Now(), from.IsZero()
	args := append([]string{"flows"}, w.flags...)
	if !isFirst {
		// An age, unlike a time, does not depend on this machine's clock.
		age := nodeapi.FlowDelay + min(began.Sub(from), maxCatchUp)
		args = append(args, "--since="+age.String())
	}
	all, err := gather(ctx, w.session, args, keepFlow)
	if err != nil {
		return next, err
	}
	incomplete := all.incomplete()
	if isFirst && incomplete != nil && len(all.Unanswered) == all.asked {
		return next, incomplete
	}
	w.tell(incomplete)

	fresh := slices.DeleteFunc(all.Items, func(f flow) bool { return !w.news.IsNews(&f.Flow) })
	w.news.Forget(began.Add(-2 * maxCatchUp))
	// The user's --since may have kept some out of the first round that are recent.
	if !isFirst {
		fresh = slices.DeleteFunc(fresh, func(f flow) bool { return f.Last.Before(w.started.Add(-clockSlack)) })
	}
	return w.absent.follow(all.Unanswered, began), w.showAll(ctx, fresh)
}

func (w *flowWatch) tell(incomplete error) {
	if incomplete == nil {
		w.told = ""
	} else if incomplete.Error() != w.told {
		w.told = incomplete.Error()
		fmt.Fprintln(w.notes, w.told)
	}
}

func (w *flowWatch) showAll(ctx context.Context, flows []flow) error {
	w.nameFlowPeers(ctx, flows)
	slices.SortFunc(flows, func(a, b flow) int { return a.Last.Compare(b.Last) })
	for i := range flows {
		if err := w.show(&flows[i]); err != nil {
			return err
		}
	}
	return nil
}

// absences has the first round that each node or pod has missed, for as long as it does not answer. No key has an Error.
type absences map[unanswered]time.Time

// follow takes a round's. It returns when that began, or the earliest absence that has ended with it.
func (a absences) follow(missing []unanswered, began time.Time) (from time.Time) {
	ended := maps.Clone(a)
	for _, who := range missing {
		who.Error = ""
		delete(ended, who)
		if a[who].IsZero() {
			a[who] = began
		}
	}
	from = began
	for who, since := range ended {
		delete(a, who)
		if since.Before(from) {
			from = since
		}
	}
	return from
}
