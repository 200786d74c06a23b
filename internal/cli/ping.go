package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/frame"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/cli/load"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

func portFlag(cmd *cobra.Command) *uint16 {
	port := cmd.Flags().Uint16P("port", "p", 0, "a port of librdmacm's TCP port space")
	_ = cmd.MarkFlagRequired("port")
	return port
}

// target has the flags that say where to dial.
type target struct {
	port   uint16
	source string
}

func targetFlags(cmd *cobra.Command) *target {
	t := &target{}
	cmd.Flags().Uint16VarP(&t.port, "port", "p", 0, "a port of librdmacm's TCP port space, unless ADDRESS has one")
	cmd.Flags().StringVarP(&t.source, "source", "s", "", "the pod's `address` to dial from, which chooses the interface")
	return t
}

// parse takes ADDRESS:PORT, or ADDRESS with --port. An IPv6 address with a port is in brackets.
func (t *target) parse(cmd *cobra.Command, argument string) (address string, source netip.Addr, err error) {
	if t.source != "" {
		source, err = netip.ParseAddr(t.source)
		if err != nil {
			return "", source, fmt.Errorf("--source is %q: write one of the pod's IP addresses, as pods lists them", t.source)
		}
	}
	_, port, err := net.SplitHostPort(argument)
	switch hasPort, hasFlag := err == nil, cmd.Flags().Changed("port"); {
	case hasPort && hasFlag && port != strconv.Itoa(int(t.port)):
		return "", source, fmt.Errorf("%q has a port, and --port gives another: keep one", argument)
	case hasPort:
		return argument, source, nil
	case hasFlag:
		return joinPort(argument, t.port), source, nil
	}
	return "", source, fmt.Errorf("%q has no port: write ADDRESS:PORT, [IPV6]:PORT, or give --port", argument)
}

func joinPort(host string, port uint16) string {
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(port)))
}

func listenCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "listen --port N", Short: "Accept connections, and hold them until the peer ends them", Args: cobra.NoArgs}
	port := portFlag(cmd)
	quiet := cmd.Flags().BoolP("quiet", "q", false, "print no line for each connection")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, out := cmd.Context(), cmd.OutOrStdout()
		l, err := client.Listen(ctx, joinPort("", *port))
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "listening on port %d\n", l.Addr().Port())
		for {
			conn, err := l.Accept(ctx)
			if ctx.Err() != nil {
				return nil //nolint:nilerr // Ctrl-C is how it ends
			} else if err != nil {
				return err
			} else if !*quiet {
				fmt.Fprintf(out, "%v connected\n", conn.RemoteAddr())
				go func() {
					<-conn.Done()
					fmt.Fprintf(out, "%v: %v\n", conn.RemoteAddr(), conn.Err())
				}()
			}
		}
	}
	return cmd
}

func milliseconds(d time.Duration) string { return fmt.Sprintf("%.3f ms", d.Seconds()*1000) }

func pingCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ping ADDRESS:PORT", Short: "Connect and disconnect, print the times, and check that a full-size frame gets through", Args: cobra.ExactArgs(1)}
	target := targetFlags(cmd)
	count := cmd.Flags().IntP("count", "c", 1, "how many connections to make, one after another")
	timeout := cmd.Flags().Duration("timeout", 10*time.Second, "how long to wait for each")
	frames := cmd.Flags().Bool("check-mtu", true, "on RoCE, check afterwards that a full-size frame gets through")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *count < 1 || *timeout <= 0 {
			return errors.New("--count and --timeout must be more than 0")
		}
		address, source, err := target.parse(cmd, args[0])
		if err != nil {
			return err
		}
		dialer, out := &client.Dialer{Source: source}, cmd.OutOrStdout()
		least, most, total := time.Duration(math.MaxInt64), time.Duration(0), time.Duration(0)
		var last pinged
		for i := range *count {
			last, err = pingOnce(cmd.Context(), dialer, address, *timeout)
			if err != nil {
				return err
			}
			up, down := last.up, last.down
			fmt.Fprintf(out, "%s: seq=%d connect %s, disconnect %s\n", text.Safe(address), i+1, milliseconds(up), milliseconds(down))
			least, most, total = min(least, up), max(most, up), total+up
		}
		if *count > 1 {
			fmt.Fprintf(out, "%d connections; connect min %s, mean %s, max %s\n", *count, milliseconds(least), milliseconds(total/time.Duration(*count)), milliseconds(most))
		}
		if !*frames {
			return nil
		}
		return checkFrames(cmd.Context(), out, &last.info)
	}
	return cmd
}

