package ucma

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// loopback is a pod whose every route leads to itself. The lab compares this
// package's results with the kernel's; here it only has to survive.
type loopback struct {
	*Space
	devices []Device
	records journal.Records
	joining []GroupNumber
}

var le = binary.LittleEndian

const eventSize = 336

var own = netip.MustParseAddr("192.0.2.1")

func newLoopback() *loopback {
	random, addresses := rand.New(rand.NewPCG(1, 1)), []cep.Address{{GID: own.As16(), IP: own}}
	m := cep.New(cep.DefaultConfig(), random)
	_ = m.SetPort(cep.Port{ID: 1, PKey: mad.DefaultPKey, Ethernet: true, MTU: mad.MTU1024, Version: mad.VersionStandard, Addresses: addresses})
	l := &loopback{devices: []Device{{Port: 1, Ethernet: true, Addresses: addresses}}, records: journal.Records{journal.CMID: {}, journal.CMEvent: {}, journal.Group: {}}}
	l.Space = New(Config{MaxIDs: 16, MaxOwnEvents: 16}, m, &ports.Table{}, l, l, random)
	return l
}

func (l *loopback) Devices() Devices { return l.devices }

func (*loopback) IsLocal(ip netip.Addr) bool { return ip.IsLoopback() }

func (*loopback) Terms(*cm.Path) cep.Terms { return cep.Terms{} }

func (*loopback) HasRoom() bool { return true }

func (*loopback) StartExpecting(cep.Owner, mad.ServiceID) bool { return true }

func (*loopback) StopExpecting(mad.ServiceID) {}

func (*loopback) WouldConnect(*cep.Admission) bool { return true }

func (*loopback) Removed(cep.Owner, EventSerial) {}

func (*loopback) Pending(cep.Owner) {}

func (*loopback) Invalidate(cep.Owner) {}

func (*loopback) Leave(GroupNumber) {}

func (*loopback) Transfer(GroupNumber, cep.Owner) {}

func (*loopback) ServiceLevel(cep.PortID, netip.Addr, uint8) uint8 { return 0 }

func (l *loopback) Join(m *Membership) error {
	l.joining = append(l.joining, m.Number)
	return nil
}

func (*loopback) Resolve(_ resolver.Destination, _ time.Duration, done func(resolver.Route, error)) error {
	done(resolver.Route{Port: 1, Source: own, Path: cm.Path{LocalGID: own.As16(), RemoteGID: own.As16(), PKey: mad.DefaultPKey, MTU: mad.MTU1024}}, nil)
	return nil
}

func (l *loopback) Store(kind journal.Kind, n uint64, record []byte) {
	l.records[kind][n] = bytes.Clone(record)
	if record == nil {
		delete(l.records[kind], n)
	}
}

func (l *loopback) settle() {
	for _, number := range l.joining {
		l.Joined(number, &cm.Route{}, 1, nil)
	}
	l.joining = nil
	for ready := &l.cm.Ready; len(ready.Send)+len(ready.Events) > 0; {
		send, events := slices.Clone(ready.Send), slices.Clone(ready.Events)
		l.cm.Advance()
		for i := range events {
			l.Deliver(&events[i].Event)
		}
		for i := range send {
			l.cm.Receive(&send[i])
		}
	}
	l.EndTurn()
}

func written(cmd ucmabi.Command, size int, fields map[int]uint32) []byte {
	b := append(le.AppendUint16(le.AppendUint16(le.AppendUint32(nil, uint32(cmd)), uint16(size)), eventSize), make([]byte, size)...)
	for at, v := range fields {
		le.PutUint32(b[8+at:], v)
	}
	return append(le.AppendUint16(nil, uint16(len(b))), b...)
}

func (*loopback) FreePort(mad.ServiceID) {}

