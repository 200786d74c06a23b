package rdmadev

import (
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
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
