package cni

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/netdump"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

func (c *call) check(ctx context.Context) error {
	result, err := c.previous()
	if err != nil {
		return err
	}
	keys, err := c.keys()
	for _, key := range keys {
		err = errors.Join(err, c.checkOne(ctx, key, result))
	}
	return err
}

func (c *call) checkOne(ctx context.Context, key record.Key, result *current.Result) error {
	rec, err := c.store.Read(key)
	if err != nil {
		return err
	} else if rec == nil || !rec.Served {
		return types.NewError(types.ErrUnknownContainer, "no ADD of "+key.IfName+" has completed for this container", "")
	}
	pod, err := rec.OpenNetns()
	if err != nil {
		return fmt.Errorf("the pod's namespace: %w", err)
	}
	defer pod.Close()
	if err := pod.Do(func() error { return checkInterface(key.IfName, result) }); err != nil {
		return err
	}
	if rec.IPAM {
		if _, err := c.runIPAM(ctx, "CHECK", key); err != nil {
			return err
		}
	}
	switch scope, err := c.agent.Attachment(ctx, key); {
	case err != nil:
		return err
	case scope.Problem != "":
		return fmt.Errorf("the agent cannot serve %s: %s", key.IfName, scope.Problem)
	case !c.hasPKey && (rec.OwnPKey || rec.PKey == c.GrantedPKey):
		// The interface or ib-kubernetes decides the partition.
	case scope.PKey.Partition() != c.pkey.Partition():
		return fmt.Errorf("%s is in partition %v, and the config says %v", key.IfName, scope.PKey, c.pkey)
	}
	return nil
}

func checkInterface(name string, result *current.Result) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("%s in the pod: %w", name, err)
	}
	addresses, err := netdump.Addresses(link)
	if err != nil {
		return err
	}
	for i, want := range result.Interfaces {
		if want.Name != name || want.Sandbox == "" {
			continue
		}
		if have := link.Attrs().HardwareAddr.String(); want.Mac != "" && want.Mac != have {
			return fmt.Errorf("%s has the MAC %s, and was given %s", name, have, want.Mac)
		}
		for _, ip := range result.IPs {
			if ip.Interface != nil && *ip.Interface == i &&
				!slices.ContainsFunc(addresses, func(a netlink.Addr) bool { return a.IPNet.String() == ip.Address.String() }) {
				return fmt.Errorf("%s has lost its address %s", name, &ip.Address)
			}
		}
	}
	return nil
}