// pinged is one connection that was made and ended.
type pinged struct {
	info     cm.Info
	up, down time.Duration
}

func pingOnce(ctx context.Context, dialer *client.Dialer, address string, timeout time.Duration) (p pinged, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	began := time.Now()
	conn, err := dialer.Dial(ctx, address)
	p.up = time.Since(began)
	if err == nil {
		p.info = conn.Info()
		err = conn.Disconnect(ctx)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%s: no answer in %v; rdma-cm-plugin why gives the likely cause", address, timeout)
	}
	p.down = time.Since(began) - p.up
	return p, err
}

// checkFrames fails only on evidence: a peer that answers no probe may still take every frame.
func checkFrames(ctx context.Context, out io.Writer, i *cm.Info) error {
	path := frame.Path{From: i.Local.Addr(), To: i.Remote.Addr(), MTU: i.Primary.MTU, TrafficClass: i.Primary.TrafficClass}
	// On InfiniBand a GID is no IP address, and the subnet manager gives a path the MTU of its narrowest link.
	if i.Primary.RemoteGID.IP() != path.To.WithZone("") {
		return nil
	}
	const fix = "raise the MTU of every switch port and bridge on the way, or lower the interface's"
	size := fmt.Sprintf("a full-size frame (path MTU %d, an IP packet of %d bytes)", path.MTU.Bytes(), path.PacketSize())
	switch verdict, err := frame.Check(ctx, path); {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		fmt.Fprintf(out, "%s was not checked: %v\n", size, err)
	case verdict == frame.Passes:
		fmt.Fprintf(out, "%s gets through\n", size)
	case verdict == frame.Dropped:
		return fmt.Errorf("%s got no answer, and small ones did, so large transfers will probably stall; %s", size, fix)
	case verdict == frame.TooLarge:
		return fmt.Errorf("%s is more than the route to %v takes; %s", size, path.To, fix)
	default:
		fmt.Fprintf(out, "%s was not checked: the peer sends no ICMP for a closed UDP port\n", size)
	}
	return nil
}

func benchCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "bench ADDRESS:PORT", Short: "Load a path with connections; run listen --quiet at the other end", Args: cobra.ExactArgs(1)}
	var job load.Job
	target := targetFlags(cmd)
	cmd.Flags().IntVarP(&job.Count, "count", "c", 100_000, "how many connections to make")
	cmd.Flags().IntVar(&job.Parallel, "parallel", 256, "how many handshakes to keep under way")
	cmd.Flags().BoolVar(&job.Hold, "hold", false, "keep the connections until the end, instead of closing each at once")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if job.Count < 1 || job.Count > 1<<24 || job.Parallel < 1 || job.Parallel > 1<<16 {
			return errors.New("--count is 1 to 16777216, and --parallel 1 to 65536")
		}
		address, source, err := target.parse(cmd, args[0])
		if err != nil {
			return err
		}
		job.Client, err = client.OpenContext(cmd.Context(), client.Config{})
		if err != nil {
			return err
		}
		defer job.Client.Close()
		job.Addresses, job.Source = []string{address}, source
		job.Progress = func(done int) { fmt.Fprintf(cmd.ErrOrStderr(), "%d of %d\n", done, job.Count) }
		r, err := job.Run(cmd.Context())
		if len(r.Connects) > 0 {
			fmt.Fprintf(cmd.OutOrStdout(), "%d connections in %v: %.0f a second; connect p50 %s, p99 %s\n", len(r.Connects),
				r.Elapsed.Round(time.Millisecond), r.Rate(), milliseconds(r.Percentile(50)), milliseconds(r.Percentile(99)))
		}
		return err
	}
	return cmd
}
