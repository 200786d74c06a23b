package kubectl

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// unanswered is a node, or a pod that was asked itself, whose part of a report is missing.
type unanswered struct {
	Node  string `json:"node"`
	Pod   string `json:"pod,omitempty"`
	Error string `json:"error"`
}

// report is what a command prints as JSON.
type report[T any] struct {
	Items      []T          `json:"items"`
	Unanswered []unanswered `json:"unanswered"`
	// InCommon is set only by why.
	InCommon *inCommon `json:"inCommon,omitempty"`
	// whenEmpty, if set, says what it means that there is no item.
	whenEmpty string
	// asked counts the targets, with those that did not answer.
	asked int
	// hasDEVX means that some target has said view.DEVXNote.
	hasDEVX bool
}

// lacksProgram recognises the runtime's words for a container without RDMA.
func lacksProgram(err error) bool {
	return strings.Contains(err.Error(), podProgram) && strings.Contains(err.Error(), "no such file")
}

// gather asks the plan's targets, and makes an item of each element that keep returns one for.
func gather[Element, Item any](ctx context.Context, s *session, args []string, keep func(*target, *Element) (Item, bool)) (*report[Item], error) {
	all := &report[Item]{Items: []Item{}, Unanswered: []unanswered{}}
	for _, r := range ask(ctx, &s.asker, s.plan.targets, question[[]Element]{what: args[0], args: args}) {
		all.count(s, r.target, r.err)
		all.hasDEVX = all.hasDEVX || bytes.Contains(r.notes, []byte(view.DEVXNote))
		for i := range r.answer {
			if item, ok := keep(r.target, &r.answer[i]); ok && r.err == nil {
				all.Items = append(all.Items, item)
			}
		}
	}
	return all, ctx.Err()
}

// count notes that a target was asked, and its failure if it had one.
func (r *report[T]) count(s *session, t *target, failure error) {
	if failure != nil && t.inPod && lacksProgram(failure) {
		if len(s.selection.names) == 0 {
			return
		}
		failure = fmt.Errorf("its container %s has no %s, and so probably no RDMA", t.name, podProgram)
	}
	r.asked++
	if failure == nil {
		return
	}
	missing := unanswered{Node: t.node, Error: failure.Error()}
	if t.inPod {
		missing.Pod = t.namespace + "/" + t.pod
	}
	r.Unanswered = append(r.Unanswered, missing)
	s.silent[t.node] = true
}

// incomplete is nil if everybody has answered. Those with the same failure share a line.
func (r *report[T]) incomplete() error {
	if len(r.Unanswered) == 0 {
		return nil
	}
	var failures []string
	names, kind := map[string][]string{}, "nodes"
	for _, u := range r.Unanswered {
		if names[u.Error] == nil {
			failures = append(failures, u.Error)
		}
		names[u.Error] = append(names[u.Error], cmp.Or(u.Pod, u.Node))
		if u.Pod != "" {
			kind = "pods"
		}
	}
	lines := []string{fmt.Sprintf("%d of %d %s did not answer:", len(r.Unanswered), r.asked, kind)}
	for _, failure := range failures {
		lines = append(lines, text.Safe("  "+strings.Join(names[failure], ", ")+": "+failure))
	}
	return errors.New(strings.Join(lines, "\n"))
}

// write prints what there is, whether or not everybody has answered.
func (r *report[T]) write(out io.Writer, format string, header view.Row, rows func(*T) []view.Row) error {
	if format == "json" {
		return view.PrintJSON(out, r)
	}
	return view.PrintTable(out, header, r.Items, rows)
}

// print fails after printing, if a part is missing.
func (r *report[T]) print(s *session, header view.Row, rows func(*T) []view.Row) error {
	if err := r.write(s.out, s.format, header, rows); err != nil {
		return err
	}
	if r.hasDEVX {
		s.note("%s", view.DEVXNote)
	} else if len(r.Items) == 0 && len(r.Unanswered) == 0 {
		s.noteEmpty(r.asked, r.whenEmpty)
	}
	return r.incomplete()
}

// noteEmpty keeps an empty table from passing for good news.
func (s *session) noteEmpty(asked int, meaning string) {
	where := "in any namespace"
	if s.selection.namespace != "" {
		where = "in the namespace " + s.selection.namespace
	}
	switch {
	case asked == 0:
		s.note("no pod with RDMA matches %s", where)
	case meaning != "":
		s.note("%s %s", meaning, where)
	default:
		s.note("nothing was found %s; kubectl rdma pods lists the pods that have RDMA", where)
	}
}
