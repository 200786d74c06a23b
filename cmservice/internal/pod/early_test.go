package pod

import (
	"encoding/binary"
	"net/netip"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var ownIP, otherIP, peerIP = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("192.0.2.9")

// server is a pod with two addresses, and a librdmacm program in it.
type server struct {
	*Pod
	t    *testing.T
	port cep.PortID
	seq  uint32
}

func newServer(t *testing.T) *server {
	at := &record.Attachment{Key: record.Key{ContainerID: "c", IfName: "net1"}, PKey: mad.DefaultPKey}
	s := &server{Pod: newPod(), t: t, port: PortOf(at.Key)}
	link := &gsi.Link{Spec: gsi.Spec{IfName: "net1", PKey: at.PKey}, Transport: gsi.UDP, Ethernet: true, Up: true, MTU: mad.MTU1024, Granted: at.PKey,
		Addresses: []gsi.Address{{GID: mad.GIDFromIP(ownIP), IP: ownIP}, {GID: mad.GIDFromIP(otherIP), IP: otherIP}}}
	s.Step(1, Attach{Attachment: at})
	s.Step(1, Surveyed{Port: s.port, Survey: fabric.Survey{Link: link}})
	s.Step(1, PortsOpened{Port: s.port, Standard: true})
	s.Step(1, Connected{Conn: 1})
	s.Step(1, Offered{Conn: 1, Shared: &podqueue.Shared{Memory: &podqueue.Memory{}}})
	w, start := podproto.Begin(nil)
	(&podproto.Hello{Version: podproto.Version, Dialect: podproto.Queued, Token: 1}).Walk(&w)
	s.send(podproto.End(&w, start))
	s.call(podproto.OpenChannel, nil)
	return s
}

// send returns the answer.
func (s *server) send(frame []byte) (answer []byte) {
	s.Step(s.turn.now, &Received{Conn: 1, Bytes: frame})
	s.Write(1, func(_ ConnID, b []byte) int {
		answer = append(answer, b...)
		return len(b)
	})
	return answer
}

// run returns the response of a command, which must succeed.
func (s *server) run(written []byte) []byte { return s.call(podproto.Run, written) }

func (s *server) call(kind podproto.CallKind, written []byte) []byte {
	const errnoAt, responseAt = 2, 5
	s.seq++
	w, start := podproto.Begin(nil)
	(&podproto.Call{Kind: kind, Seq: s.seq, Channel: 2}).Walk(&w)
	w.Array(written)
	reply := s.send(podproto.End(&w, start))
	Equal(s.t, "errno", reply[errnoAt], 0)
	return reply[responseAt:]
}

// bind returns a new ID, and the port that it has got.
func (s *server) bind(ip netip.Addr, port uint16) (uint32, uint16) {
	const sourcePortAt = 138 // in struct rdma_ucm_query_route_resp
	id := binary.LittleEndian.Uint32(s.run(CreateID()))
	s.run(BindID(id, netip.AddrPortFrom(ip, port)))
	route := s.run(Command(uint32(ucmabi.QueryRoute), 16, 512, map[int]uint32{8: id}))
	return id, binary.BigEndian.Uint16(route[sourcePortAt:])
}

func (s *server) listen(id uint32) {
	s.run(Command(uint32(ucmabi.Listen), 8, 0, map[int]uint32{0: id}))
}

func (s *server) takeRequest(port uint16) {
	from, to := mad.GIDFromIP(peerIP), mad.GIDFromIP(ownIP)
	req := &mad.REQ{LocalID: 1, ServiceID: mad.SpaceTCP.Service(port), QPN: 2, PKey: mad.DefaultPKey, MTU: mad.MTU1024,
		LocalResponseTimeout: 20, RemoteResponseTimeout: 20, Primary: mad.PathInfo{LocalGID: from, RemoteGID: to}}
	copy(req.PrivateData[:], mad.IPHeader{Source: netip.AddrPortFrom(peerIP, 9), Destination: ownIP}.Append(nil))
	in := &Arrived{Port: s.port, Datagram: gsi.Datagram{LocalGID: to, RemoteGID: from, Global: true}}
	req.Encode(&in.MAD)
	in.MAD.Stamp(mad.VersionStandard, 1, 0)
	s.Step(s.turn.now, in)
}

// outcome says what has become of the request after some time.
func (s *server) outcome(after time.Duration) string {
	s.Step(s.turn.now+cep.Time(after), Tick{})
	defer s.Advance()
	for _, sent := range s.Ready().Packets {
		if sent.MAD.Attr() == mad.AttrREJ {
			return "refused"
		}
	}
	if _, events := s.ids.Usage(); events > 0 {
		return "reported"
	}
	return "held"
}

func TestEarlyRequests(t *testing.T) {
	chosen := func(s *server) (uint32, uint16) { return s.bind(ownIP, 0) }
	closed := func(s *server) (uint32, uint16) {
		first, _ := s.bind(ownIP, 7)
		s.listen(first)
		s.run(DestroyID(first))
		return s.bind(ownIP, 7)
	}
	for name, prepare := range map[string]func(*server) (uint32, uint16){"a chosen port": chosen, "a closed port": closed} {
		for want, then := range map[string]func(*server, uint32){
			"reported": (*server).listen,
			"refused":  func(s *server, _ uint32) { s.Step(s.turn.now+cep.Time(bridge.ListenGrace), Tick{}) },
		} {
			t.Run(name+" is "+want, func(t *testing.T) {
				s := newServer(t)
				id, port := prepare(s)
				s.takeRequest(port)
				Equal(t, "at first", s.outcome(bridge.ListenGrace/2), "held")
				then(s, id)
				Equal(t, "in the end", s.outcome(0), want)
			})
		}
	}
}

func TestOtherRequestsAreNotHeld(t *testing.T) {
	t.Run("for a port that the program chose", func(t *testing.T) {
		s := newServer(t)
		s.bind(ownIP, 7)
		s.takeRequest(7)
		Equal(t, "the request", s.outcome(0), "refused")
	})
	t.Run("for a port that was given back", func(t *testing.T) {
		s := newServer(t)
		id, port := s.bind(ownIP, 0)
		s.run(DestroyID(id))
		s.takeRequest(port)
		Equal(t, "the request", s.outcome(0), "refused")
	})
	t.Run("for a listener whose fellow on another address has closed", func(t *testing.T) {
		s := newServer(t)
		staying, _ := s.bind(ownIP, 7)
		leaving, _ := s.bind(otherIP, 7)
		s.listen(staying)
		s.listen(leaving)
		s.run(DestroyID(leaving))
		s.takeRequest(7)
		Equal(t, "the request", s.outcome(0), "reported")
	})
}
