package cmservice

import (
	"encoding"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rails"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// filter is a request's query, within what its socket may see.
type filter struct {
	only           *pod
	pod, namespace string
	pkey           mad.PKey
	state          *cm.State
	peer           policy.Peers
}

func parseFilter(r *http.Request) (*filter, error) {
	q := r.URL.Query()
	f := &filter{pod: q.Get("pod"), namespace: q.Get("namespace")}
	f.only, _ = r.Context().Value(podKey{}).(*pod)
	var state cm.State
	if q.Get("state") != "" {
		f.state = &state
	}
	for name, into := range map[string]encoding.TextUnmarshaler{"pkey": &f.pkey, "state": &state, "peer": &f.peer} {
		if v := q.Get(name); v != "" {
			if err := into.UnmarshalText([]byte(v)); err != nil {
				return nil, failure(http.StatusBadRequest, "%s: %v", name, err)
			}
		}
	}
	return f, nil
}

func (f *filter) hasPod(p *pod) bool {
	id := p.identity
	return (f.only == nil || f.only == p) && (f.namespace == "" || f.namespace == id.Namespace) &&
		(f.pod == "" || f.pod == id.Pod || f.pod == id.String()) && len(p.scopes) > 0
}

func (f *filter) hasPKey(pkey mad.PKey) bool {
	return f.pkey == 0 || f.pkey.Partition() == pkey.Partition()
}

func (f *filter) hasConn(i *cm.Info) bool {
	return i.LocalID != 0 && f.hasPKey(i.Primary.PKey) && (f.state == nil || *f.state == i.State) &&
		(!f.peer.IsValid() || f.peer.Contains(i.Primary.RemoteGID.IP()) || f.peer.Contains(i.Remote.Addr()))
}

func (a *agent) podsIn(f *filter) []*pod {
	return slices.DeleteFunc(slices.Clone(a.pods), func(p *pod) bool {
		return !f.hasPod(p) || !slices.ContainsFunc(p.scopes, func(s *scope) bool { return f.hasPKey(s.PKey) })
	})
}

func (a *agent) inspectionRoutes(mux *http.ServeMux) {
	mux.Handle("GET /v1/pods", answer(a.podsWithRails))
	mux.Handle("GET /v1/listeners", onLoop(a, a.listListeners))
	mux.Handle("GET /v1/why", onLoop(a, a.listFailures))
	mux.Handle("GET /v1/stats", onLoop(a, a.listStats))
	mux.Handle("DELETE /v1/stats", onLoop(a, a.listStats))
	mux.Handle("GET /v1/conns/{id}", onLoop(a, a.describe))
	mux.Handle("DELETE /v1/conns/{id}", onLoop(a, a.describe))
	mux.HandleFunc("GET /v1/conns", a.streamConns)
	mux.HandleFunc("GET /v1/capture", a.streamCapture)
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		writeError(w, failure(http.StatusNotFound, "this socket has no route %q", r.Method+" "+r.URL.Path))
	})
}

func (s *scope) view() nodeapi.Scope {
	v := nodeapi.Scope{Interface: s.IfName, Network: s.Network, DeviceID: s.DeviceID, RDMADevice: s.deviceName(),
		PKey: s.PKey, Problem: s.problem, Fallback: s.fallback(), Addresses: []nodeapi.Address{}}
	if l := s.link; l != nil {
		v.Transport, v.WireMode, v.PKey, v.PKeyIndex, v.LID, v.Up = string(l.Transport), s.wireMode(), l.Granted, l.PKeyIndex, l.LID, l.Up
		v.OtherPeers = s.reach()
		if s.noKernel != nil {
			v.NoKernelCM = s.noKernel.Error()
		}
		for _, a := range l.Addresses {
			v.Addresses = append(v.Addresses, nodeapi.Address{IP: a.IP, GID: a.GID, GIDIndex: a.Index, VLAN: l.VLANs[a.IP].IfName})
		}
	}
	return v
}

type podView struct {
	nodeapi.Pod
	ns *netns.NS
}

