package cmservice

import (
	"bytes"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// policyFile is the agent's own policy, and what became of the last attempt to read it.
type policyFile struct {
	*policy.Policy
	source  []byte
	problem string
}

func readPolicy(path string) (source []byte, p *policy.Policy, err error) {
	if source, err = text.ReadYAML(path); err == nil && string(source) == "null" {
		// An editor that truncates before it writes must not open the doors meanwhile.
		err = errors.New(`it is empty; write "default: allow" to allow everything`)
	}
	if err == nil {
		p, err = policy.Parse(source)
	}
	if err != nil {
		err = fmt.Errorf("policy file %s: %w", path, err)
	}
	return source, p, err
}

func (a *agent) loadPolicy() (err error) {
	if a.cfg.policyFile != "" {
		a.policy.source, a.policy.Policy, err = readPolicy(a.cfg.policyFile)
	}
	return err
}

// reloadPolicy polls, which also follows the symlinks that a ConfigMap swaps.
func (a *agent) reloadPolicy() {
	a.offload(func() func() {
		source, fresh, err := readPolicy(a.cfg.policyFile)
		return func() {
			if err != nil {
				if a.policy.problem != err.Error() {
					a.policy.problem = err.Error()
					a.log.Error("the old policy stays in force", zap.Error(err))
				}
				return
			}
			if a.policy.problem = ""; bytes.Equal(source, a.policy.source) {
				return
			}
			a.policy = policyFile{Policy: fresh, source: source}
			a.log.Info("policy reloaded", zap.Int("rules", len(fresh.Rules)))
			for _, p := range a.pods {
				p.routes.forget()
				p.enforcePolicy()
			}
		}
	})
}

func (s *scope) grantsDefault(peer mad.GID) bool {
	return s.pod.agent.policy.GrantsDefault(s.PKey, peer) || s.Policy.GrantsDefault(s.PKey, peer)
}

// judge applies both policies; either can deny.
func (s *scope) judge(a cep.Admission) error {
	r := policy.Request{Direction: policy.Out, Namespace: s.Pod.Namespace, PKey: s.PKey, ServiceID: a.ServiceID, GID: a.PeerGID, Default: a.Foreign}
	if a.Inbound {
		r.Direction = policy.In
	}
	// On RoCE the GID is the address, and a header could only be a lie about it.
	if !s.link.Ethernet {
		r.IP = a.PeerIP
	}
	if a.Foreign && (a.PKey != mad.DefaultPKey || !s.grantsDefault(a.PeerGID)) {
		return cm.ErrDenied.With("the pod is in partition %v, and no rule lets it reach %v in %v", s.PKey, a.PeerGID, a.PKey)
	}
	if by := s.pod.agent.policy.Denial(&r); by != "" {
		return cm.ErrDenied.With("denied by %s of the agent's policy", by)
	}
	if by := s.Policy.Denial(&r); by != "" {
		return cm.ErrDenied.With("denied by %s of the network's policy", by)
	}
	return nil
}

func (p *pod) admit(a cep.Admission) error {
	s := p.scope(a.Port)
	err := s.judge(a)
	if err == nil {
		return nil
	}
	p.log.Warn("denied", zap.Bool("inbound", a.Inbound), zap.Stringer("peer", a.PeerGID), zap.Stringer("service", a.ServiceID), zap.Error(err))
	// cep records an inbound denial itself.
	if !a.Inbound {
		p.cm.Counters(s.id).Drops[cep.DropPolicy]++
		p.noteFailure(nodeapi.Failure{PKey: s.PKey, Peer: a.PeerGID.String(), Reason: podproto.FailureOf(err).Detail})
	}
	return err
}

// enforcePolicy disconnects what the policy no longer allows, if it says to.
func (p *pod) enforcePolicy() {
	if p.agent.policy.Policy == nil || !p.agent.policy.Disconnect {
		return
	}
	m := p.touch()
	p.enforceGroupPolicy()
	for slot := cep.Slot(1); slot <= m.Slots(); slot++ {
		snap, _ := m.Inspect(slot)
		if i, s := &snap.Info, p.scope(snap.Port); i.State.Connected() && s != nil && s.link != nil && s.judge(cep.Admission{
			Inbound: !i.Active, ServiceID: i.ServiceID, PeerGID: i.Primary.RemoteGID, PeerIP: i.Remote.Addr(),
			PKey: i.Primary.PKey, Foreign: i.Primary.PKey.Partition() != s.PKey.Partition()}) != nil {
			_ = m.Break(snap.Handle, cep.ByPolicy) // it is connected, so this works
		}
	}
}
