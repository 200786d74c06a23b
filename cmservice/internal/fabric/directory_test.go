package fabric

import (
	"net/netip"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The simulation has the other kinds of message.
func TestRequestsInASharedPartition(t *testing.T) {
	var members []Member
	for _, ip := range []string{"192.0.2.1", "192.0.2.2"} {
		members = append(members, Member{&gsi.Link{Addresses: []gsi.Address{{IP: netip.MustParseAddr(ip)}}}, &IDSet{}})
	}
	members[1].IDs.Set(7, true)
	addressee := func(sender mad.CommID, to string) int {
		var d gsi.Datagram
		(&mad.REQ{LocalID: sender}).Encode(&d.MAD)
		address := netip.MustParseAddr(to)
		header := mad.IPHeader{Source: netip.AddrPortFrom(address, 1), Destination: address}
		copy(d.MAD.PrivateData(), header.Append(nil))
		found, _ := NewDirectory(members).Find(&d)
		return found.Member
	}
	Equal(t, "for the first pod's address", addressee(7, "192.0.2.1"), 0)
	Equal(t, "for the second pod's address", addressee(8, "192.0.2.2"), 1)
	Equal(t, "from the second pod to itself", addressee(7, "127.0.0.1"), 1)

	var d gsi.Datagram
	(&mad.Inquiry{ID: 9, To: netip.MustParseAddr("192.0.2.2")}).Encode(&d.MAD, 1)
	found, _ := NewDirectory(members).Find(&d)
	Equal(t, "an inquiry for the second pod", found.Member, 1)
}
