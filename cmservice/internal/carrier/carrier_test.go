package carrier

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var ownIP, peerIP = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")

const firstWait, refusalWait = 100 * time.Millisecond, 400 * time.Millisecond

// The ports that a node can have.
var (
	stock      = Port{}
	standard   = Port{Standard: true}
	agentsOnly = Port{NoKernel: errors.New("there is none")}
)

// dialler is a carrier and its cep.Manager, with one port and one client.
type dialler struct {
	*Carrier
	t    *testing.T
	path cm.Path
	// request is the last REQ that has left.
	request  mad.MAD
	expected bool
}

func newDialler(t *testing.T, port Port) *dialler {
	own := mad.GIDFromIP(ownIP)
	d := &dialler{t: t, path: cm.Path{LocalGID: own, RemoteGID: mad.GIDFromIP(peerIP), PKey: mad.DefaultPKey, MTU: mad.MTU1024, HopLimit: 64}}
	random := rand.NewPCG(1, 1)
	d.Carrier = New(Config{Discovery: discovery.Config{FirstWait: firstWait, RefusalWait: refusalWait}, Rand: random,
		ExpectsListener: func(mad.ServiceID) bool { return d.expected }, Store: func(journal.Kind, uint64, []byte) {}},
		cep.New(cep.DefaultConfig(), random))
	port.ID, port.Open = 1, true
	port.Link = &gsi.Link{Transport: gsi.Umad, Ethernet: true, Granted: mad.DefaultPKey, Addresses: []gsi.Address{{GID: own, IP: ownIP}}}
	harness.OK(t, d.cm.SetPort(cep.Port{ID: 1, PKey: mad.DefaultPKey, Ethernet: true, MTU: mad.MTU1024, Version: port.FirstVersion(),
		Addresses: []cep.Address{{GID: own, IP: ownIP}}}))
	d.SetPort(port)
	d.PortOpened(1)
	d.AddClient(1, Client{Keeper: 1, PID: 1})
	d.after(time.Second)
	return d
}

// turn sums up all that has come out: a message as its name and wire mode, an Op, and an event in brackets.
func (d *dialler) turn() string {
	var out []string
	for more := true; more; {
		more = d.Dispatch()
	}
	for _, sent := range d.Ready.Send {
		name := "probe"
		if attr := sent.MAD.Attr(); attr == mad.AttrREQ {
			name, d.request = "REQ", sent.MAD
		} else if attr == mad.AttrREJ {
			name = "REJ"
		} else if gsi.IsQuestion(&sent.MAD) {
			name = "probe's question"
		}
		out = append(out, fmt.Sprintf("%s %#x", name, uint8(sent.MAD.Version())))
	}
	for _, slot := range d.cm.Changed() {
		d.Follow(slot)
	}
	for _, op := range d.TakeOps() {
		out = append(out, map[kernelcm.OpKind]string{kernelcm.OpDial: "kernel dials", kernelcm.OpListen: "kernel listens"}[op.Kind])
	}
	for _, ev := range d.cm.Ready.Events {
		out = append(out, "<"+ev.Kind.String()+">")
	}
	d.Advance()
	d.cm.Advance()
	d.EndTurn()
	return strings.Join(out, ", ")
}

// after fires each timer on the way, and leaves out the probes.
func (d *dialler) after(wait time.Duration) string {
	var out []string
	for end := d.now + cep.Time(wait); d.now < end; {
		now := min(end, d.Deadline(), d.cm.Deadline())
		d.cm.SetTime(now)
		d.SetTime(now)
		d.cm.Expire(100)
		d.Expire()
		for part := range strings.SplitSeq(d.turn(), ", ") {
			if part != "" && !strings.HasPrefix(part, "probe") {
				out = append(out, part)
			}
		}
	}
	return strings.Join(out, ", ")
}

func (d *dialler) dial() string {
	header := mad.IPHeader{Source: netip.AddrPortFrom(ownIP, 9), Destination: peerIP}
	r := cm.Request{ServiceID: mad.SpaceTCP.Service(7), Path: d.path, Offer: cm.Offer{PrivateData: header.Append(nil)}}
	harness.OK(d.t, d.cm.Connect(harness.Must(d.cm.Create(1, cm.Options{}))(d.t), r, d.Terms(&d.path)))
	return d.turn()
}

func (d *dialler) receive(message mad.Message, v mad.Version) string {
	in := cep.Datagram{Port: 1, Path: d.path}
	message.Encode(&in.MAD)
	in.MAD.Stamp(v, d.request.Header().TID, 0)
	d.Receive(&in)
	return d.turn()
}

// Any message in the private class version shows an agent.
func (d *dialler) agentSpeaks() string { return d.receive(&mad.RTU{}, mad.VersionPrivate) }

func (d *dialler) kernelRefuses() string {
	id, _ := d.request.IDs()
	return d.receive(&mad.REJ{IDPair: mad.IDPair{RemoteID: id}, Reason: mad.RejectInvalidServiceID}, mad.VersionStandard)
}

func TestAPeerWithAnAgentIsAskedThere(t *testing.T) {
	for _, port := range []Port{stock, standard} {
		d := newDialler(t, port)
		harness.Equal(t, "the first dial", d.dial(), "probe 0x7f, probe's question 0x7f")
		harness.Equal(t, "after the answer", d.agentSpeaks(), "REQ 0x7f")
		harness.Equal(t, "the second dial", d.dial(), "REQ 0x7f")
	}
}

