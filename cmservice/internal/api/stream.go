package api

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

const (
	// batchSize is how many slots a listing takes at a time, so that handshakes go on beside it.
	batchSize = 128
	// A watcher or a capture may fall this far behind; less while the agent is short of memory.
	streamBuffer, shortStreamBuffer = 1024, 32
)

func bufferFor(r *http.Request) int {
	if c := podConnOf(r); c != nil && c.short {
		return shortStreamBuffer
	}
	return streamBuffer
}

// array writes a JSON array, an element on each line, a batch at a time.
type array[T any] struct {
	w         http.ResponseWriter
	batch     bytes.Buffer
	separator string
}

func beginArray[T any](w http.ResponseWriter) *array[T] {
	w.Header().Set("Content-Type", "application/json")
	_, _ = io.WriteString(w, "[\n") // the next write finds out
	return &array[T]{w: w}
}

func (a *array[T]) add(v *T) {
	a.batch.WriteString(a.separator)
	a.separator = ","
	_ = json.NewEncoder(text.JSONWriter{To: &a.batch}).Encode(v) // these types always encode
}

// send writes the batch, which can wait for the reader.
func (a *array[T]) send() error {
	if _, err := a.batch.WriteTo(a.w); err != nil {
		return err
	}
	return http.NewResponseController(a.w).Flush()
}

func (a *array[T]) end() { _, _ = io.WriteString(a.w, "]\n") }

// checkNoBody is for endless streams. Behind a body that is not read, the caller's going would not show.
func checkNoBody(r *http.Request) error {
	if r.ContentLength != 0 {
		return nodeapi.Errorf(http.StatusBadRequest, "a watch or a capture takes no request body")
	}
	return nil
}

// follow writes what comes from a channel until ctx ends, or until done is closed and
// nothing is left. It reports whether it came to that end.
func follow[From, To any](ctx context.Context, r *http.Request, out *array[To], from <-chan *From, done <-chan struct{}, convert func(*From) To) bool {
	for out.send() == nil {
		select {
		case first := <-from:
			inTurn(r, func() {
				converted := convert(first)
				out.add(&converted)
				for range min(len(from), batchSize) {
					converted = convert(<-from)
					out.add(&converted)
				}
			})
		case <-done:
			if len(from) == 0 {
				return true
			}
		case <-ctx.Done():
			return false
		}
	}
	return false
}

func (s *Server) streamConns(w http.ResponseWriter, r *http.Request) {
	watching := r.URL.Query().Get("watch") == "true"
	f, err := parseFilter(r)
	if err == nil && watching {
		err = checkNoBody(r)
	}
	if err == nil {
		err = s.checkAllMoving(f)
	}
	if err != nil {
		writeError(w, err)
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	var changes <-chan *history.Sighting
	if watching {
		changes = s.watch(ctx, cancel, f, bufferFor(r))
	}
	out := beginArray[nodeapi.Conn](w)
	for _, p := range s.podsIn(f) {
		if listConns(r, p, f, out) != nil {
			return
		}
	}
	if watching {
		// It ends without the closing bracket, which tells the reader that it is incomplete.
		follow(ctx, r, out, changes, nil, (*history.Sighting).Conn)
		return
	}
	out.end()
}

// watch collects the changes within a filter, until ctx ends. It calls overflow if the reader falls behind.
func (s *Server) watch(ctx context.Context, overflow func(), f *filter, buffer int) <-chan *history.Sighting {
	changes := make(chan *history.Sighting, buffer)
	take := func(seen *history.Sighting) {
		if ctx.Err() != nil || !f.hasConn(&seen.Info) {
			return
		}
		kept := *seen
		select {
		case changes <- &kept:
		default:
			overflow()
		}
	}
	subscribe := func(p Pod) {
		if f.hasPod(p) {
			_ = p.Watch(ctx, take) // a pod that has gone has no changes
		}
	}
	if f.only != nil {
		subscribe(f.only)
	} else {
		s.cfg.Node.EachPod(ctx, subscribe)
	}
	return changes
}

// listConns fails if the reader has gone. A pod that goes meanwhile only ends its part.
func listConns(r *http.Request, p Pod, f *filter, out *array[nodeapi.Conn]) error {
	var batch []history.Sighting
	slots := min(batchSize, bufferFor(r))
	for next := cep.Slot(1); next != 0; {
		inTurn(r, func() {
			first := next
			batch, next = batch[:0], 0
			_ = p.Inspect(r.Context(), func(core *pod.Pod) { batch, next = core.Conns(batch, first, slots) })
			for i := range batch {
				if f.hasConn(&batch[i].Info) {
					conn := batch[i].Conn()
					out.add(&conn)
				}
			}
		})
		if err := out.send(); err != nil {
			return err
		}
	}
	return r.Context().Err()
}

func (s *Server) streamCapture(w http.ResponseWriter, r *http.Request) {
	packets := make(chan *nodeapi.Packet, bufferFor(r))
	p, err := s.startCapture(r, packets)
	if err != nil {
		writeError(w, err)
		return
	}
	out := beginArray[nodeapi.Packet](w)
	if follow(r.Context(), r, out, packets, p.Done(), func(p *nodeapi.Packet) nodeapi.Packet { return *p }) {
		out.end()
	}
}

// startCapture copies one pod's MADs to a channel, and counts those that the reader was too slow for.
func (s *Server) startCapture(r *http.Request, packets chan<- *nodeapi.Packet) (Pod, error) {
	if err := checkNoBody(r); err != nil {
		return nil, err
	}
	f, err := parseFilter(r)
	if err != nil {
		return nil, err
	}
	if err := s.checkAllMoving(f); err != nil {
		return nil, err
	}
	var pods []Pod
	if err := s.inspect(r, f, func(p Pod, _ *pod.Pod) { pods = append(pods, p) }); err != nil {
		return nil, err
	}
	if len(pods) != 1 {
		return nil, nodeapi.Errorf(http.StatusBadRequest, "a capture is of one pod, and %d match: name it with --pod", len(pods))
	}
	lost := 0
	return pods[0], pods[0].Capture(r.Context(), func(p *nodeapi.Packet) {
		if len(packets) == cap(packets) {
			lost++
			return
		}
		kept := *p
		kept.Lost, lost = lost, 0
		packets <- &kept
	})
}
