package cli

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podmark"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// inspection has the flags that the inspection commands share.
type inspection struct {
	socket, output string
	filters        map[string]*string
	out            io.Writer
}

// findAgent prefers the pod's own socket, which exists only inside a pod.
func findAgent(socket string) nodeapi.Client {
	socket = cmp.Or(socket, os.Getenv("RDMA_CM_SOCKET"))
	if socket != "" {
		return nodeapi.Client(socket)
	}
	if podmark.IsSet() {
		return podproto.APISocket
	}
	// An agent of an earlier release leaves no mark.
	if c, err := net.Dial("unix", podproto.APISocket); err == nil {
		_ = c.Close()
		return podproto.APISocket
	}
	return nodeapi.DefaultSocket
}

func (in *inspection) agent() nodeapi.Client { return findAgent(in.socket) }

func (in *inspection) query() url.Values {
	q := url.Values{}
	for name, value := range in.filters {
		if *value != "" {
			q.Set(name, *value)
		}
	}
	return q
}

func inspect(use, short string, args cobra.PositionalArgs, filters []string, run func(context.Context, *inspection, []string) error) *cobra.Command {
	in := &inspection{filters: map[string]*string{}}
	cmd := &cobra.Command{Use: use, Short: short, Args: args, RunE: func(cmd *cobra.Command, args []string) error {
		if in.output != "table" && in.output != "json" {
			return fmt.Errorf("--output is %q: write table or json", in.output)
		}
		in.out = cmd.OutOrStdout()
		return run(cmd.Context(), in, args)
	}}
	f := cmd.Flags()
	f.StringVar(&in.socket, "socket", "", "the node socket's `path` (default: the pod's own socket, or "+nodeapi.DefaultSocket+")")
	f.StringVarP(&in.output, "output", "o", "table", "table or json")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"table", "json"}, cobra.ShellCompDirectiveNoFileComp))
	help := map[string]string{"pod": "only this pod", "namespace": "only this Kubernetes namespace", "pkey": "only this partition, such as 0x8001",
		"state": "only this state, such as ESTABLISHED", "peer": "only this peer: an address, a GID or a CIDR"}
	for _, name := range append([]string{"pod", "namespace"}, filters...) {
		in.filters[name] = f.StringP(name, map[string]string{"namespace": "n"}[name], "", help[name])
	}
	return cmd
}

func printJSON[T any](out io.Writer, v T) error {
	e := json.NewEncoder(text.JSONWriter{To: out})
	e.SetIndent("", "  ")
	return e.Encode(v)
}

// list prints a route's whole answer, as JSON or through rows.
func list[T any](ctx context.Context, in *inspection, method, route string, header []string, rows func(*table, *T)) error {
	all, err := nodeapi.Call[[]T](ctx, in.agent(), method, route, in.query(), nil)
	if err != nil {
		return err
	} else if in.output == "json" {
		return printJSON(in.out, all)
	}
	t := newTable(in.out, header...)
	for i := range all {
		rows(t, &all[i])
	}
	return t.flush()
}

func podsCommand() *cobra.Command {
	return inspect("pods", "List pods and their RDMA interfaces", cobra.NoArgs, []string{"pkey"}, func(ctx context.Context, in *inspection, _ []string) error {
		header := []string{"POD", "INTERFACE", "DEVICE", "PKEY", "ADDRESSES", "TRANSPORT", "MODE", "OTHER-PEERS", "ENDPOINTS", "LINK"}
		return list(ctx, in, http.MethodGet, "pods", header, func(t *table, p *nodeapi.Pod) {
			for _, s := range p.Scopes {
				t.row(p.String(), s.Interface, s.RDMADevice, s.PKey.String(), addressesOf(&s), s.Transport, s.WireMode, string(s.OtherPeers),
					strconv.Itoa(p.Endpoints), cmp.Or(s.Problem, map[bool]string{true: "up", false: "down"}[s.Up]))
			}
		})
	})
}

func addressesOf(s *nodeapi.Scope) string {
	var all []string
	for _, a := range s.Addresses {
		if !a.IP.IsLinkLocalUnicast() {
			all = append(all, cmp.Or(a.IP, a.GID.IP()).String())
		}
	}
	return strings.Join(all, ",")
}

func processName(p nodeapi.Process) string {
	if p.PID == 0 {
		return ""
	}
	return fmt.Sprintf("%s (pid %d)", p.Command, p.PID)
}

func joinCMs(cms []nodeapi.CM) string {
	var names []string
	for _, name := range cms {
		names = append(names, string(name))
	}
	return strings.Join(names, ",")
}