func TestAPeerWithoutAnAgentIsAskedTheOtherWay(t *testing.T) {
	for want, port := range map[string]Port{"kernel dials": stock, "REQ 0x2": standard} {
		d := newDialler(t, port)
		d.dial()
		harness.Equal(t, "just before the search ends", d.after(firstWait-1), "")
		harness.Equal(t, "when it has", d.after(1), want)
		harness.Equal(t, "the second dial", d.dial(), want)
	}
	harness.Equal(t, "where there is no other way", newDialler(t, agentsOnly).dial(), "REQ 0x7f")
}

func (d *dialler) portDenies() {
	d.ReceiveDenial(&cep.Datagram{Port: 1, Path: d.path})
}

func TestADenialShortensTheSearch(t *testing.T) {
	const deniedWait = 30 * time.Millisecond
	dialsKernel := func(d *dialler, wait time.Duration) bool { return strings.Contains(d.after(wait), "kernel dials") }
	d := newDialler(t, stock)
	d.dial()
	d.portDenies()
	harness.Equal(t, "whether the kernel dials while a released agent may answer", dialsKernel(d, deniedWait-1), false)
	harness.Equal(t, "whether it then does", dialsKernel(d, 1), true)

	d = newDialler(t, stock)
	d.agentSpeaks()
	d.after(time.Minute)
	harness.Equal(t, "a dial to an agent that was there", d.dial(), "probe 0x7f")
	d.portDenies()
	harness.Equal(t, "whether the kernel dials while that restarts", dialsKernel(d, 2*deniedWait), false)
}

func TestARequestThatHasLeftForAnAgentStaysThere(t *testing.T) {
	d := newDialler(t, stock)
	d.agentSpeaks()
	harness.Equal(t, "the dial", d.dial(), "REQ 0x7f")
	harness.Equal(t, "what follows in silence", strings.ReplaceAll(d.after(5*time.Minute), "REQ 0x7f, ", ""), "REJ 0x7f, <timed out>")
}

func TestAKernelsRefusalWaitsForItsAgent(t *testing.T) {
	refused := func() *dialler {
		d := newDialler(t, standard)
		d.dial()
		d.after(firstWait)
		harness.Equal(t, "at the refusal", d.kernelRefuses(), "probe 0x7f")
		// A retry is due meanwhile. It could reach a new listener there, which the agent would then be asked for too.
		harness.Equal(t, "while it is held", d.after(refusalWait-1), "")
		return d
	}
	harness.Equal(t, "if an agent answers", refused().agentSpeaks(), "REQ 0x7f")
	harness.Equal(t, "if none does", refused().after(1), "<rejected>")
}

func TestARequestWaitsForAnExpectedListener(t *testing.T) {
	held := func() *dialler {
		d := newDialler(t, agentsOnly)
		d.expected = true
		req := &mad.REQ{LocalID: 1, ServiceID: 7, QPN: 2, PKey: mad.DefaultPKey, MTU: mad.MTU1024, LocalResponseTimeout: 20,
			RemoteResponseTimeout: 20, Primary: mad.PathInfo{LocalGID: d.path.RemoteGID, RemoteGID: d.path.LocalGID}}
		harness.Equal(t, "at first", d.receive(req, mad.VersionPrivate), "")
		return d
	}
	harness.Equal(t, "if none comes", held().after(time.Second), "REJ 0x7f")
	d := held()
	harness.OK(t, d.cm.Listen(harness.Must(d.cm.Create(1, cm.Options{}))(t), cm.Listening{ServiceID: 7}))
	d.expected = false
	d.ReviewEarly()
	harness.Equal(t, "if one comes", d.turn(), "<request>")
}

func TestAListenerIsReadyOnceTheKernelListens(t *testing.T) {
	d, service := newDialler(t, stock), mad.SpaceTCP.Service(7)
	harness.OK(t, d.cm.Listen(harness.Must(d.cm.Create(1, cm.Options{}))(t), cm.Listening{ServiceID: service}))
	d.FollowAll()
	harness.Equal(t, "whether its program waits", d.IsStarting(1), true)
	d.TakeReport(&kernelcm.Report{Kind: kernelcm.Created, Key: d.TakeOps()[0].Key})
	harness.Equal(t, "who is told", d.Ready.Listening, []cep.Owner{1})
	harness.Equal(t, "whether the kernel hears", d.KernelHears(1, service, false), true)
}

func TestAPartitionGivesUpOnAKernelWithinASecond(t *testing.T) {
	for name, c := range map[string]struct{ denies, hasAgent, isPod, givesUp bool }{
		"a kernel":                    {denies: true, givesUp: true},
		"a silent peer":               {},
		"an agent of 0.2.0":           {denies: true, hasAgent: true},
		"a pod whose agent is absent": {denies: true, isPod: true},
	} {
		d := newDialler(t, stock)
		d.path.PKey, d.cfg.IsPod = 0x8001, func(cep.PortID, mad.GID) bool { return c.isPod }
		harness.OK(t, d.cm.SetPort(cep.Port{ID: 1, PKey: 0x8001, Ethernet: true, MTU: mad.MTU1024, Version: mad.VersionPrivate,
			Addresses: []cep.Address{{GID: d.path.LocalGID, IP: ownIP}}}))
		harness.Contains(t, d.dial(), "REQ 0x7f")
		if c.denies {
			d.ReceiveDenial(&cep.Datagram{Port: 1, Path: d.path})
		}
		if c.hasAgent {
			d.agentSpeaks()
		}
		harness.Equal(t, "whether it gives up on "+name, strings.Contains(d.after(time.Second-1), "<"+cm.EventTimedOut.String()+">"), c.givesUp)
	}
}
