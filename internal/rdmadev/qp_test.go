package rdmadev

import (
	"fmt"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// exampleReply is laid out as the kernel's fill_res_qp_entry does it: a program's QP, and the kernel's QP 1.
func exampleReply() []byte {
	const entry = 20
	table := nl.NewRtAttr(attrQPs|unix.NLA_F_NESTED, nil)
	user := table.AddRtAttr(entry, nil)
	user.AddRtAttr(attrPortIndex, nl.Uint32Attr(1))
	user.AddRtAttr(attrLocalQPN, nl.Uint32Attr(17))
	user.AddRtAttr(attrDomain, nl.Uint32Attr(0))
	user.AddRtAttr(attrThread, nl.Uint32Attr(4242))
	user.AddRtAttr(attrRemoteQPN, nl.Uint32Attr(18))
	user.AddRtAttr(attrType, []byte{2})
	user.AddRtAttr(attrState, []byte{3})
	kernel := table.AddRtAttr(entry, nil)
	kernel.AddRtAttr(attrLocalQPN, nl.Uint32Attr(1))
	kernel.AddRtAttr(attrKernelName, nl.ZeroTerminated("ib_core"))
	return append(indexAttr(7).Serialize(), table.Serialize()...)
}

func parseQPs(reply []byte) (all []QP) {
	eachResource(reply, attrQPs, func(entry attributes) { all = append(all, parseQP(entry)) })
	return all
}

func TestOnlyProgramsQPsAreListed(t *testing.T) {
	want := []QP{{Number: 17, Remote: 18, Port: 1, Type: 2, State: 3, Thread: 4242, HasDomain: true}}
	if got := parseQPs(exampleReply()); !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func FuzzQPs(f *testing.F) {
	f.Add(exampleReply())
	f.Fuzz(func(t *testing.T, reply []byte) {
		if n := len(parseQPs(reply)); n*unix.SizeofNlAttr > len(reply) {
			t.Errorf("%d bytes gave %d QPs", len(reply), n)
		}
	})
}

func exampleIDs() []byte {
	const entry = 31
	table := nl.NewRtAttr(attrCMIDs|unix.NLA_F_NESTED, nil)
	add := func(module string, qpn uint32, local, remote byte) {
		id := table.AddRtAttr(entry, nil)
		if module != "" {
			id.AddRtAttr(attrKernelName, nl.ZeroTerminated(module))
		}
		id.AddRtAttr(attrLocalQPN, nl.Uint32Attr(qpn))
		id.AddRtAttr(attrPortSpace, nl.Uint32Attr(uint32(mad.SpaceTCP)))
		id.AddRtAttr(attrSource, []byte{unix.AF_INET, 0, 0, local, 192, 0, 2, 1})
		id.AddRtAttr(attrDestination, []byte{unix.AF_INET, 0, 0, remote, 192, 0, 2, 2})
	}
	add("rpcrdma", 17, 200, 49)
	add("nvmet_rdma", 0, 20, 0)
	add("nvmet_rdma", 18, 20, 201)
	add("", 19, 202, 7)
	return table.Serialize()
}

func TestOnlyTheKernelsConnectionsAreItsClients(t *testing.T) {
	var got []string
	for _, c := range connectionsAmong(parseKernelIDs(exampleIDs())) {
		got = append(got, fmt.Sprint(c.Module, " ", c.IsInbound, " ", c.Remote, " ", c.Service()))
	}
	if want := []string{"rpcrdma false 192.0.2.2:49 port 49", "nvmet_rdma true 192.0.2.2:201 port 20"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func FuzzKernelIDs(f *testing.F) {
	f.Add(exampleIDs())
	f.Fuzz(func(t *testing.T, reply []byte) {
		for _, c := range connectionsAmong(parseKernelIDs(reply)) {
			if !c.Remote.IsValid() {
				t.Errorf("a connection has no peer: %+v", c)
			}
		}
	})
}
