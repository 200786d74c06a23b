// Package cni is the CNI plugin: its verbs, config and results. Package plugin
// does the work on devices, and the agent serves the result.
package cni

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/plugin"
)

// errNotAvailable is the answer to STATUS when ADD would fail.
const errNotAvailable = 50

// Main runs the verb that the environment names, and returns the exit status.
func Main(about string, standIn StandIn) int {
	verb := func(run func(*call, context.Context) error, strict bool) func(*skel.CmdArgs) error {
		return prepare(run, strict, standIn)
	}
	var failure *types.Error
	cniVersion, err := readConfig()
	if err != nil {
		failure = types.NewError(types.ErrDecodingFailure, err.Error(), "")
	} else {
		failure = skel.PluginMainFuncsWithError(skel.CNIFuncs{
			Add: verb((*call).add, true), Check: verb((*call).check, true), Status: verb((*call).status, true),
			Del: verb((*call).del, false), GC: verb((*call).gc, false),
		}, version.PluginSupports("0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"), about)
	}
	if failure == nil {
		return 0
	}
	_ = json.NewEncoder(text.JSONWriter{To: os.Stdout}).Encode(struct {
		CNIVersion string `json:"cniVersion,omitempty"`
		*types.Error
	}{cniVersion, failure})
	return 1
}

// readConfig reads ahead of skel, which sets no limit, refuses a byte-order mark, and leaves
// the version out of its errors. skel reads only os.Stdin, so that is replaced.
func readConfig() (cniVersion string, err error) {
	if os.Getenv("CNI_COMMAND") == "VERSION" {
		return "", nil
	}
	config, err := text.ReadAll(os.Stdin, "the network config")
	if err == nil {
		config, err = text.UTF8(config)
	}
	if err != nil {
		return "", err
	}
	cniVersion, _ = new(version.ConfigDecoder).Decode(config) // skel reports what is wrong with it
	reader, writer, err := os.Pipe()
	if err != nil {
		return "", err
	}
	os.Stdin = reader
	go func() {
		defer writer.Close()
		_, _ = writer.Write(config) // the reader stays open
	}()
	return cniVersion, nil
}

// prepare makes a verb. The verbs that clean up go on despite a bad config.
func prepare(run func(*call, context.Context) error, strict bool, standIn StandIn) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		cfg, err := parseConfig(args.StdinData, args.Args)
		if err != nil && strict {
			return types.NewError(types.ErrInvalidNetworkConfig, text.Safe(err.Error()), "")
		}
		c := &call{config: cfg, args: args, standIn: standIn,
			log: cfg.logger().With(zap.String("container", args.ContainerID), zap.String("interface", args.IfName))}
		c.host = plugin.NewHost(c.store, c.log)
		// Runtimes give up after two minutes; ending sooner leaves time to roll back.
		ctx, cancel := context.WithTimeout(context.Background(), 90*time.Second)
		defer cancel()
		err = run(c, ctx)
		if err != nil {
			c.log.Info("failed", zap.String("verb", os.Getenv("CNI_COMMAND")), zap.Error(err))
			return types.NewError(codeOf(err), text.Safe(strings.ReplaceAll(err.Error(), "\n", "; ")), "")
		}
		return nil
	}
}

func codeOf(err error) uint {
	agent, _ := errors.AsType[*nodeapi.Error](err)
	switch e, coded := errors.AsType[*types.Error](err); {
	case coded:
		return e.Code
	case errors.Is(err, plugin.ErrConfig):
		return types.ErrInvalidNetworkConfig
	case errors.Is(err, stored.ErrNewer), errors.Is(err, errDuplicate):
		return types.ErrTryAgainLater
	case errors.Is(err, plugin.ErrTaken), errors.Is(err, nodeapi.ErrNoAgent), agent != nil && agent.Status == http.StatusServiceUnavailable:
		return types.ErrTryAgainLater
	case errors.Is(err, netns.ErrGone):
		return types.ErrInvalidEnvironmentVariables
	case errors.As(err, new(*fs.PathError)):
		return types.ErrIOFailure
	}
	return types.ErrInternal
}

func (c *config) logger() *zap.Logger {
	out := os.Stderr
	if c.logFile != "" {
		if f, err := os.OpenFile(c.logFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
			out = f
		} else {
			c.warnings = append(c.warnings, "logFile: "+err.Error())
		}
	}
	encoding := zap.NewProductionEncoderConfig()
	encoding.EncodeTime = zapcore.RFC3339NanoTimeEncoder
	return zap.New(zapcore.NewCore(zapcore.NewJSONEncoder(encoding), zapcore.AddSync(text.JSONWriter{To: out}), c.logLevel))
}

// maxAttachments is what the agent allows one pod.
const maxAttachments = 64

func (c *call) status(ctx context.Context) error {
	status, err := nodeapi.Get[nodeapi.Status](ctx, c.agent, "status", nil)
	if err == nil && status.Full != "" {
		err = errors.New(status.Full)
	}
	if err == nil {
		err = c.store.CheckWritable()
	}
	if err != nil {
		return types.NewError(errNotAvailable, err.Error(), "")
	}
	return c.forward(ctx, "STATUS")
}
