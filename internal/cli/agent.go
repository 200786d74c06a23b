package cli

import (
	"context"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

func agentCommand(version string) *cobra.Command {
	cfg := cmservice.NewConfig()
	cfg.Version = version
	var file string
	var node kube.Config
	level := zapcore.InfoLevel
	groups := cfg.Groups()
	common, installation := groups[0].Flags, groups[len(groups)-1].Flags
	common.TextVar(&level, "log-level", level, "debug, info, warn or error")
	node.AddFlags(installation)
	// A settings file may have these too, but cannot name another file.
	cfg.Flags().AddFlagSet(common)
	cfg.Flags().AddFlagSet(installation)
	common.StringVar(&file, "config", "", "a YAML or JSON `file` of settings, named as these flags are")
	cmd := &cobra.Command{Use: "agent", Short: "Run the connection manager for every pod of this node", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if file != "" {
				if err := cfg.LoadFile(file); err != nil {
					return err
				}
			}
			if err := cfg.Validate(); err != nil {
				return err
			}
			return runAgent(cmd.Context(), cfg, &node, newLogger(level))
		}}
	for _, group := range groups {
		cmd.Flags().AddFlagSet(group.Flags)
	}
	cmd.SetUsageFunc(func(cmd *cobra.Command) error { return printGroups(cmd, groups) })
	return cmd
}

func printGroups(cmd *cobra.Command, groups []cmservice.Group) error {
	usage := "Usage:\n  " + cmd.UseLine() + "\n"
	for _, group := range groups {
		usage += "\n" + group.Title + ":\n" + group.Flags.FlagUsages()
	}
	_, err := io.WriteString(cmd.OutOrStderr(), usage)
	return err
}

// newLogger samples, so that a pod or a peer cannot fill the disk by repeating itself.
// Whoever asks for debug wants every line.
func newLogger(level zapcore.Level) *zap.Logger {
	encoding := zap.NewProductionEncoderConfig()
	encoding.EncodeTime = zapcore.RFC3339NanoTimeEncoder
	output := text.JSONWriter{To: &lossyWriter{to: os.Stderr}}
	core := zapcore.NewCore(zapcore.NewJSONEncoder(encoding), zapcore.Lock(zapcore.AddSync(output)), level)
	if level > zapcore.DebugLevel {
		core = zapcore.NewSamplerWithOptions(core, time.Second, 20, 0)
	}
	return zap.New(core)
}

// keepHeapTight runs after each collection. It allows as much garbage as the next one
// has to scan, instead of as much as the whole heap, most of which has no pointers.
func keepHeapTight(int) {
	const leastGarbage = 8 << 20
	heap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/heap:bytes"}}
	metrics.Read(heap)
	live, garbage := heap[0].Value.Uint64(), max(heap[1].Value.Uint64(), leastGarbage)
	debug.SetGCPercent(int(min(max(100*garbage/(live+1), 2), 100)))
	runtime.AddCleanup(new([64]byte), keepHeapTight, 0)
}

// leastProcessors leaves Go a processor for other pods while one pod keeps some busy, even
// on a small node. The kernel then shares the cores, and runs a thread that wakes up at
// once, where Go would let a busy goroutine go on for 10 ms.
const leastProcessors = 8

func tuneRuntime() {
	if os.Getenv("GOGC") == "" {
		keepHeapTight(0)
	}
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), leastProcessors))
	}
}

func runAgent(ctx context.Context, cfg *cmservice.Config, node *kube.Config, log *zap.Logger) error {
	tuneRuntime()
	// Go would exit when the reader of either log has gone. Ignoring the signal would pass on to the plugins that we run.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	stateDir, _ := cfg.Flags().GetString("state-dir")
	socket, _ := cfg.Flags().GetString("socket")
	services, err := kube.New(node, record.Store(stateDir), nodeapi.Client(socket), log)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	cfg.OnAttach, cfg.Devices = services.Attached, services.Devices
	cfg.CheckPod, cfg.NetworkOf, cfg.Routes = services.CheckPod, services.NetworkOf, services.Routes
	// A second agent must not take over the first one's kubelet sockets.
	cfg.OnServing = func() { running.Go(func() { services.Run(ctx) }) }
	return cmservice.Run(ctx, cfg, log)
}
