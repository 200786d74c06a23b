package cmservice

import (
	"bytes"
	"net/http"
	"slices"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

const (
	// A listing takes this many slots in each turn, so handshakes go on beside it.
	slotsPerTurn = 128
	// streamBuffer is how far a watcher or a capture may fall behind.
	streamBuffer = 1024
)

// watcher follows the changes to connections. If it falls behind, changes is closed.
type watcher struct {
	filter  *filter
	changes chan sighting
}

func (p *pod) notifyWatchers(slot cep.Slot) {
	a := p.agent
	for _, w := range a.watchers {
		if snap, _ := p.cm.Inspect(slot); w.filter.hasPod(p) && w.filter.hasConn(&snap.Info) {
			select {
			case w.changes <- p.sight(&snap):
			default:
				close(w.changes)
				a.unsubscribe(w)
			}
		}
	}
}

func (a *agent) unsubscribe(w *watcher) {
	a.watchers = slices.DeleteFunc(slices.Clone(a.watchers), func(o *watcher) bool { return o == w })
}

func (a *agent) streamConns(w http.ResponseWriter, r *http.Request) {
	var pods []*pod
	var watch *watcher
	f, err := parseFilter(r)
	if err == nil {
		if r.FormValue("watch") == "true" {
			watch = &watcher{f, make(chan sighting, streamBuffer)}
			defer a.post(func() { a.unsubscribe(watch) })
		}
		err = a.do(func() error {
			if pods = a.podsIn(f); watch != nil {
				a.watchers = append(a.watchers, watch)
			}
			return nil
		})
	}
	if err != nil {
		writeError(w, err)
		return
	}
	out := beginArray[nodeapi.Conn](w)
	emit := func(s *sighting) error {
		conn := a.connOf(s)
		return out.add(&conn)
	}
	for _, p := range pods {
		if a.listConns(p, f, emit) != nil {
			return
		}
	}
	for watch != nil {
		if len(watch.changes) == 0 {
			out.flush()
		}
		select {
		case s, open := <-watch.changes:
			if !open || emit(&s) != nil {
				return // without the closing bracket, which tells the reader
			}
		case <-r.Context().Done():
			return
		}
	}
	out.end()
}

func (a *agent) listConns(p *pod, f *filter, emit func(*sighting) error) (err error) {
	var batch []sighting
	for next, more := cep.Slot(1), true; more && err == nil; {
		batch = batch[:0]
		if err = a.do(func() error {
			for end := next + slotsPerTurn; next < end; next++ {
				if snap, _ := p.cm.Inspect(next); f.hasConn(&snap.Info) {
					batch = append(batch, p.sight(&snap))
				}
			}
			more = next <= p.cm.Slots()
			return nil
		}); err != nil {
			return err
		}
		for i := 0; i < len(batch) && err == nil; i++ {
			err = emit(&batch[i])
		}
	}
	return err
}

// capture copies one pod's MADs to a reader, and counts those it was too slow for.
type capture struct {
	packets chan nodeapi.Packet
	ended   chan struct{}
	lost    int
}

func (s *scope) capture(d *cep.Datagram, sent bool) {
	for _, c := range s.pod.captures {
		select {
		case c.packets <- nodeapi.Packet{Time: time.Now(), Sent: sent, Ethernet: s.link.Ethernet, PKey: s.link.Granted, Lost: c.lost,
			LocalGID: d.Path.LocalGID, RemoteGID: d.Path.RemoteGID, LocalLID: s.link.LID, RemoteLID: d.Path.RemoteLID, MAD: bytes.Clone(d.MAD[:])}:
			c.lost = 0
		default:
			c.lost++
		}
	}
}

func (a *agent) streamCapture(w http.ResponseWriter, r *http.Request) {
	c := &capture{packets: make(chan nodeapi.Packet, streamBuffer), ended: make(chan struct{})}
	var p *pod
	f, err := parseFilter(r)
	if err == nil {
		err = a.do(func() error {
			pods := a.podsIn(f)
			if len(pods) != 1 {
				return failure(http.StatusBadRequest, "a capture is of one pod, and %d match: name it with --pod", len(pods))
			}
			p = pods[0]
			p.captures = append(p.captures, c)
			return nil
		})
	}
	if err != nil {
		writeError(w, err)
		return
	}
	defer a.post(func() { p.captures = slices.DeleteFunc(p.captures, func(o *capture) bool { return o == c }) })
	out := beginArray[nodeapi.Packet](w)
	for {
		if len(c.packets) == 0 {
			out.flush()
		}
		select {
		case packet := <-c.packets:
			if out.add(&packet) != nil {
				return
			}
		case <-c.ended:
			if len(c.packets) == 0 {
				out.end()
				return
			}
		case <-r.Context().Done():
			return
		}
	}
}
