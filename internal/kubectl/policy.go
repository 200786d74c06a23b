package kubectl

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/suggest"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/view"
)

var sinceFilter = map[string]string{"since": view.SinceHelp}

func (o *options) policyCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "policy", Short: "Make a MultiNetworkPolicy from the flows that were seen, or try one on them", Args: cobra.NoArgs}
	cmd.AddCommand(o.suggestCommand(), o.checkCommand())
	return cmd
}

func (o *options) suggestCommand() *cobra.Command {
	var isAudited bool
	run := func(ctx context.Context, s *session, filters []string) error {
		seen, err := s.observeAll(ctx, filters)
		if err != nil {
			return err
		}
		return s.printSuggestion(suggest.For(seen.flows(), isAudited))
	}
	cmd := o.build(command{use: "suggest", short: "Print the smallest MultiNetworkPolicies that allow a namespace's flows", withGone: true, filters: sinceFilter, run: run})
	cmd.Args = cobra.NoArgs
	cmd.Flags().BoolVar(&isAudited, "audit", false, "put them in audit mode, in which they refuse nothing")
	return cmd
}

func (s *session) printSuggestion(result suggest.Result) error {
	for i := range result.Policies {
		if err := s.printObject(&result.Policies[i]); err != nil {
			return err
		}
	}
	if len(result.ByAddress) > 0 {
		s.note("these peers are no known pod, and so are allowed by address; check that each address stays with its holder: %s", strings.Join(result.ByAddress, ", "))
	}
	switch {
	case len(result.Problems) > 0:
		return errors.New("the policies do not allow every flow:\n  " + strings.Join(result.Problems, "\n  "))
	case len(result.Policies) == 0:
		return errors.New("these pods have talked only to themselves, so there is nothing to go by")
	}
	return nil
}

func (s *session) printObject(p *networkingv1.NetworkPolicy) error {
	if s.format == "json" {
		return view.PrintJSON(s.out, p)
	}
	document, err := yaml.Marshal(p)
	if err == nil {
		_, err = fmt.Fprintf(s.out, "---\n%s", document)
	}
	return err
}