func (a *agent) listPods(_ *http.Request, f *filter) (all []podView, _ error) {
	for _, p := range a.podsIn(f) {
		usage := p.cm.Usage()
		v := nodeapi.Pod{Identity: p.identity, Endpoints: usage.Endpoints, Listeners: usage.Listeners, Clients: len(p.sessions)}
		for _, s := range p.scopes {
			v.Scopes = append(v.Scopes, s.view())
		}
		for _, m := range p.ids.Memberships() {
			v.Groups = append(v.Groups, m.Group)
		}
		all = append(all, podView{v, p.ns})
	}
	return all, nil
}

// podsWithRails adds what only the pods' own settings show, which must not be read on the loop.
func (a *agent) podsWithRails(r *http.Request) ([]nodeapi.Pod, error) {
	views, err := callOnLoop(a, r, a.listPods)
	all := []nodeapi.Pod{}
	for _, v := range views {
		if len(v.Scopes) > 1 {
			problems := rails.Diagnose(v.ns)
			for i := range v.Scopes {
				v.Scopes[i].RailProblems = problems[v.Scopes[i].Interface]
			}
		}
		all = append(all, v.Pod)
	}
	return all, err
}

func (a *agent) listListeners(_ *http.Request, f *filter) ([]nodeapi.Listener, error) {
	all := []nodeapi.Listener{}
	for _, p := range a.podsIn(f) {
		for _, l := range p.cm.Listeners() {
			v := nodeapi.Listener{Identity: p.identity, State: cm.Listen, ServiceID: l.ServiceID, Service: l.ServiceID.String(),
				Address: "*", Backlog: l.Backlog, Pending: l.Pending, Process: p.processOf(l.Owner), CMs: []nodeapi.CM{nodeapi.CEP}}
			if p.kernel.bridge.Hears(l.ServiceID) {
				v.CMs = append(v.CMs, nodeapi.Kernel)
			}
			if l.Datagram {
				v.State = cm.Registered
			}
			if l.LocalIP.IsValid() {
				v.Address = l.LocalIP.String()
			} else if !l.LocalGID.IsZero() {
				v.Address = l.LocalGID.String()
			}
			if f.state == nil || *f.state == v.State {
				all = append(all, v)
			}
		}
	}
	return all, nil
}

func (a *agent) listFailures(_ *http.Request, f *filter) ([]nodeapi.Failure, error) {
	all := []nodeapi.Failure{}
	for _, p := range a.podsIn(f) {
		for i := range p.history.failed.entries {
			v := p.failureOf(&p.history.failed.entries[i])
			peer, err := netip.ParseAddr(v.Peer)
			if withPort, _ := netip.ParseAddrPort(v.Peer); err != nil {
				peer = withPort.Addr()
			}
			if !f.peer.IsValid() || f.peer.Contains(peer) {
				all = append(all, v)
			}
		}
	}
	slices.SortStableFunc(all, func(x, y nodeapi.Failure) int { return x.Time.Compare(y.Time) })
	return all, nil
}

func statsOf(c *cep.Counters) nodeapi.Stats {
	v := nodeapi.Stats{Sent: map[string]uint64{}, Received: map[string]uint64{}, Drops: map[string]uint64{}, Retries: c.Retries, Duplicates: c.Duplicates}
	for k := range cep.Kind(cep.NumKinds) {
		v.Sent[k.String()], v.Received[k.String()] = c.Sent[k], c.Received[k]
	}
	for r := range cep.DropReason(cep.NumDropReasons) {
		v.Drops[r.String()] = c.Drops[r]
	}
	return v
}

// listStats ends with the node's totals if nothing narrows it. DELETE clears what it returns.
func (a *agent) listStats(r *http.Request, f *filter) ([]nodeapi.Stats, error) {
	all, total, clearing := []nodeapi.Stats{}, a.retired, r.Method == http.MethodDelete
	for _, p := range a.podsIn(f) {
		for _, s := range p.scopes {
			if counters := p.cm.Counters(s.id); f.hasPKey(s.PKey) {
				v := statsOf(counters)
				v.Identity, v.Interface, v.PKey = p.identity, s.IfName, s.PKey
				all = append(all, v)
				if total.Add(counters); clearing {
					// One pod must not be able to wipe its share from the node's totals.
					a.retired.Add(counters)
					*counters = cep.Counters{}
				}
			}
		}
	}
	if *f == (filter{}) {
		if all = append(all, statsOf(&total)); clearing {
			a.retired = cep.Counters{}
		}
	}
	return all, nil
}

