package labelpolicy

import (
	"net/netip"
	"os"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The controller's tests hold verdicts against a model of NetworkPolicy.

func requestFrom(peer string) *Request {
	return &Request{Pod: nodeapi.Identity{Namespace: "a", Pod: "storage", UID: "u"}, Interface: "net1", Inbound: true,
		Peer: netip.MustParseAddr(peer), ServiceID: mad.SpaceTCP.Service(4420)}
}

func TestStoredVersion1(t *testing.T) {
	judge := NewJudge(Must(Parse(Must(os.ReadFile("testdata/v1.json"))(t)))(t))
	for peer, allowed := range map[string]bool{"192.0.2.7": true, "192.0.2.6": false, "198.51.100.1": true, "198.51.100.200": false} {
		Equal(t, "the verdict on "+peer, judge.Decide(requestFrom(peer)).Allowed, allowed)
	}
	r := requestFrom("192.0.2.7")
	Equal(t, "the peer", judge.NamePeer(r.Pod, r.Interface, r.Peer), "a/trainer")
	r.Inbound = false
	Equal(t, "the way out", judge.Explain(r), "denied by MultiNetworkPolicy a/storage: no egress rule allows this peer on port 4420")
	for bad, want := range map[string]string{`{}`: "no version", `{"version": 2, "peers": 1}`: "newer release", `{"version": 1, "interfaces": [{"policies": [0]}]}`: "not in it"} {
		Fails(t, Err(Parse([]byte(bad))), want)
	}
}

func FuzzTable(f *testing.F) {
	f.Add(Must(os.ReadFile("testdata/v1.json"))(f))
	f.Fuzz(func(t *testing.T, b []byte) {
		table, err := Parse(b)
		if err != nil {
			return
		}
		judge, r := NewJudge(table), requestFrom("192.0.2.7")
		_, _ = judge.Explain(r), judge.NamePeer(r.Pod, r.Interface, r.Peer)
		if judge.Decide(r).Allowed && !judge.Knows(r.Pod, r.Interface) {
			t.Errorf("%q opens an interface that it does not have", b)
		}
	})
}
