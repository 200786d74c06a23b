package kubectl

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/flowmap"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

func (o *options) mapCommand() *cobra.Command {
	var path, format string
	run := func(ctx context.Context, s *session, filters []string) error {
		seen, err := s.observe(ctx, filters)
		if err != nil {
			return err
		}
		m, incomplete := s.makeMap(ctx, seen, filters)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		var content bytes.Buffer
		if err := mapFormats[format](m, &content); err != nil {
			return err
		}
		if path == "-" {
			_, err = content.WriteTo(s.out)
			return cmp.Or(err, incomplete)
		}
		if err := os.WriteFile(path, content.Bytes(), 0o600); err != nil {
			return err
		}
		s.note("wrote %s: %s", path, m.Summary())
		return incomplete
	}
	cmd := o.build(command{use: "map [POD...]", short: "Draw workloads and their flows, as one HTML file or as DOT", withGone: true, filters: sinceFilter, run: run})
	cmd.PreRunE = func(*cobra.Command, []string) error {
		isDOT := strings.HasSuffix(path, ".dot") || strings.HasSuffix(path, ".gv")
		if format == "" && isDOT {
			format = "dot"
		}
		format = cmp.Or(format, "html")
		path = cmp.Or(path, "rdma-map."+format)
		if mapFormats[format] == nil {
			return fmt.Errorf("--format is %q: write html or dot", format)
		}
		return nil
	}
	cmd.Flags().StringVarP(&path, "write", "w", "", "the `file`, or - for standard output (default rdma-map.html)")
	cmd.Flags().StringVar(&format, "format", "", "html or dot (default: by the file's name)")
	return cmd
}

var mapFormats = map[string]func(*flowmap.Map, io.Writer) error{"html": (*flowmap.Map).WriteHTML, "dot": (*flowmap.Map).WriteDOT}

// makeMap draws what there is, and says in the map too which nodes have not answered.
func (s *session) makeMap(ctx context.Context, seen *observed, filters []string) (_ *flowmap.Map, incomplete error) {
	failures, _ := s.gatherFailures(ctx, filters) // it fails only with the context
	namePeers(ctx, s, failures.Items, peerOfFailure, func(f *failure, name string) { f.PeerPod = cmp.Or(f.PeerPod, name) })
	in := flowmap.Input{Scope: cmp.Or(s.selection.namespace, "all namespaces"), Time: time.Now(), Flows: seen.flows(), Notes: seen.gaps()}
	for i := range failures.Items {
		f := &failures.Items[i]
		if own := seen.pods[f.String()]; own != nil && isFault(&f.Failure) {
			in.Faults = append(in.Faults, flowmap.Fault{Own: own, Other: seen.pods[f.PeerPod], Peer: nodeapi.HostIn(f.Peer), Count: f.Count})
		}
	}
	incomplete = cmp.Or(seen.incomplete(), failures.incomplete())
	if incomplete != nil {
		in.Notes = append(in.Notes, strings.Join(strings.Fields(incomplete.Error()), " "))
	}
	return flowmap.New(&in), incomplete
}
