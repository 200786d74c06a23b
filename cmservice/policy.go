package cmservice

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy/policyfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
)

// policyFile is the agent's own policy.
type policyFile struct {
	// inForce and its judge are nil without a file. They change only under agent.creating.
	inForce *policy.Policy
	judge   *policy.Judge
	// isFallback means that there has never been a good file, so that inForce denies everything.
	isFallback atomic.Bool
	// isAudited follows inForce, for whoever must not wait.
	isAudited atomic.Bool
	// saved means that the state directory has inForce, or need not.
	saved bool
	// problem is nil while the file can be read.
	problem atomic.Pointer[string]
}

// lastGoodVersion is the stored format's.
const lastGoodVersion = 1

// lastGood is the last policy that could be read, for an agent that starts with one that cannot.
type lastGood struct {
	Version int `json:"version"`
	// Path is the file that it came from.
	Path   string          `json:"path"`
	Policy json.RawMessage `json:"policy"`
}

func (a *agent) lastGoodPath() string { return filepath.Join(a.cfg.stateDir, "last-good-policy.json") }

// readLastGood is nil if there is none that can be trusted.
func (a *agent) readLastGood() *policy.Policy {
	var last lastGood
	b, err := os.ReadFile(a.lastGoodPath())
	if err != nil || json.Unmarshal(b, &last) != nil || last.Version != lastGoodVersion || last.Path != a.cfg.policyFile {
		return nil
	}
	p, _ := policy.ParseStored(last.Policy)
	return p
}

func (a *agent) saveLastGood(p *policy.Policy) error {
	encoded, err := json.Marshal(p)
	if err == nil {
		encoded, err = json.Marshal(lastGood{lastGoodVersion, a.cfg.policyFile, encoded})
	}
	if err == nil {
		err = stored.Write(a.lastGoodPath(), lastGoodVersion, encoded)
	}
	if err != nil {
		// An older policy may allow what this one denies.
		_ = stored.Remove(a.lastGoodPath(), lastGoodVersion)
	}
	return err
}

// loadPolicy never fails: the pods' connections need an agent, whatever the file says.
func (a *agent) loadPolicy() {
	if a.cfg.policyFile == "" {
		return
	}
	p, err := policyfile.Read(a.cfg.policyFile)
	if err != nil {
		p = a.readLastGood()
		a.policy.saved = true
	}
	if p == nil {
		p = &policy.Policy{Default: policy.Deny}
		a.policy.isFallback.Store(true)
	}
	a.usePolicy(p)
	a.notePolicyProblem(err)
}

// reloadPolicy polls, which also follows the symlinks that a ConfigMap swaps.
func (a *agent) reloadPolicy() {
	p, err := policyfile.Read(a.cfg.policyFile)
	if err == nil && (a.policy.isFallback.Load() || !reflect.DeepEqual(p, a.policy.inForce)) {
		a.policy.saved = false
		a.usePolicy(p)
		a.policy.isFallback.Store(false)
		a.log.Info("policy reloaded", zap.Int("rules", len(p.Rules)))
	}
	a.notePolicyProblem(err)
	a.keepPolicy()
}

func (a *agent) usePolicy(p *policy.Policy) {
	judge := policy.NewJudge(p)
	a.creating.Lock()
	a.policy.inForce, a.policy.judge = p, judge
	a.policy.isAudited.Store(p.Audit)
	for _, w := range a.pods.all() {
		w.Post(pod.NewPolicy{Judge: judge})
	}
	a.creating.Unlock()
	a.keepPolicy()
}

// keepPolicy tries again at every poll, for a disk that was full.
func (a *agent) keepPolicy() {
	if !a.policy.saved {
		a.policy.saved = a.saveLastGood(a.policy.inForce) == nil
	}
}

func (a *agent) notePolicyProblem(err error) {
	if err == nil {
		a.policy.problem.Store(nil)
		return
	}
	meanwhile := "the last good policy stays in force"
	if a.policy.isFallback.Load() {
		meanwhile = "every new connection is denied"
	}
	problem := fmt.Sprintf("%v; %s", err, meanwhile)
	if before := a.policy.problem.Swap(&problem); before == nil || *before != problem {
		a.log.Error(meanwhile, zap.Error(err))
	}
}
