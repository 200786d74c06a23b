package claims

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

var errHostNetwork = errors.New("a pod with hostNetwork has no namespace of its own for a VF: remove one of the two")

func (m *Manager) reservedFor(sandbox *Sandbox) []*stored {
	return m.matching(func(s *stored) bool { return slices.Contains(s.Pods, nodeapi.UID(sandbox.Pod.UID)) })
}

// HasClaims reports whether any claim is reserved for a sandbox's pod.
func (m *Manager) HasClaims(sandbox *Sandbox) bool { return len(m.reservedFor(sandbox)) > 0 }

// Attach gives a sandbox the VFs of its pod's claims, unless it has them. If ctx ends first, the work goes on.
func (m *Manager) Attach(ctx context.Context, sandbox *Sandbox) error {
	lacking := slices.DeleteFunc(m.reservedFor(sandbox), func(s *stored) bool { return s.isIn(sandbox.ID) && s.isAttached() })
	if len(lacking) == 0 {
		return nil
	}
	job := m.attaching.DoChan(sandbox.ID, func() (any, error) { return nil, m.attachAll(context.WithoutCancel(ctx), sandbox) })
	select {
	case result := <-job:
		return result.Err
	case <-ctx.Done():
	}
	for _, s := range lacking {
		if s.Problem != "" {
			return fmt.Errorf("claim %v is being attached again, after: %s", s, s.Problem)
		}
	}
	return fmt.Errorf("claim %v is still being attached; the kubelet will try again", lacking[0])
}

func (m *Manager) attachAll(ctx context.Context, sandbox *Sandbox) error {
	for _, s := range m.reservedFor(sandbox) {
		if err := m.change(s.UID, func(c *claim) error { return m.attach(ctx, c, sandbox) }); err != nil {
			m.cfg.Log.Warn("cannot attach a claim", zap.Stringer("claim", s), zap.Stringer("pod", sandbox.Pod), zap.Error(err))
			return fmt.Errorf("claim %v: %w", s, err)
		}
	}
	return nil
}

// attach gives the sandbox all of a claim's VFs, or none.
func (m *Manager) attach(ctx context.Context, c *claim, sandbox *Sandbox) error {
	holder := c.now.Sandbox
	switch {
	case c.now.isIn(sandbox.ID) && c.now.isAttached():
		return nil
	case holder != nil && holder.Pod != sandbox.Pod && holder.exists():
		return errShared(holder)
	case sandbox.Netns == "":
		return errHostNetwork
	}
	err := m.detach(ctx, c) // from an earlier sandbox, or after an agent that was killed half-way
	if err == nil {
		err = m.addAll(ctx, c, sandbox)
	}
	if err == nil {
		return nil
	}
	undoErr := m.detach(ctx, c)
	next := c.now.clone()
	next.Problem = err.Error()
	return errors.Join(err, undoErr, m.save(c, next))
}

func errShared(holder *Sandbox) error {
	return fmt.Errorf("pod %v has its VFs, and a VF can be in one pod only: give each pod a claim of its own, with a ResourceClaimTemplate", holder.Pod)
}

func (m *Manager) addAll(ctx context.Context, c *claim, sandbox *Sandbox) error {
	planned := c.now.clone()
	planned.Sandbox, planned.IfNames = sandbox, m.freeNames(sandbox, c.now)
	if err := m.save(c, planned); err != nil {
		return err
	}
	done := planned.clone()
	done.Holder, done.Problem = nodeapi.UID(sandbox.Pod.UID), ""
	for i := range done.Devices {
		added, err := m.add(ctx, planned, i)
		if err != nil {
			return fmt.Errorf("VF %s on network %s: %w", done.Devices[i].ID, done.Devices[i].Network, err)
		}
		done.Devices[i].Interface = added
	}
	return m.save(c, done)
}

// freeNames numbers a claim's interfaces after those of the sandbox's other claims.
func (m *Manager) freeNames(sandbox *Sandbox, s *stored) (names []string) {
	var taken []string
	for _, other := range m.matching(func(other *stored) bool { return other.isIn(sandbox.ID) }) {
		taken = append(taken, other.IfNames...)
	}
	for _, config := range s.Configs {
		prefix, n := interfacePrefix(config), 0
		for slices.Contains(taken, prefix+strconv.Itoa(n)) {
			n++
		}
		name := prefix + strconv.Itoa(n)
		names, taken = append(names, name), append(taken, name)
	}
	return names
}

// Detach takes a sandbox's VFs back. If ctx ends first, the work goes on. What fails, Release tries again.
func (m *Manager) Detach(ctx context.Context, sandboxID string) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		for _, s := range m.matching(func(s *stored) bool { return s.isIn(sandboxID) }) {
			err := m.change(s.UID, func(c *claim) error {
				if !c.now.isIn(sandboxID) {
					return nil
				}
				return m.detach(context.WithoutCancel(ctx), c)
			})
			if err != nil && !errors.Is(err, errNotPrepared) {
				m.cfg.Log.Warn("cannot take a claim's VFs back yet", zap.Stringer("claim", s), zap.Error(err))
			}
		}
	}()
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// detach runs every DEL, and forgets the sandbox only if all have succeeded.
func (m *Manager) detach(ctx context.Context, c *claim) (err error) {
	if c.now.Sandbox == nil {
		return nil
	}
	next := c.now.clone()
	next.Holder = ""
	for i := range slices.Backward(next.Devices) {
		err = errors.Join(err, m.del(ctx, c.now, i))
		next.Devices[i].Interface = nil
	}
	if err == nil {
		next.Sandbox, next.IfNames = nil, nil
	}
	return errors.Join(err, m.save(c, next))
}
