package cmservice

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// labelPolicy is what the controller has last said of MultiNetworkPolicy.
type labelPolicy struct {
	// judge is nil exactly if the setting network-policy is off. It changes only under agent.creating.
	judge atomic.Pointer[labelpolicy.Judge]
	// hasTable means that judge has a controller's table, and not the empty one that denies everything.
	hasTable atomic.Bool
	// replaced follows judge, and replacing lets one table at a time be stored.
	replaced  nodeapi.Changes
	replacing sync.Mutex
}

func (a *agent) labelPolicyPath() string { return filepath.Join(a.cfg.stateDir, "label-policy.json") }

// loadLabelPolicy never fails. Without a table every pod is closed, until the controller sends one.
func (a *agent) loadLabelPolicy() {
	if !a.cfg.networkPolicy {
		// It would be out of date by the time that the setting is on again.
		_ = stored.Remove(a.labelPolicyPath(), labelpolicy.Version)
		return
	}
	var table *labelpolicy.Table
	b, err := os.ReadFile(a.labelPolicyPath())
	if err == nil {
		table, err = labelpolicy.Parse(b)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		a.log.Error("the stored policy by label cannot be used, so new connections are denied until the controller has sent it again", zap.Error(err))
	}
	a.labels.hasTable.Store(table != nil)
	a.labels.judge.Store(labelpolicy.NewJudge(cmp.Or(table, &labelpolicy.Table{})))
}

func (a *agent) putLabelPolicy(r *http.Request) (none struct{}, err error) {
	if !a.cfg.networkPolicy {
		return none, nodeapi.Errorf(http.StatusConflict, "the agent does not enforce policy by label; start it with --network-policy")
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, labelpolicy.MaxSize+1))
	if err != nil {
		return none, err
	}
	table, err := labelpolicy.Parse(body)
	if err != nil {
		return none, nodeapi.Errorf(http.StatusBadRequest, "the table: %v", err)
	}
	a.labels.replacing.Lock()
	defer a.labels.replacing.Unlock()
	if err := stored.Write(a.labelPolicyPath(), labelpolicy.Version, body); err != nil {
		// An older table may allow what this one denies.
		_ = stored.Remove(a.labelPolicyPath(), labelpolicy.Version)
		a.log.Error("the policy by label is in force, but would not outlive a restart", zap.Error(err))
	}
	a.useLabelPolicy(labelpolicy.NewJudge(table))
	return none, nil
}

func (a *agent) useLabelPolicy(judge *labelpolicy.Judge) {
	a.creating.Lock()
	defer a.creating.Unlock()
	a.labels.judge.Store(judge)
	a.labels.hasTable.Store(true)
	for _, w := range a.pods.all() {
		w.Post(pod.NewLabelPolicy{Judge: judge})
	}
	a.labels.replaced.Note()
}

// awaitsLabelPolicy reports an attachment that is closed because the controller has yet to speak of it.
func (a *agent) awaitsLabelPolicy(at *record.Attachment) bool {
	judge := a.labels.judge.Load()
	return judge != nil && at.Pod.Name != "" && !judge.Knows(nodeapi.IdentityOf(at), at.IfName)
}

// waitForLabelPolicy holds an ADD back a little, so that a program that dials as it starts is not denied for being early.
func (a *agent) waitForLabelPolicy(ctx context.Context, at *record.Attachment) {
	const patience = 2 * time.Second
	if !a.awaitsLabelPolicy(at) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		_, replaced := a.labels.replaced.Current()
		if !a.awaitsLabelPolicy(at) {
			return
		}
		select {
		case <-replaced:
		case <-ctx.Done():
			return
		}
	}
}

func (a *agent) listAttachments() (all []nodeapi.Attached) {
	for _, s := range a.pods.allAttachments() {
		at := s.attachment
		one := nodeapi.Attached{Identity: nodeapi.IdentityOf(at), Interface: at.IfName, Network: at.Network, AwaitsPolicy: a.awaitsLabelPolicy(at)}
		if a.cfg.NetworkOf != nil {
			one.ClaimNetwork = nodeapi.NetworkName(a.cfg.NetworkOf(at.ContainerID, at.IfName))
		}
		all = append(all, one)
	}
	return all
}

func (a *agent) countAwaitingPolicy() (count int) {
	for _, s := range a.pods.allAttachments() {
		if a.awaitsLabelPolicy(s.attachment) {
			count++
		}
	}
	return count
}
