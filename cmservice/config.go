package cmservice

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/gatedir"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/yamlfile"
)

// Config is an agent's configuration. Make one with NewConfig.
type Config struct {
	// Version is reported in the agent's status.
	Version string
	// OnAttach, if set, learns the verbs device file of a device ID; that is
	// empty for a device without one.
	OnAttach func(deviceID, verbsNode string) error
	// OnServing, if set, is called once the agent has the node to itself.
	OnServing func()
	// Devices, if set, lists the device IDs that the kubelet gave a pod.
	Devices func(ctx context.Context, namespace, pod, resource string) ([]string, error)
	// CheckPod, if set, can refuse a new attachment. Any of the three names can be empty.
	CheckPod func(ctx context.Context, namespace, pod, deviceID string) error
	// NetworkOf, if set, gives an attachment's network as namespace/name, or nothing if it does not know.
	NetworkOf func(containerID, ifName string) string
	// Routes, if set, adds routes to the node socket.
	Routes func(*http.ServeMux)

	socket, stateDir, policyFile, httpAddress, wireMode string
	auditLog, metricsToken, bpfDir                      string
	pprof, kernelCM, udpTunnels, networkPolicy          bool

	cm                                      cep.Config
	responseTimeout, reqRetries, repRetries int
	pool                                    gsi.PoolConfig
	maxPods, maxEndpoints, maxMemory        int
	podClients, podEvents                   int
	podRate, sharedPodRate                  int
	peerTimeout, modeProbe, agentProbe      time.Duration
	evidenceRetention                       time.Duration

	// flags has those of every group.
	flags  *pflag.FlagSet
	groups []Group
}

// Group is some settings that help and the docs list under one title.
type Group struct {
	Title string
	Flags *pflag.FlagSet
}

// ranged is a flag that refuses values outside its range.
type ranged[T int | time.Duration] struct {
	value    *T
	min, max T
	// orZero allows zero too, which switches the feature off.
	orZero bool
	parse  func(string) (T, error)
}

func (r ranged[T]) String() string { return fmt.Sprint(*r.value) }
func (r ranged[T]) Type() string   { return strings.ToLower(reflect.TypeFor[T]().Name()) }

func (r ranged[T]) allowed() string {
	if r.orZero {
		return fmt.Sprintf("0, or %v to %v", r.min, r.max)
	}
	return fmt.Sprintf("%v to %v", r.min, r.max)
}

func (r ranged[T]) Set(s string) error {
	v, err := r.parse(strings.TrimSpace(s))
	if err != nil || (v < r.min || v > r.max) && (!r.orZero || v != 0) {
		return fmt.Errorf("the allowed range is %s", r.allowed())
	}
	*r.value = v
	return nil
}