func FuzzCommands(f *testing.F) {
	const inet7, valid = unix.AF_INET | 7<<24, 1 << 24
	for _, space := range []uint32{uint32(mad.SpaceTCP), uint32(mad.SpaceUDP)} {
		create := written(ucmabi.CreateID, 24, map[int]uint32{0: 1, 16: space})
		f.Add(slices.Concat(create, create, written(ucmabi.BindIP, 40, map[int]uint32{8: inet7, 36: 1}), written(ucmabi.Listen, 8, map[int]uint32{0: 1}),
			written(ucmabi.ResolveIP, 64, map[int]uint32{28: inet7, 32: le.Uint32(own.AsSlice()), 56: 2}), written(ucmabi.ResolveRoute, 8, map[int]uint32{0: 2, 4: 1}),
			written(ucmabi.Connect, 288, map[int]uint32{0: 5, 268: valid, 272: 2}),
			written(ucmabi.Accept, 296, map[int]uint32{0: 1, 8: 6, 276: valid, 280: 3}), written(ucmabi.Accept, 296, map[int]uint32{280: 2}),
			written(ucmabi.QueryRoute, 16, map[int]uint32{8: 2}), written(ucmabi.MigrateID, 16, map[int]uint32{8: 2}), written(ucmabi.Disconnect, 4, map[int]uint32{0: 3})))
	}
	const group = 239 | 1<<24
	f.Add(slices.Concat(written(ucmabi.CreateID, 24, map[int]uint32{0: 1, 16: uint32(mad.SpaceUDP)}),
		written(ucmabi.BindIP, 40, map[int]uint32{8: inet7, 12: le.Uint32(own.AsSlice()), 36: 1}),
		bytes.Repeat(written(ucmabi.JoinMulticast, 152, map[int]uint32{8: 9, 16: 1, 20: 16, 24: inet7, 28: group}), 2),
		written(ucmabi.LeaveMulticast, 16, map[int]uint32{8: 1})))
	f.Fuzz(func(t *testing.T, stream []byte) {
		l := newLoopback()
		m, random := l.cm, l.rand
		var r Result
		for frame, rest, _ := podproto.Next(stream); frame != nil; frame, rest, _ = podproto.Next(rest) {
			// Two channels, for MIGRATE_ID to have a way to go. The seeds stay on the first.
			l.Execute(cep.Owner(1+len(frame)%2), 1, frame, &r)
			if r.MayReserve {
				l.Unreserve(l.Reserve(r.Subject, nil))
			}
			// A pod may queue any bind, with any port.
			if r.Errno != 0 && IsBind(frame) {
				l.ExecuteQueued(&Queued{Channel: 1, Written: frame, Port: 40_000}, &r)
			}
			l.settle()
			var g podqueue.Grant
			for event := range l.Waiting(1) {
				l.GrantWith(event, &g)
				if eventSize+len(g.Rules)+len(g.Answers) > podproto.MaxFrame-32 {
					t.Fatal("an event and its grant do not fit a frame")
				}
			}
			l.Taken(1, len(frame)%2)
		}
		// What was stored must come back, and closing the channels must free it all.
		l.EndTurn()
		before, live := l.describe(), l.Space
		l.Space = New(Config{MaxIDs: 16}, m, &ports.Table{}, l, l, random)
		if err := l.Restore(&l.records); err != nil {
			t.Fatal(err)
		}
		if after := l.describe(); after != before {
			t.Fatalf("the space was\n%s\nand came back as\n%s", before, after)
		}
		for _, l.Space = range []*Space{l.Space, live} {
			l.CloseChannel(1, 16)
			l.CloseChannel(2, 16)
			l.settle()
			left := l.ids.count() + len(l.groups.byNumber) + len(l.groups.ofID) + l.channels.events + len(l.channels.eventsOf) + len(l.channels.byOwner) + len(l.listeners) + len(l.binder.chosenPorts) + l.binder.ports.Footprint() + len(slices.DeleteFunc(l.ids.bySlot, func(n IDNumber) bool { return n == 0 }))
			stored := len(l.records[journal.Group]) + len(l.records[journal.CMID]) + len(l.records[journal.CMEvent])
			if left+stored+len(m.Owners()) > 0 {
				t.Fatalf("%d things are left, and %d records", left, stored)
			}
		}
	})
}

// describe has all that a restart must keep.
func (s *Space) describe() string {
	var b strings.Builder
	for _, number := range slices.Sorted(maps.Keys(s.ids.unpacked)) {
		i := *s.ids.unpacked[number]
		i.previous, i.next, i.hasAnswers = 0, 0, false
		fmt.Fprintf(&b, "%+v\n", i)
	}
	for _, owner := range s.Channels() {
		for place := s.channels.byOwner[owner].queue.Front(); place != nil; place = place.Next() {
			e := place.Value.(*event)
			fmt.Fprintf(&b, "channel %d, ID %d: %x\n", owner, e.about.number, ucmabi.Bytes(&e.EventResponse))
		}
	}
	fmt.Fprintln(&b, s.Memberships(), s.binder.ports.Footprint(), s.listeners)
	return b.String()
}
