package pod

import (
	"net/netip"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestNeighbourOnASharedInfiniBandPortIsNotThePodItself(t *testing.T) {
	p, gid := newPod(), mad.GIDFromIP(netip.MustParseAddr("fe80::7"))
	p.Step(1, NewLabelPolicy{Judge: labelpolicy.NewJudge(&labelpolicy.Table{})})
	s := &scope{Attachment: record.Attachment{Pod: record.Pod{Name: "closed"}}, link: &gsi.Link{Addresses: []gsi.Address{{GID: gid, IP: ownIP}}}}
	OK(t, p.policies.judge(s, cep.Admission{Inbound: true, PeerGID: gid, PeerIP: ownIP}))
	Is(t, p.policies.judge(s, cep.Admission{Inbound: true, PeerGID: gid, PeerIP: otherIP}), cm.ErrDenied)
	Is(t, p.policies.judge(s, cep.Admission{Inbound: true, PeerGID: gid}), cm.ErrDenied)
}
