package kubectl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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
}

func (o *options) describeCommand() *cobra.Command {
	return &cobra.Command{Use: "describe ID [POD...]", Short: "Show a connection's attributes and messages, also after it or its pod has ended",
		Args: cobra.MinimumNArgs(1), RunE: func(cmd *cobra.Command, args []string) error {
			id, err := nodeapi.ParseConnID(args[0])
			if err != nil {
				return err
			}
			s, err := o.start(cmd, args[1:], true)
			if err != nil {
				return err
			}
			return s.describe(cmd.Context(), nodeapi.ConnID(id))
		}}
}

func (s *session) describe(ctx context.Context, id string) error {
	all := &report[description]{Items: []description{}, Unanswered: []unanswered{}}
	for _, r := range ask(ctx, &s.asker, s.plan.targets, question[nodeapi.Description]{what: "the connection", args: []string{"describe", id}}) {
		if r.err != nil && strings.HasPrefix(r.err.Error(), "no connection has ID") {
			all.count(s, r.target, nil)
			continue
		}
		all.count(s, r.target, r.err)
		if r.err == nil && r.target.wants(r.answer.Identity) {
			all.Items = append(all.Items, description{Node: r.target.node, Description: r.answer})
		}
	}
	if len(all.Items) == 0 {
		return errors.Join(ctx.Err(), fmt.Errorf("none of the pods that answered has a connection with ID %s, now or lately", id), all.incomplete())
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
