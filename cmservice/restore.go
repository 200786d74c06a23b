package cmservice

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// restore rebuilds the pods from the CNI plugin's records, and their clients and
// endpoints from the journal.
func (a *agent) restore(j *journal.Journal, content *journal.Content) error {
	a.journal = j
	if content.Note != "" {
		a.log.Warn("the journal was not read whole", zap.String("because", content.Note))
	}
	records, err := record.Store(a.cfg.stateDir).All()
	if errors.Is(err, record.ErrNewer) {
		return err
	} else if err != nil {
		a.log.Error("some attachments cannot be served", zap.Error(err))
	}
	for _, r := range records {
		if r.Served {
			a.restoreScope(r)
		}
	}
	for _, p := range a.pods {
		saved := content.Pods[uint32(p.ns.ID())]
		delete(content.Pods, uint32(p.ns.ID()))
		if saved != nil {
			if err := p.restore(saved); err != nil {
				return fmt.Errorf("the journal in %s has a record for pod %q that cannot be used; delete the journal to start without the node's connections: %w",
					a.cfg.stateDir, p.identity, err)
			}
		}
		if err := p.listen(); err != nil {
			p.log.Warn("cannot serve the pod yet", zap.Error(err))
		}
	}
	// These pods were deleted while no agent ran.
	for id, saved := range content.Pods {
		for kind, table := range saved {
			for n := range table {
				j.Delete(journal.Key{Pod: id, Kind: journal.Kind(kind), N: n})
			}
		}
	}
	return nil
}

func (a *agent) restoreScope(r *record.Record) {
	ns, err := r.OpenNetns()
	if err != nil {
		a.log.Info("not serving an attachment", zap.String("pod", r.Owner()), zap.Error(err))
		return
	}
	found := a.takeSurvey(ns, &r.Attachment, nil)
	s, err := a.addScope(ns, &r.Attachment)
	if err != nil {
		a.log.Error("cannot serve an attachment", zap.String("pod", r.Owner()), zap.Error(err))
		return
	}
	s.warnOfFallback()
	if s.apply(found) == nil && a.cfg.OnAttach != nil && r.DeviceID != "" {
		if err := a.cfg.OnAttach(r.DeviceID, found.link.VerbsNode); err != nil {
			s.pod.log.Error("cannot describe the pod's device", zap.Error(err))
		}
	}
}

func (p *pod) restore(saved *journal.Records) error {
	p.touch()
	if err := p.restoreSessions(saved); err != nil {
		return err
	}
	endpoints := make([]cep.Saved, 0, len(saved[journal.Endpoint]))
	for slot, record := range saved[journal.Endpoint] {
		endpoints = append(endpoints, cep.Saved{Slot: cep.Slot(slot), Record: record})
	}
	if err := p.cm.Restore(endpoints); err != nil {
		return err
	}
	if err := p.kernel.restore(saved); err != nil {
		return err
	}
	if err := p.ids.Restore(saved); err != nil {
		return err
	}
	for _, owner := range slices.Concat(p.ids.Channels(), p.cm.Owners()) {
		if p.sessions[owner] == nil {
			p.ids.CloseChannel(owner, math.MaxInt)
			p.cm.DestroyAll(owner)
		}
	}
	if p.kernel.active {
		p.kernel.followAll()
	}
	for _, s := range p.sessions {
		s.probe(10 * time.Millisecond)
	}
	p.enforcePolicy()
	return nil
}

func (p *pod) restoreSessions(saved *journal.Records) error {
	for owner, record := range saved[journal.Session] {
		s, c := &session{pod: p, owner: cep.Owner(owner)}, codec.Reader(record)
		if s.walk(&c); c.Err() != nil {
			return fmt.Errorf("client %d: %w", owner, c.Err())
		}
		p.addSession(s)
	}
	p.restoreFrames(saved[journal.Frames])
	for key, record := range saved[journal.Line] {
		if s := p.sessions[cep.Owner(key>>32)]; s != nil && len(record) > 4 {
			if l, err := s.openLine(uint32(key)); err == nil {
				l.seq, l.reply = binary.LittleEndian.Uint32(record), bytes.Clone(record[4:])
			}
		}
	}
	return nil
}

func (p *pod) restoreFrames(saved map[uint64][]byte) {
	for key, record := range saved {
		s, c := p.sessions[cep.Owner(key>>32)], chunk{first: uint32(key), size: len(record)}
		for frame, rest, _ := podproto.Next(record); frame != nil; frame, rest, _ = podproto.Next(rest) {
			c.frames++
		}
		if s != nil {
			s.frames.chunks = append(s.frames.chunks, c)
		}
	}
	for _, s := range p.sessions {
		l := &s.frames
		slices.SortFunc(l.chunks, func(a, b chunk) int { return int(int32(a.first - b.first)) })
		for _, c := range l.chunks {
			l.bytes, l.next = append(l.bytes, saved[s.subKey(c.first)]...), c.first+uint32(c.frames)
		}
		p.unread += l.count()
	}
}
