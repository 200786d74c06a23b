package kubectl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

type description struct {
	Node string `json:"node"`
	nodeapi.Description
	PeerPod  string    `json:"peerPod,omitempty"`
	OtherEnd *otherEnd `json:"otherEnd,omitempty"`
	// target has answered with it.
	target *target
}

func (o *options) describeCommand() *cobra.Command {
	return o.connectionCommand("describe", "Show a connection's attributes and messages, also after it or its pod has ended", (*session).describe)
}

func (o *options) disconnectCommand() *cobra.Command {
	return o.connectionCommand("disconnect", view.DisconnectHelp, (*session).disconnect)
}

func (o *options) connectionCommand(name, short string, run func(s *session, ctx context.Context, id string) error) *cobra.Command {
	return &cobra.Command{Use: name + " ID [POD...]", Short: short,
		Args: cobra.MinimumNArgs(1), RunE: func(cmd *cobra.Command, args []string) error {
			id, err := nodeapi.ParseConnID(args[0])
			if err != nil {
				return err
			}
			s, err := o.start(cmd, args[1:], true)
			if err != nil {
				return err
			}
			return run(s, cmd.Context(), nodeapi.ConnID(id))
		}}
}

// findConnection fails unless some pod has it. IDs are a pod's own, so several may.
func (s *session) findConnection(ctx context.Context, id string) (*report[description], error) {
	all := &report[description]{Items: []description{}, Unanswered: []unanswered{}}
	for _, r := range ask(ctx, &s.asker, s.plan.targets, question[nodeapi.Description]{what: "the connection", args: []string{"describe", id}}) {
		if r.err != nil && strings.HasPrefix(r.err.Error(), "no connection has ID") {
			all.count(s, r.target, nil)
			continue
		}
		all.count(s, r.target, r.err)
		if r.err == nil && r.target.wants(r.answer.Identity) {
			all.Items = append(all.Items, description{Node: r.target.node, Description: r.answer, target: r.target})
		}
	}
	if len(all.Items) == 0 {
		return nil, errors.Join(ctx.Err(), fmt.Errorf("none of the pods that answered has a connection with ID %s, now or lately", id), all.incomplete())
	}
	return all, nil
}

func (s *session) disconnect(ctx context.Context, id string) error {
	all, err := s.findConnection(ctx, id)
	if err != nil {
		return err
	}
	live := slices.DeleteFunc(all.Items, func(d description) bool { return d.Outcome != "" })
	switch {
	case len(live) == 0:
		return fmt.Errorf("connection %s has ended already", id)
	case len(live) > 1:
		return fmt.Errorf("%v and %v both have a connection with ID %s: name the pod", live[0].Identity, live[1].Identity, id)
	}
	target := live[0].target
	if !target.inPod {
		target = narrowed(target, "", map[string]bool{live[0].String(): true})
	}
	r := askOne[nodeapi.Description](ctx, &s.asker, target, []string{"disconnect", id})
	if r.err != nil {
		return errors.Join(ctx.Err(), fmt.Errorf("node %s: %w", target.node, r.err))
	}
	if s.format == "json" {
		return view.PrintJSON(s.out, description{Node: target.node, Description: r.answer})
	}
	return view.PrintDisconnection(s.out, &r.answer)
}

func (s *session) describe(ctx context.Context, id string) error {
	all, err := s.findConnection(ctx, id)
	if err != nil {
		return err
	}
	for i := range all.Items {
		s.addOtherEnd(ctx, &all.Items[i])
	}
	if s.format == "json" {
		return cmp.Or(view.PrintJSON(s.out, all), all.incomplete())
	}
	for _, d := range all.Items {
		more := []view.Row{{"Node", d.Node}, {"Peer pod", d.PeerPod}}
		if d.OtherEnd != nil {
			more = append(more, view.Row{"Peer's why", d.OtherEnd.says()})
		}
		if err := view.PrintDescription(s.out, &d.Description, more...); err != nil {
			return err
		}
	}
	return all.incomplete()
}

// addOtherEnd looks for the peer's entry in why, if the connection has ended.
func (s *session) addOtherEnd(ctx context.Context, d *description) {
	f := nodeapi.Failure{Time: d.Started, Identity: d.Identity, ID: d.ID, PKey: d.PKey, Interface: d.Interface, Peer: d.Remote, CM: d.CM}
	if d.Outcome != "" {
		f.Local = d.Local
	}
	if d.RemoteCommID != 0 {
		f.RemoteID = nodeapi.ConnID(d.RemoteCommID)
	}
	if n := len(d.Ladder); n > 0 {
		f.Time = f.Time.Add(time.Duration(d.Ladder[n-1].Seconds * float64(time.Second)))
	}
	one := []failure{{Node: d.Node, Failure: f}}
	s.addOtherEnds(ctx, one)
	d.PeerPod = one[0].PeerPod
	// One that was closed in order has no failure at the other end to be guessed at.
	if end := one[0].OtherEnd; end != nil && (!end.Inferred || d.Outcome != nodeapi.ClosedInOrder) {
		d.OtherEnd = end
	}
}
