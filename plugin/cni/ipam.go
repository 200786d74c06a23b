package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

var errNoIPAM = errors.New("ipam.type: no such plugin")

func (c *call) findIPAM() (string, error) {
	path, err := invoke.FindInPath(c.IPAM.Type, filepath.SplitList(c.args.Path))
	if err != nil {
		return "", fmt.Errorf("%w: %w", errNoIPAM, types.NewError(types.ErrInvalidNetworkConfig, err.Error(), ""))
	}
	return path, nil
}

// runIPAM asks in version 1.0.0 at most. For these verbs 1.1.0 is no different,
// and most IPAM plugins on nodes today refuse it.
func (c *call) runIPAM(ctx context.Context, command string, key record.Key) (result types.Result, err error) {
	path, err := c.findIPAM()
	if err != nil {
		return nil, err
	}
	conf := maps.Clone(c.raw)
	if c.CNIVersion == "1.1.0" {
		conf["cniVersion"] = json.RawMessage(`"1.0.0"`)
	}
	delete(conf, "prevResult")
	if v := c.raw["prevResult"]; v != nil && command == "CHECK" {
		conf["prevResult"] = bytes.Replace(v, []byte(`"1.1.0"`), []byte(`"1.0.0"`), 1)
	}
	stdin, _ := json.Marshal(conf)
	args := &invoke.Args{Command: command, ContainerID: key.ContainerID, IfName: key.IfName, NetNS: c.args.Netns, Path: c.args.Path, PluginArgsStr: c.args.Args}
	if command == "ADD" {
		result, err = invoke.ExecPluginWithResult(ctx, path, stdin, args, nil)
	} else {
		err = invoke.ExecPluginWithoutResult(ctx, path, stdin, args, nil)
	}
	if err != nil {
		return nil, fmt.Errorf("IPAM plugin %s: %w", c.IPAM.Type, err)
	}
	return result, nil
}

// forward passes GC or STATUS on to an IPAM plugin that has those verbs.
func (c *call) forward(ctx context.Context, command string) error {
	if c.IPAM.Type == "" {
		return nil
	}
	path, err := c.findIPAM()
	if err != nil {
		return err
	}
	info, err := invoke.GetVersionInfo(ctx, path, nil)
	if err != nil || !slices.Contains(info.SupportedVersions(), "1.1.0") {
		return err
	}
	stdin, _ := json.Marshal(c.raw)
	return invoke.ExecPluginWithoutResult(ctx, path, stdin, &invoke.Args{Command: command, Path: c.args.Path}, nil)
}

// address runs IPAM, if there is any, and adds the interface to the result. Other work may follow
// while the addresses are probed for; claim ends that, and must be called before ADD succeeds.
func (c *call) address(ctx context.Context, rec *record.Record, pod *netns.NS, result *current.Result) (claim func() error, err error) {
	lease := &current.Result{}
	if rec.IPAM {
		if err := c.confineToBlock(ctx); err != nil {
			return nil, err
		}
		raw, err := c.runIPAM(ctx, "ADD", rec.Key)
		if err == nil {
			lease, err = current.NewResultFromResult(raw)
		}
		if err != nil {
			return nil, err
		}
	}
	var link netlink.Link
	outcome := func() error { return nil }
	claim = func() error {
		if err := outcome(); err != nil {
			return err
		}
		return pod.Do(func() error {
			announceLease(link, lease)
			return nil
		})
	}
	return claim, pod.Do(func() (err error) {
		link, err = netlink.LinkByName(rec.IfName)
		if err == nil && c.probeAddresses {
			outcome, err = startProbe(link, lease)
		}
		if err != nil {
			return err
		}
		iface := &current.Interface{Name: rec.IfName, Mac: link.Attrs().HardwareAddr.String(), Mtu: link.Attrs().MTU, Sandbox: rec.Netns}
		if rec.VF != nil {
			iface.PciID = string(rec.VF.PCI)
		}
		for _, ip := range lease.IPs {
			ip.Interface = current.Int(len(result.Interfaces))
		}
		result.Interfaces, result.IPs = append(result.Interfaces, iface), append(result.IPs, lease.IPs...)
		result.Routes = append(result.Routes, lease.Routes...)
		if result.DNS.IsEmpty() {
			result.DNS = c.DNS
			if c.DNS.IsEmpty() {
				result.DNS = lease.DNS
			}
		}
		return configure(link, lease)
	})
}

// configure applies a lease. It skips the kernel's duplicate address detection, during whose
// second the address would have no GID.
func configure(link netlink.Link, lease *current.Result) error {
	name, gateways := link.Attrs().Name, map[bool]net.IP{}
	if slices.ContainsFunc(addressesOf(lease), netip.Addr.Is6) {
		if err := startIPv6(link); err != nil {
			return err
		}
	}
	for _, ip := range lease.IPs {
		v4 := ip.Address.IP.To4() != nil
		if gateways[v4] == nil {
			gateways[v4] = ip.Gateway
		}
		address := &netlink.Addr{IPNet: &ip.Address}
		if !v4 {
			address.Flags = unix.IFA_F_NODAD
		}
		if err := netlink.AddrAdd(link, address); err != nil {
			return fmt.Errorf("adding %s to %s: %w", &ip.Address, name, err)
		}
	}
	for _, r := range lease.Routes {
		route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: &r.Dst, Gw: r.GW, Priority: r.Priority, MTU: r.MTU, AdvMSS: r.AdvMSS}
		if r.GW == nil {
			route.Gw = gateways[r.Dst.IP.To4() != nil]
		}
		if r.Table != nil {
			route.Table = *r.Table
		}
		if r.Scope != nil {
			route.Scope = netlink.Scope(*r.Scope)
		}
		// Each of a pod's rails may have a route to the same place.
		if err := netlink.RouteAddEcmp(route); err != nil {
			return fmt.Errorf("adding the route to %s on %s: %w", &r.Dst, name, err)
		}
	}
	return nil
}
