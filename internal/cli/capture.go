package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/pcap"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

func captureCommand() *cobra.Command {
	var path string
	var limit int
	var untilEOF bool
	cmd := inspect("capture -w FILE", "Save one pod's CM messages for Wireshark, until Ctrl-C", cobra.NoArgs, nil, func(ctx context.Context, in *inspection, _ []string) error {
		if untilEOF {
			ctx = untilInputEnds(ctx)
		}
		errEnough := errors.New("enough")
		var w *pcap.Writer
		var failure error
		var saved, lost int
		out := os.Stdout
		// The file is made only once the agent has agreed, so that a mistake costs no earlier capture.
		err := nodeapi.Each(ctx, in.agent(), "capture", in.query(), func() {
			if path != "-" {
				out, failure = os.Create(path)
			}
			if failure == nil {
				w, failure = pcap.NewWriter(out)
				fmt.Fprintln(os.Stderr, "capturing; Ctrl-C ends it")
			}
		}, func(p *nodeapi.Packet) error {
			if failure != nil {
				return failure
			}
			saved, lost, failure = saved+1, lost+p.Lost, w.Write(p)
			if saved == limit {
				return errEnough
			}
			return failure
		})
		if w == nil || err != nil && ctx.Err() == nil && !errors.Is(err, errEnough) {
			return cmp.Or(failure, err)
		}
		fmt.Fprintf(os.Stderr, "%d messages saved, %d missed\n", saved, lost)
		return cmp.Or(failure, out.Close())
	})
	cmd.Flags().StringVarP(&path, "write", "w", "", "the pcapng `file`, or - for standard output")
	cmd.Flags().IntVarP(&limit, "count", "c", 0, "stop after this many messages")
	cmd.Flags().BoolVar(&untilEOF, "until-eof", false, "stop when standard input ends, which is the only sign that the caller of a kubectl exec has gone")
	_ = cmd.MarkFlagRequired("write")
	_ = cmd.Flags().MarkHidden("output")
	return cmd
}

func untilInputEnds(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, os.Stdin) // an error ends it too
	}()
	return ctx
}