func addressOf(ip netip.AddrPort, gid mad.GID) string {
	if ip.IsValid() {
		return ip.String()
	}
	return gid.String()
}

// sighting is a connection as the loop saw it, for another goroutine to format.
type sighting struct {
	cep.Snapshot
	identity nodeapi.Identity
	ifName   string
}

func (p *pod) sight(s *cep.Snapshot) sighting {
	v := sighting{Snapshot: *s, identity: p.identity}
	if s.Version == cep.Delegated {
		v.Info.RemoteID = 0 // it only stands in for the peer's
	}
	if scope := p.scope(s.Port); scope != nil {
		v.ifName = scope.IfName
	}
	return v
}

func (a *agent) connOf(s *sighting) nodeapi.Conn {
	i, role := &s.Info, "passive"
	if i.Active {
		role = "active"
	}
	return nodeapi.Conn{ID: nodeapi.ConnID(i.LocalID), Identity: s.identity, Interface: s.ifName, State: i.State, Role: role,
		Transport: i.Transport.String(), PKey: i.Primary.PKey,
		Local: addressOf(i.Local, i.Primary.LocalGID), Remote: addressOf(i.Remote, i.Primary.RemoteGID),
		LocalQPN: i.LocalQPN, RemoteQPN: i.RemoteQPN, LocalCommID: i.LocalID, RemoteCommID: i.RemoteID, Started: a.wallClock(s.Born),
		CM: carrierName(s.Version)}
}

// recall finds a connection, live or lately ended. The ending has the story,
// and a live endpoint the latest state and messages.
func (p *pod) recall(id mad.CommID) (e ending, found bool) {
	for _, list := range [][]ending{p.history.closed.entries, p.history.failed.entries} {
		if i := slices.IndexFunc(list, func(e ending) bool { return e.snapshot.Info.LocalID == id }); i >= 0 {
			e, found = list[i], true
		}
	}
	return e, found
}

// describe also disconnects, for DELETE.
func (a *agent) describe(r *http.Request, f *filter) (d nodeapi.Description, err error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(r.PathValue("id")), "0x"), 16, 32)
	if err != nil || n == 0 {
		return d, failure(http.StatusBadRequest, "%q is not an ID: use the eight hexadecimal digits that conns shows", r.PathValue("id"))
	}
	id := mad.CommID(n)
	pods := slices.DeleteFunc(a.podsIn(f), func(p *pod) bool {
		_, live := p.cm.Lookup(id)
		_, ended := p.recall(id)
		return !live && !ended
	})
	if len(pods) == 0 {
		return d, failure(http.StatusNotFound, "no connection has ID %s, now or lately", nodeapi.ConnID(id))
	} else if len(pods) > 1 {
		return d, failure(http.StatusConflict, "%d pods have a connection with ID %s: name the pod", len(pods), nodeapi.ConnID(id))
	}
	p := pods[0]
	snap, live := p.cm.Lookup(id)
	if r.Method == http.MethodDelete {
		if !snap.Info.State.Connected() || p.touch().Break(snap.Handle, cep.ByOperator) != nil {
			return d, failure(http.StatusConflict, "connection %s is not established", nodeapi.ConnID(id))
		}
		snap, _ = p.cm.Lookup(id)
	}
	d.Process = p.processOf(snap.Owner)
	if e, ended := p.recall(id); ended {
		if d.Outcome, d.Process = p.explain(&e.snapshot), e.process; !live {
			snap = e.snapshot
			snap.Info.State = cm.Idle
		}
	}
	seen := p.sight(&snap)
	d.Conn, d.Attributes, d.WireMode = a.connOf(&seen), seen.Info.Connection, modeName(snap.Version)
	if s := p.scope(snap.Port); s != nil {
		d.RDMADevice = s.deviceName()
	}
	for _, rung := range snap.Ladder() {
		d.Ladder = append(d.Ladder, nodeapi.Rung{Seconds: rung.After.Seconds(), Message: rung.Message.String(), Sent: rung.Sent, Count: rung.Count})
	}
	return d, nil
}
