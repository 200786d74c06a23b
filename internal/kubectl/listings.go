package kubectl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

// with adds cells to a row of package view's.
func with(row view.Row, more ...string) view.Row { return slices.Concat(row, more) }

type pod struct {
	Node string `json:"node"`
	nodeapi.Pod
}

func (o *options) podsCommand() *cobra.Command {
	run := func(ctx context.Context, s *session, filters []string) error {
		all, err := gather(ctx, s, append([]string{"pods"}, filters...), func(t *target, p *nodeapi.Pod) (pod, bool) { return pod{t.node, *p}, t.wants(p.Identity) })
		if err != nil {
			return err
		}
		return all.print(s, with(view.PodHeader, "NODE"), func(p *pod) (rows []view.Row) {
			for _, row := range view.PodRows(&p.Pod) {
				rows = append(rows, with(row, p.Node))
			}
			return rows
		})
	}
	return o.build(command{use: "pods [POD...]", short: "List pods and their RDMA interfaces", filters: map[string]string{"pkey": view.PKeyHelp}, run: run})
}

type listener struct {
	Node string `json:"node"`
	nodeapi.Listener
}

func (o *options) listenersCommand() *cobra.Command {
	run := func(ctx context.Context, s *session, filters []string) error {
		all, err := gather(ctx, s, append([]string{"listeners"}, filters...), func(t *target, l *nodeapi.Listener) (listener, bool) {
			return listener{t.node, *l}, t.wants(l.Identity)
		})
		if err != nil {
			return err
		}
		return all.print(s, with(view.ListenerHeader, "NODE"), func(l *listener) []view.Row {
			return []view.Row{with(view.ListenerRow(&l.Listener), l.Node)}
		})
	}
	return o.build(command{use: "listeners [POD...]", short: view.ListenersHelp, run: run,
		filters: map[string]string{"pkey": view.PKeyHelp, "state": view.ConnStateHelp}})
}

type conn struct {
	Node string `json:"node"`
	nodeapi.Conn
	PeerPod string `json:"peerPod,omitempty"`
}

func peerOfConn(c *conn) peer {
	return peerAt(c.Remote, c.PKey, c.Identity, c.Interface)
}

func (o *options) connsCommand() *cobra.Command {
	run := func(ctx context.Context, s *session, filters []string) error {
		all, err := gather(ctx, s, append([]string{"conns"}, filters...), func(t *target, c *nodeapi.Conn) (conn, bool) {
			return conn{Node: t.node, Conn: *c}, t.wants(c.Identity)
		})
		if err != nil {
			return err
		}
		namePeers(ctx, s, all.Items, peerOfConn, func(c *conn, name string) { c.PeerPod = name })
		return all.print(s, with(view.ConnHeader, "PEER-POD", "NODE"), func(c *conn) []view.Row {
			return []view.Row{with(view.ConnRow(&c.Conn), c.PeerPod, c.Node)}
		})
	}
	return o.build(command{use: "conns [POD...]", short: "List the connections that a CM has made", run: run,
		filters: map[string]string{"pkey": view.PKeyHelp, "peer": view.PeerHelp, "state": view.ConnStateHelp}})
}

type qp struct {
	Node string `json:"node"`
	nodeapi.QP
}

func peerOfQP(q *qp) peer { return peerAt(q.Remote, q.PKey, q.Identity, q.Interface) }

func (o *options) qpsCommand() *cobra.Command {
	run := func(ctx context.Context, s *session, filters []string) error {
		all, err := gather(ctx, s, append([]string{"qps"}, filters...), func(t *target, q *nodeapi.QP) (qp, bool) {
			return qp{Node: t.node, QP: *q}, t.wants(q.Identity)
		})
		if err != nil {
			return err
		}
		namePeers(ctx, s, all.Items, peerOfQP, func(q *qp, name string) { q.PeerPod = cmp.Or(q.PeerPod, name) })
		return all.print(s, with(view.QPHeader, "NODE"), func(q *qp) []view.Row {
			return []view.Row{with(view.QPRow(&q.QP), q.Node)}
		})
	}
	return o.build(command{use: "qps [POD...]", short: "List queue pairs, with or without a CM", run: run,
		filters: map[string]string{"pkey": view.PKeyHelp, "peer": view.PeerHelp, "state": view.QPStateHelp}})
}

// failureRows has a second for the other end.
func failureRows(f *failure) []view.Row {
	rows := []view.Row{{view.Clock(f.Time), f.Node, f.String(), f.Peer, f.PeerPod, f.ID, view.Reason(&f.Failure)}}
	if end := f.OtherEnd; end != nil {
		rows = append(rows, view.Row{" ", end.Node, end.String(), " ", " ", end.ID, end.says()})
	}
	return rows
}

func (e *otherEnd) says() string {
	if e.Inferred {
		return "probably its other end: " + view.Reason(&e.Failure)
	}
	return "its other end: " + view.Reason(&e.Failure)
}

