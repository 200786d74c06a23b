package kernelcm

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// QueryClasses asks the kernel's CM how it would mark RoCE traffic from an address.
// That covers default_roce_tos, VLAN priority maps and mqprio alike, and needs no configfs.
func QueryClasses(ns *netns.NS, from netip.Addr, ifIndex int) (classes qos.Classes, err error) {
	err = ns.Do(func() error {
		f, err := openFile()
		if err != nil {
			return err
		}
		defer f.close()
		// Nobody else has this file, so it can wait for its events.
		if err := unix.SetNonblock(int(f), false); err != nil {
			return err
		}
		path, err := f.routeToSelf(from, ifIndex, nil)
		if err != nil {
			return err
		}
		classes.Default = path.TrafficClass
		for group := range classes.Levels {
			class := qos.FirstClassOf(group)
			path, err = f.routeToSelf(from, ifIndex, &class)
			if err != nil {
				return err
			}
			classes.Levels[group] = path.SL
		}
		return nil
	})
	return classes, err
}

// routeToSelf sends no packet. Without a class, the device's default applies.
func (f file) routeToSelf(from netip.Addr, ifIndex int, class *uint8) (*ucmabi.UserPath, error) {
	id, err := f.create(1, mad.SpaceUDP, ucmabi.QPUD)
	if err != nil {
		return nil, err
	}
	defer f.destroy(id)
	if class != nil {
		if err := option(f, id, ucmabi.LevelID, ucmabi.OptionTOS, *class); err != nil {
			return nil, err
		}
	}
	if err := f.bind(id, netip.AddrPortFrom(from, 0), ifIndex); err != nil {
		return nil, err
	}
	self := netip.IPv6Unspecified()
	if from.Is4() {
		self = netip.IPv4Unspecified()
	}
	if err := f.resolve(id, netip.AddrPortFrom(self, 0), ifIndex); err != nil {
		return nil, err
	}
	if err := f.await(ucmabi.AddrResolved); err != nil {
		return nil, err
	}
	if err := send(f, ucmabi.ResolveRoute, ucmabi.Order{ID: id, Argument: resolveTimeoutMS}); err != nil {
		return nil, err
	}
	if err := f.await(ucmabi.RouteResolved); err != nil {
		return nil, err
	}
	queried, err := f.route(id)
	return &queried.Path, err
}

func (f file) await(kind ucmabi.Event) error {
	ev, err := f.nextEvent()
	if err == nil && ev.Kind != kind {
		return fmt.Errorf("event %d came in place of %d", ev.Kind, kind)
	}
	return err
}