func listenersCommand() *cobra.Command {
	return inspect("listeners", "List listeners and SIDR registrations", cobra.NoArgs, []string{"pkey", "state"}, func(ctx context.Context, in *inspection, _ []string) error {
		return list(ctx, in, http.MethodGet, "listeners", []string{"POD", "STATE", "SERVICE", "ADDRESS", "PENDING", "CM", "PROCESS"}, func(t *table, l *nodeapi.Listener) {
			t.row(l.String(), l.State.String(), l.Service, l.Address, fmt.Sprintf("%d/%d", l.Pending, l.Backlog), joinCMs(l.CMs), processName(l.Process))
		})
	})
}

func whyCommand() *cobra.Command {
	return inspect("why", "Explain the last failures", cobra.NoArgs, []string{"pkey", "peer"}, func(ctx context.Context, in *inspection, _ []string) error {
		return list(ctx, in, http.MethodGet, "why", []string{"TIME", "POD", "PEER", "ID", "CM", "WHY"}, func(t *table, f *nodeapi.Failure) {
			if f.Count > 1 {
				f.Reason += fmt.Sprintf(" (%d times)", f.Count)
			}
			t.row(f.Time.Local().Format(time.TimeOnly), f.String(), f.Peer, f.ID, string(f.CM), f.Reason)
		})
	})
}

func statsCommand() *cobra.Command {
	var clearing bool
	cmd := inspect("stats", "Show message counters", cobra.NoArgs, []string{"pkey"}, func(ctx context.Context, in *inspection, _ []string) error {
		method := map[bool]string{true: http.MethodDelete, false: http.MethodGet}[clearing]
		return list(ctx, in, method, "stats", []string{"POD", "INTERFACE", "COUNTER", "SENT", "RECEIVED"}, func(t *table, s *nodeapi.Stats) {
			row := func(name string, sent, received uint64) {
				if sent+received > 0 {
					t.row(cmp.Or(s.String(), "(node)"), s.Interface, name, strconv.FormatUint(sent, 10), strconv.FormatUint(received, 10))
				}
			}
			for _, kind := range slices.Sorted(maps.Keys(s.Sent)) {
				row(kind, s.Sent[kind], s.Received[kind])
			}
			row("again", s.Retries, s.Duplicates)
			for _, reason := range slices.Sorted(maps.Keys(s.Drops)) {
				row("dropped: "+reason, 0, s.Drops[reason])
			}
		})
	})
	cmd.Flags().BoolVar(&clearing, "clear", false, "set the counters to zero after showing them")
	return cmd
}

func connsCommand() *cobra.Command {
	var watch bool
	cmd := inspect("conns", "List connections", cobra.NoArgs, []string{"pkey", "state", "peer"}, func(ctx context.Context, in *inspection, _ []string) error {
		q := in.query()
		q.Set("watch", strconv.FormatBool(watch))
		out := bufio.NewWriterSize(in.out, 64<<10)
		begin, each, end := connsTable(out, watch)
		if in.output == "json" {
			begin, each, end = connsJSON(out, watch)
		}
		err := nodeapi.Each(ctx, in.agent(), "conns", q, begin, func(c *nodeapi.Conn) error {
			if err := each(c); err != nil || !watch {
				return err
			}
			return out.Flush()
		})
		switch {
		case watch && ctx.Err() != nil:
			return nil //nolint:nilerr // Ctrl-C is how a watch ends
		case watch && errors.Is(err, io.EOF), watch && errors.Is(err, io.ErrUnexpectedEOF):
			return errors.New("the watch ended: the agent stopped, or changes came faster than they were read")
		case err != nil:
			return err
		}
		return cmp.Or(end(), out.Flush())
	})
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "go on, with a line for each change; in JSON, an object on each line")
	return cmd
}

func connsTable(out *bufio.Writer, watch bool) (begin func(), each func(*nodeapi.Conn) error, end func() error) {
	t := newTable(out)
	row := t.row
	if watch {
		// Rows come one at a time, so the columns cannot be fitted to them.
		row = func(cells ...string) {
			for i, width := range []int{8, 24, 13, 6, 21, 21, 8, 10, 9, 0} {
				fmt.Fprintf(out, "%-*s  ", width, text.Safe(cells[i]))
			}
			fmt.Fprintln(out)
			_ = out.Flush() // the caller's next one reports it
		}
	}
	return func() { row("ID", "POD", "STATE", "PKEY", "LOCAL", "REMOTE", "QPN", "REMOTE-QPN", "REMOTE-ID", "CM") },
		func(c *nodeapi.Conn) error {
			row(c.ID, c.String(), c.State.String(), c.PKey.String(), c.Local, c.Remote,
				hex24(c.LocalQPN), hex24(c.RemoteQPN), remoteID(c), string(c.CM))
			return nil
		}, t.flush
}

