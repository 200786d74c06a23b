package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy/policyfile"
)

// sample is a connection to try a policy on.
type sample struct {
	peer                 netip.Addr
	port                 uint16
	direction, namespace string
	pkey                 mad.PKey
}

func policyCommand() *cobra.Command {
	var s sample
	check := &cobra.Command{Use: "check FILE", Short: "Validate a policy file, and explain its verdict on a connection; needs no agent", Args: cobra.ExactArgs(1),
		Long: "Validate a policy file. With --peer and --port, explain its verdict on that connection.\nIt exits 1 if the file is not valid, and 2 if the connection is denied."}
	f := check.Flags()
	f.TextVar(&s.peer, "peer", netip.Addr{}, "the far end's IP `address` or GID")
	f.Uint16VarP(&s.port, "port", "p", 0, "the listener's port")
	f.StringVar(&s.direction, "direction", string(policy.Out), "out if the pod dials, and in if the peer does")
	f.StringVarP(&s.namespace, "namespace", "n", "default", "the pod's Kubernetes namespace")
	f.TextVar(&s.pkey, "pkey", mad.DefaultPKey, "the pod's `partition`")
	check.MarkFlagsRequiredTogether("peer", "port")
	check.RunE = func(cmd *cobra.Command, args []string) error {
		if s.direction != string(policy.In) && s.direction != string(policy.Out) {
			return fmt.Errorf("--direction is %q: write in or out", s.direction)
		}
		if !s.peer.IsValid() && (f.Changed("peer") || f.Changed("direction") || f.Changed("namespace") || f.Changed("pkey")) {
			return errors.New("a sample connection needs --peer and --port")
		}
		p, err := policyfile.Read(args[0])
		if err != nil {
			return err
		}
		out := cmd.OutOrStdout()
		fmt.Fprintf(out, "the policy is valid: rules %d, partitions %d, default %s\n", len(p.Rules), len(p.Partitions), cmp.Or(p.Default, policy.Allow))
		if p.Audit {
			fmt.Fprintln(out, "it is in audit mode, so only its partitions refuse anything")
		}
		if !s.peer.IsValid() {
			return nil
		}
		return s.explain(out, p)
	}
	cmd := &cobra.Command{Use: "policy", Short: "Work with policy files", Args: cobra.NoArgs}
	cmd.AddCommand(check)
	return cmd
}

func (s *sample) explain(out io.Writer, p *policy.Policy) error {
	const denied = exitStatus(2)
	judge := policy.NewJudge(p).AsWritten()
	r := policy.Request{Direction: policy.Direction(s.direction), Namespace: s.namespace, PKey: s.pkey,
		ServiceID: mad.SpaceTCP.Service(s.port), GID: mad.GIDFromIP(s.peer)}
	if r.Direction == policy.Out && s.pkey.Partition() != mad.DefaultPKey.Partition() && judge.GrantsDefault(s.pkey, r.GID) {
		r.Default = true
		fmt.Fprintln(out, "the peer is under defaultPartitionPeers, so on RoCE it is dialled in the default partition")
	}
	verdict := judge.Decide(&r)
	for i := range p.Rules {
		if verdict.Partition != 0 || i+1 == verdict.Rule {
			break
		}
		fmt.Fprintf(out, "rule %d does not match: %s\n", i+1, p.Rules[i].Mismatch(&r))
	}
	if verdict.Action == policy.Deny {
		fmt.Fprintln(out, "denied by", verdict.By())
		return denied
	}
	fmt.Fprintln(out, "allowed by", verdict.By())
	return nil
}