func (s *session) gatherFailures(ctx context.Context, filters []string) (*report[failure], error) {
	return gather(ctx, s, append([]string{"why"}, filters...), func(t *target, f *nodeapi.Failure) (failure, bool) {
		return failure{Node: t.node, Failure: *f}, t.wants(f.Identity)
	})
}

func (o *options) whyCommand() *cobra.Command {
	run := func(ctx context.Context, s *session, filters []string) error {
		all, err := s.gatherFailures(ctx, filters)
		if err != nil {
			return err
		}
		slices.SortStableFunc(all.Items, func(a, b failure) int { return a.Time.Compare(b.Time) })
		s.addOtherEnds(ctx, all.Items)
		all.InCommon, all.whenEmpty = findInCommon(all.Items), view.NoFailures
		if s.format == "table" {
			all.Items = withoutRepeats(all.Items)
		}
		if all.InCommon != nil && s.format == "table" {
			defer fmt.Fprintf(s.out, "\n%s\n", text.Safe(all.InCommon.String()))
		}
		return all.print(s, view.Row{"TIME", "NODE", "POD", "PEER", "PEER-POD", "ID", "WHY"}, failureRows)
	}
	return o.build(command{use: "why [POD...]", short: "Explain the last failures from both ends, also of pods that are gone", withGone: true, run: run,
		filters: map[string]string{"pkey": view.PKeyHelp, "peer": view.PeerHelp, "since": view.SinceHelp}})
}

type finding struct {
	Node string `json:"node"`
	nodeapi.Finding
}

// keepFinding drops those about pods that were not selected. A check of a pod is named after it.
func keepFinding(t *target, f *nodeapi.Finding) (finding, bool) {
	kept := finding{t.node, *f}
	subject, _, _ := strings.Cut(f.Check, " ")
	namespace, name, isPod := strings.Cut(subject, "/")
	switch {
	case isPod:
		return kept, t.wants(nodeapi.Identity{Namespace: namespace, Pod: name})
	case t.inPod:
		kept.Check = t.namespace + "/" + t.pod + " " + f.Check
	}
	return kept, true
}

func (o *options) doctorCommand() *cobra.Command {
	run := func(ctx context.Context, s *session, _ []string) error {
		all, err := gather(ctx, s, []string{"doctor"}, keepFinding)
		if err != nil {
			return err
		}
		// Each node says if none of the selected pods has RDMA, which is news only of a pod that was named.
		all.Items = slices.DeleteFunc(all.Items, func(f finding) bool {
			return f.Check == "pods" && f.Level == nodeapi.Warn && len(s.selection.names) == 0
		})
		levels := map[nodeapi.Level]int{}
		for _, f := range all.Items {
			levels[f.Level]++
		}
		err = all.print(s, nil, func(f *finding) (rows []view.Row) {
			if f.Level == nodeapi.OK && all.asked > 1 {
				return nil
			}
			for _, row := range view.FindingRows(&f.Finding) {
				rows = append(rows, with(view.Row{f.Node}, row...))
			}
			return rows
		})
		s.note("%d checks are ok, %d warn and %d fail", levels[nodeapi.OK], levels[nodeapi.Warn], levels[nodeapi.Fail])
		if err == nil && levels[nodeapi.Fail] > 0 {
			return errors.New("a check has failed")
		}
		return err
	}
	return o.build(command{use: "doctor [POD...]", short: "Check the pods and their nodes; of several nodes, show only what is wrong", run: run})
}

type rate struct {
	Node string `json:"node"`
	nodeapi.Rate
}

func (o *options) topCommand() *cobra.Command {
	var top view.Top
	run := func(ctx context.Context, s *session, filters []string) error {
		s.timeout += top.Interval
		args := append([]string{"top", "--interval=" + top.Interval.String()}, filters...)
		var incomplete error
		err := top.Run(ctx, s.out, s.format, func(ctx context.Context, out io.Writer) error {
			all, err := gather(ctx, s, args, func(t *target, r *nodeapi.Rate) (rate, bool) { return rate{t.node, *r}, t.wants(r.Identity) })
			if err != nil {
				return err
			}
			slices.SortFunc(all.Items, func(a, b rate) int { return top.Compare(&a.Rate, &b.Rate) })
			// A node that is away must not end a live view, nor fall off its screen.
			incomplete = all.incomplete()
			if incomplete != nil && s.format == "table" {
				summary, _, _ := strings.Cut(incomplete.Error(), ":")
				fmt.Fprintln(out, summary)
			}
			if len(all.Items) == 0 && incomplete == nil {
				s.noteEmpty(all.asked, "")
			}
			if s.format == "json" {
				return view.PrintJSON(out, all)
			}
			return view.PrintRates(out, view.Row{"NODE"}, all.Items, func(r *rate) (view.Row, *nodeapi.Rate) { return view.Row{r.Node}, &r.Rate })
		})
		return cmp.Or(err, incomplete)
	}
	cmd := o.build(command{use: "top [POD...]", short: "Show pods by throughput, errors and new connections, live", filters: map[string]string{"pkey": view.PKeyHelp}, run: run})
	top.AddFlags(cmd.Flags())
	return cmd
}