func remoteID(c *nodeapi.Conn) string {
	if c.CM == nodeapi.Kernel {
		return "unknown"
	}
	return nodeapi.ConnID(c.RemoteCommID)
}

func connsJSON(out *bufio.Writer, watch bool) (begin func(), each func(*nodeapi.Conn) error, end func() error) {
	if watch {
		return nil, func(c *nodeapi.Conn) error { return json.NewEncoder(text.JSONWriter{To: out}).Encode(c) }, nil
	}
	separator := "\n"
	return func() { fmt.Fprint(out, "[") },
		func(c *nodeapi.Conn) error {
			b, err := json.Marshal(c)
			fmt.Fprintf(out, "%s%s", separator, text.EscapeJSON(b))
			separator = ",\n"
			return err
		},
		func() error {
			_, err := out.WriteString("\n]\n")
			return err
		}
}

func describeCommand() *cobra.Command {
	return inspect("describe ID", "Show a connection's attributes and messages, also after it has ended", cobra.ExactArgs(1), nil,
		func(ctx context.Context, in *inspection, args []string) error {
			d, err := nodeapi.Get[nodeapi.Description](ctx, in.agent(), "conns/"+url.PathEscape(args[0]), in.query())
			if err != nil {
				return err
			} else if in.output == "json" {
				return printJSON(in.out, d)
			}
			return printDescription(in.out, &d)
		})
}

func printDescription(out io.Writer, d *nodeapi.Description) error {
	t, a := newTable(out), &d.Attributes
	path := func(name string, r *cm.Route) {
		if !r.IsZero() {
			t.row(name, fmt.Sprintf("%v -> %v, GID index %d, MTU %d, traffic class %d, SL %d, ACK timeout %d",
				r.LocalGID, r.RemoteGID, r.GIDIndex, r.MTU.Bytes(), r.TrafficClass, r.SL, r.AckTimeout))
		}
	}
	t.row("Connection", fmt.Sprintf("%s, %s, %s side, %s wire mode", d.ID, d.Transport, d.Role, d.WireMode))
	t.row("CM", string(d.CM))
	t.row("State", strings.TrimSuffix(d.State.String()+": "+d.Outcome, ": "))
	t.row("Pod", fmt.Sprintf("%s, %s on %s, P_Key %v", d.String(), d.Interface, cmp.Or(d.RDMADevice, "no RDMA device"), d.PKey))
	t.row("Process", processName(d.Process))
	t.row("Local", fmt.Sprintf("%s, QP %s, PSN %s", d.Local, hex24(d.LocalQPN), hex24(a.ReceivePSN)))
	t.row("Remote", fmt.Sprintf("%s, QP %s, PSN %s, ID %s", d.Remote, hex24(d.RemoteQPN), hex24(a.SendPSN), remoteID(&d.Conn)))
	path("Path", &a.Primary)
	path("Alternate", &a.Alternate)
	t.row("Limits", fmt.Sprintf("responder resources %d, initiator depth %d, retries %d, RNR retries %d", a.ResponderResources, a.InitiatorDepth, a.RetryCount, a.RNRRetryCount))
	t.row("Started", d.Started.Local().Format("2006-01-02 15:04:05.000"))
	if err := t.flush(); err != nil {
		return err
	}
	fmt.Fprintf(out, "\n%13s  here%16speer\n", "", "")
	for _, r := range d.Ladder {
		label := " " + text.Safe(r.Message) + " "
		if r.Count > 1 {
			label += fmt.Sprintf("x%d ", r.Count)
		}
		arrow := "<---" + label + strings.Repeat("-", max(14-len(label), 1))
		if r.Sent {
			arrow = "----" + label + strings.Repeat("-", max(13-len(label), 1)) + ">"
		}
		fmt.Fprintf(out, "%10.3f ms    |%s|\n", r.Seconds*1000, arrow)
	}
	return nil
}

func disconnectCommand() *cobra.Command {
	return inspect("disconnect ID", "End a connection; both programs are told", cobra.ExactArgs(1), nil, func(ctx context.Context, in *inspection, args []string) error {
		d, err := nodeapi.Call[nodeapi.Description](ctx, in.agent(), http.MethodDelete, "conns/"+url.PathEscape(args[0]), in.query(), nil)
		if err != nil {
			return err
		} else if in.output == "json" {
			return printJSON(in.out, d)
		}
		_, err = fmt.Fprintf(in.out, "disconnecting %s from %s\n", d.ID, text.Safe(d.Remote))
		return err
	})
}

func hex24[T mad.QPN | mad.PSN](n T) string { return fmt.Sprintf("0x%06x", uint32(n)) }
