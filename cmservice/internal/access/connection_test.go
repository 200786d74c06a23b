package access

import (
	"net/netip"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var ownIP, otherIP = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")

func TestNeighbourOnASharedInfiniBandPortIsNotThePodItself(t *testing.T) {
	gid := mad.GIDFromIP(netip.MustParseAddr("fe80::7"))
	r := Rules{Labels: labelpolicy.NewJudge(&labelpolicy.Table{}), Link: &gsi.Link{Addresses: []gsi.Address{{GID: gid, IP: ownIP}}}}
	OK(t, r.Judge(cep.Admission{Inbound: true, PeerGID: gid, PeerIP: ownIP}))
	Is(t, r.Judge(cep.Admission{Inbound: true, PeerGID: gid, PeerIP: otherIP}), cm.ErrDenied)
	Is(t, r.Judge(cep.Admission{Inbound: true, PeerGID: gid}), cm.ErrDenied)
}