// NewConfig has the defaults.
func NewConfig() *Config {
	c := &Config{cm: cep.DefaultConfig(), flags: pflag.NewFlagSet("agent", pflag.ContinueOnError),
		pool:    gsi.PoolConfig{Preallocated: 256, LowWater: 32, Increment: 256, Maximum: 1 << 16},
		maxPods: 1024, maxEndpoints: 1 << 21, podClients: 1024, podEvents: 1 << 16, podRate: 500_000,
		modeProbe: 400 * time.Millisecond, agentProbe: time.Second, evidenceRetention: 24 * time.Hour}
	c.responseTimeout, c.reqRetries, c.repRetries = int(c.cm.ResponseTimeout), int(c.cm.REQRetries), int(c.cm.REPRetries)
	var f *pflag.FlagSet
	number := func(v *int, name string, low, high int, help string) {
		r := ranged[int]{v, low, high, false, strconv.Atoi}
		f.Var(r, name, help+" ("+r.allowed()+")")
	}
	duration := func(v *time.Duration, name string, low, high time.Duration, orZero bool, help string) {
		r := ranged[time.Duration]{v, low, high, orZero, time.ParseDuration}
		f.Var(r, name, help+" ("+r.allowed()+")")
	}
	const ms = time.Millisecond

	f = c.addGroup("Common")
	f.StringVar(&c.policyFile, "policy", "", "a policy file, reloaded when it changes")
	f.StringVar(&c.auditLog, "audit-log", "",
		"a file, or - for standard output, with a JSON line for each connection opened, closed or denied, and for other flows")
	f.StringVar(&c.httpAddress, "http", "", "a TCP address for /metrics, /healthz and /readyz")
	f.StringVar(&c.metricsToken, "metrics-token-file", "",
		"a file with the bearer token that /metrics on that address needs for the series of single pods")
	duration(&c.peerTimeout, "peer-timeout", time.Second, time.Hour, true,
		"break connections to a peer that is silent this long; 0 is never")
	duration(&c.evidenceRetention, "evidence-retention", time.Minute, 30*24*time.Hour, true,
		"how long why, describe and flows outlive a pod or an agent; 0 stores nothing")
	number(&c.maxMemory, "max-memory", 0, 1<<20,
		"MiB that the node's pods may hold in the agent; 0 is 1,536, or more in step with max-endpoints")
	number(&c.cm.MaxEndpoints, "pod-endpoints", 1, 1<<24, "endpoints of one pod, and its librdmacm IDs")

	f = c.addGroup("Limits")
	number(&c.maxPods, "max-pods", 1, 1<<14, "pods on the node")
	number(&c.maxEndpoints, "max-endpoints", 16, 1<<24, "endpoints on the node")
	number(&c.cm.MaxBacklog, "max-backlog", 1, 1<<20, "unanswered requests on one listener")
	number(&c.cm.MaxListeners, "pod-listeners", 1, 1<<16, "listeners of one pod")
	number(&c.podClients, "pod-clients", 1, 1<<16, "client sockets of one pod")
	number(&c.podEvents, "pod-events", 64, 1<<24, "unread events and replies of one pod")
	number(&c.podRate, "pod-rate", 10, 100_000_000, "requests a second from one pod")
	number(&c.sharedPodRate, "shared-pod-rate", 0, 100_000_000,
		"the same, while another pod of the node has a client; 0 is no lower")

	f = c.addGroup("Reaching peers")
	f.StringVar(&c.wireMode, "wire-mode", "auto",
		"auto takes the standard CM class where the kernel has not; private never does")
	f.BoolVar(&c.kernelCM, "kernel-cm", true,
		"use the kernel's CM for multicast, and for peers without an agent where it has the standard class")
	f.BoolVar(&c.udpTunnels, "udp-tunnels", true,
		"on RoCE, send bursts of messages to other agents in plain UDP, where that gets through")
	duration(&c.agentProbe, "agent-probe", ms, 10*time.Second, false,
		"how long a first request waits for a peer that does not say if it has an agent")
	duration(&c.modeProbe, "mode-probe", 10*ms, 10*time.Second, false,
		"how long to look for an agent behind a kernel's reject")

	f = c.addGroup("Timers and retries")
	number(&c.responseTimeout, "response-timeout", 10, 22, "time to answer a message, as n in 4.096 µs × 2^n")
	number(&c.reqRetries, "req-retries", 0, 15, "retries of a REQ, DREQ or LAP")
	number(&c.repRetries, "rep-retries", 0, 15, "retries of a REP, if the peer's REQ allows as many")
	duration(&c.cm.RetryFloor, "retry-floor", ms, time.Minute, true,
		"the earliest retry on a guess; another agent is asked after an eighth of it; 0 retries only at the response timeout")
	number(&c.cm.Window, "window", 0, 1<<16,
		"unanswered REQs and DREQs towards one peer, less beyond four peers; 0 is no limit")
	duration(&c.cm.SIDRTimeout, "sidr-timeout", 10*ms, 10*time.Minute, false, "time for a SIDR query")
	duration(&c.cm.TurnaroundInitial, "turnaround-initial", ms, time.Minute, false,
		"the first guess at a consumer's time to answer")
	duration(&c.cm.TurnaroundMin, "turnaround-min", ms, time.Minute, false, "the least that the guess becomes")
	duration(&c.cm.TurnaroundMax, "turnaround-max", ms, time.Minute, false, "the most that the guess becomes")
	f.BoolVar(&c.cm.ReuseQP, "reuse-qp", false, "let a QP connect while it is in a connection or in time-wait")

	f = c.addGroup("Buffers and profiling")
	number(&c.pool.Preallocated, "pool-preallocated", 0, 1<<22, "outgoing datagrams made at start")
	number(&c.pool.LowWater, "pool-low-water", 0, 1<<22, "free datagrams below which the pool grows")
	number(&c.pool.Increment, "pool-increment", 1, 1<<22, "datagrams that the pool grows by")
	number(&c.pool.Maximum, "pool-maximum", 64, 1<<22, "the most datagrams that the pool holds")
	f.BoolVar(&c.pprof, "pprof", false, "serve /debug/pprof on the node socket")

	f = c.addGroup("Installation, which the chart sets")
	f.StringVar(&c.socket, "socket", nodeapi.DefaultSocket, "the node socket")
	f.StringVar(&c.stateDir, "state-dir", record.DefaultDir, "where the attachment records and the journals are")
	f.StringVar(&c.bpfDir, "bpf-dir", gatedir.DefaultRoot, "where the agent sees the node's "+gatedir.DefaultRoot+", in which the gate is pinned")
	f.BoolVar(&c.networkPolicy, "network-policy", false,
		"enforce the MultiNetworkPolicies that rdma-cm-plugin-controller sends; a pod is closed until it has")

	for _, group := range c.groups {
		c.flags.AddFlagSet(group.Flags)
	}
	return c
}

