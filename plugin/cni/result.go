package cni

import (
	"cmp"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types020 "github.com/containernetworking/cni/pkg/types/020"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// resultVersion is the config's. One that names none is of the first.
func (c *call) resultVersion() string { return cmp.Or(c.CNIVersion, "0.1.0") }

// resultsLackInterfaces reports a version before 0.3.0, whose results have only addresses.
func (c *call) resultsLackInterfaces() bool {
	return c.resultVersion() == "0.1.0" || c.resultVersion() == "0.2.0"
}

// previous is the result of the plugins before this one, or an empty one.
func (c *call) previous() (*current.Result, error) {
	if c.RawPrevResult == nil {
		return &current.Result{CNIVersion: current.ImplementedSpecVersion}, nil
	}
	conf := c.PluginConf
	conf.CNIVersion = c.resultVersion()
	var result *current.Result
	err := version.ParsePrevResult(&conf)
	if err == nil {
		result, err = current.NewResultFromResult(conf.PrevResult)
	}
	if err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "prevResult: "+err.Error(), "")
	}
	return result, nil
}

// isChained reports whether an earlier plugin has given the pod the interface.
func (c *call) isChained(pod *netns.NS, previous *current.Result) bool {
	if c.RawPrevResult != nil && c.resultsLackInterfaces() {
		return pod.Do(func() error { _, err := netlink.LinkByName(c.args.IfName); return err }) == nil
	}
	return slices.ContainsFunc(previous.Interfaces, func(i *current.Interface) bool { return i.Name == c.args.IfName && i.Sandbox != "" })
}

func (c *call) print(result *current.Result) error {
	// The library refuses to convert a result that has no address.
	if c.resultsLackInterfaces() && len(result.IPs) == 0 {
		return (&types020.Result{CNIVersion: c.resultVersion(), DNS: result.DNS}).Print()
	}
	return types.PrintResult(result, c.resultVersion())
}