// memoryLimit is max-memory in bytes. Its default leaves a quarter of the chart's limit for
// the program itself, for garbage and for bursts.
func (c *Config) memoryLimit() int {
	const least, eachEndpoint = 1536 << 20, 768
	if c.maxMemory > 0 {
		return c.maxMemory << 20
	}
	return max(least, c.maxEndpoints*eachEndpoint)
}

func (c *Config) addGroup(title string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(title, pflag.ContinueOnError)
	flags.SortFlags = false
	c.groups = append(c.groups, Group{title, flags})
	return flags
}

// Groups has the settings by subject. The first are those that most operators need, and the last the chart's own.
func (c *Config) Groups() []Group { return c.groups }

// Flags has one flag for each setting.
func (c *Config) Flags() *pflag.FlagSet { return c.flags }

// LoadFile reads settings from a YAML or JSON file whose keys are the flags'
// names. A flag that was given wins over the file.
func (c *Config) LoadFile(path string) error {
	b, err := yamlfile.Read(path)
	var values map[string]json.RawMessage
	if err == nil && json.Unmarshal(b, &values) != nil {
		err = errors.New(`write one "name: value" on each line`)
	}
	if err != nil {
		return fmt.Errorf("settings file %s: %w", path, err)
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		flag, value := c.flags.Lookup(name), string(values[name])
		if flag == nil {
			return fmt.Errorf("%s: there is no setting %q; see rdma-cm-plugin agent --help", path, name)
		}
		// A key without a value is as good as none.
		if value == "null" {
			continue
		}
		var number float64
		if json.Unmarshal(values[name], &value) != nil && json.Unmarshal(values[name], &number) == nil {
			value = strconv.FormatFloat(number, 'f', -1, 64)
		}
		if !flag.Changed {
			if err := flag.Value.Set(value); err != nil {
				return fmt.Errorf("%s: %s is %q: %w", path, name, value, err)
			}
		}
	}
	return nil
}

// Validate checks the settings against each other.
func (c *Config) Validate() error {
	const maxSocketPath = 107
	switch {
	case c.wireMode != "auto" && c.wireMode != "private":
		return fmt.Errorf("wire-mode is %q: the allowed values are auto and private", c.wireMode)
	case c.socket == "" || len(c.socket) > maxSocketPath:
		return fmt.Errorf("socket must be a path of 1 to %d bytes", maxSocketPath)
	case c.stateDir == "":
		return errors.New("state-dir must be a path")
	case c.cm.TurnaroundInitial < c.cm.TurnaroundMin || c.cm.TurnaroundInitial > c.cm.TurnaroundMax:
		return fmt.Errorf("turnaround-initial is %v: the allowed range is turnaround-min (%v) to turnaround-max (%v)",
			c.cm.TurnaroundInitial, c.cm.TurnaroundMin, c.cm.TurnaroundMax)
	case max(c.pool.Preallocated, c.pool.LowWater) > c.pool.Maximum:
		return fmt.Errorf("pool-preallocated and pool-low-water: the allowed range is 0 to pool-maximum (%d)", c.pool.Maximum)
	}
	c.cm.ResponseTimeout, c.cm.REQRetries, c.cm.REPRetries = mad.Timeout(c.responseTimeout), uint8(c.reqRetries), uint8(c.repRetries)
	return nil
}
