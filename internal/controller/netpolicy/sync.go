// Package netpolicy follows the cluster's MultiNetworkPolicies, pods and namespaces, and keeps
// one node's agent supplied with its table. Package labelpolicy has the table and its meaning.
package netpolicy

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/fault"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Config is all that a Syncer is given.
type Config struct {
	Node string
	// WithClaims has it find pods' addresses in ResourceClaims too.
	WithClaims bool
	REST       *rest.Config
	Client     kubernetes.Interface
	Agent      nodeapi.Client
	Events     record.EventRecorder
}

type digest = [sha256.Size]byte

// Syncer serves one node.
type Syncer struct {
	cfg                                     Config
	metadata                                metadata.Interface
	pods, namespaces, policies, definitions *informer
	// These are nil without Config.WithClaims.
	claims, classes *informer
	// changed has room for one signal, that the cluster is not as the last table has it.
	changed chan struct{}

	// These five are Run's alone. sent is the digest of the table that the agent has, or zero if that is not known.
	attachments []nodeapi.Attached
	sent        digest
	// confirmed has the pods whose namespace's policies were up to date at some time since they came.
	confirmed map[nodeapi.Identity]bool
	holders   holders
	announcer announcer

	syncing fault.Last
	// mistakes is nil until the first table has been made.
	mistakes atomic.Pointer[[]mistake]
}

// New starts nothing.
func New(cfg Config) (*Syncer, error) {
	s := &Syncer{cfg: cfg, changed: make(chan struct{}, 1), confirmed: map[nodeapi.Identity]bool{}}
	s.announcer.recorder = cfg.Events
	client, err := dynamic.NewForConfig(cfg.REST)
	if err != nil {
		return nil, err
	}
	s.metadata, err = metadata.NewForConfig(cfg.REST)
	if err != nil {
		return nil, err
	}
	s.pods = newInformer(s.podSource(), s.noteChange)
	s.namespaces = newInformer(s.namespaceSource(), s.noteChange)
	s.policies = newInformer(policySource(client), s.noteChange)
	s.definitions = newInformer(s.definitionSource(), s.noteChange)
	if cfg.WithClaims {
		s.classes = newInformer(s.classSource(), s.noteChange)
		s.claims = newInformer(s.claimSource(), s.noteChange)
	}
	return s, nil
}

func (s *Syncer) informers() []*informer {
	all := []*informer{s.pods, s.namespaces, s.policies, s.definitions, s.claims, s.classes}
	return slices.DeleteFunc(all, func(i *informer) bool { return i == nil })
}

func (s *Syncer) noteChange() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

// Run serves until ctx ends. It sends nothing until it has heard all, so the agent keeps its last table meanwhile.
func (s *Syncer) Run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	for _, i := range s.informers() {
		running.Go(func() { i.controller.RunWithContext(ctx) })
	}
	for _, i := range s.informers() {
		if !cache.WaitForCacheSync(ctx.Done(), i.controller.HasSynced) {
			return nil
		}
	}
	listings := make(chan []nodeapi.Attached, 1)
	running.Go(func() { s.followAgent(ctx, listings) })
	s.loop(ctx, listings)
	return nil
}

// followAgent keeps the latest listing that is news in a channel with room for one.
func (s *Syncer) followAgent(ctx context.Context, listings chan []nodeapi.Attached) {
	var last []nodeapi.Attached
	wasAway := true
	nodeapi.Follow(ctx, s.cfg.Agent, "attachments", func(attachments []nodeapi.Attached, err error) {
		slices.SortFunc(attachments, byInterface)
		isNews := err == nil && (wasAway || !slices.Equal(attachments, last))
		last, wasAway = attachments, err != nil
		if !isNews {
			return
		}
		select {
		case <-listings:
		default:
		}
		listings <- attachments
	})
}

// loop answers the node's own pods at once. It lets changes elsewhere gather, so that a busy cluster takes a tenth of a processor.
func (s *Syncer) loop(ctx context.Context, listings <-chan []nodeapi.Attached) {
	const restFactor, retryAfter = 9, 500 * time.Millisecond
	// A change has 2 s to reach the gate, of which two tables and the agent need the other half.
	const longestRest = time.Second
	// changes is nil until the agent has been heard, and while resting.
	var changes <-chan struct{}
	var rested, retry, reminders <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-rested:
			changes = s.changed
			continue
		case s.attachments = <-listings:
			s.sent = digest{} // it may be a new agent
			reminders = time.Tick(repeatAfter / 2)
		case <-changes:
		case <-retry:
		case <-reminders:
		}
		began := time.Now()
		err := s.sync(ctx)
		s.syncing.Set("sending the policy by label", err)
		changes, rested, retry = nil, time.After(min(restFactor*time.Since(began), longestRest)), nil
		if err != nil {
			retry = time.After(retryAfter)
		}
	}
}

func (s *Syncer) sync(ctx context.Context) error {
	now := s.snapshot()
	attachments, unconfirmed := s.confirm(ctx, now)
	table := now.compile(attachments)
	s.holders = now.holders
	s.mistakes.Store(new(table.mistakes))
	s.announcer.announce(table.mistakes, time.Now())
	body, err := json.Marshal(table.Table)
	next := sha256.Sum256(body)
	if err != nil || next == s.sent {
		return errors.Join(err, unconfirmed)
	}
	s.sent = digest{}
	if _, err := nodeapi.Call[struct{}](ctx, s.cfg.Agent, http.MethodPut, "label-policy", nil, body); err != nil {
		return err
	}
	s.sent = next
	return unconfirmed
}

func (s *Syncer) snapshot() *cluster {
	now := &cluster{pods: itemsOf[*pod](s.pods), namespaces: itemsOf[*namespace](s.namespaces),
		policies: itemsOf[*policy](s.policies), claims: itemsOf[*claim](s.claims), networks: networkSet{}, holders: s.holders}
	for _, declared := range slices.Concat(itemsOf[*declaration](s.definitions), itemsOf[*declaration](s.classes)) {
		if declared.network != "" {
			now.networks[declared.network] = true
		}
	}
	return now
}

// confirm leaves out the attachments of new pods whose namespace may have a policy that has not come yet.
// Watches keep no order between them, so a pod can be heard of before the policy that was made for it.
func (s *Syncer) confirm(ctx context.Context, now *cluster) (confirmed []nodeapi.Attached, failures error) {
	local := now.localPods()
	// A pod stays confirmed between two sandboxes, for the API server may be away then.
	maps.DeleteFunc(s.confirmed, func(id nodeapi.Identity, _ bool) bool { return local[id] == nil })
	checked := map[string]error{}
	for _, at := range s.attachments {
		if local[at.Identity] == nil {
			continue
		}
		if at.AwaitsPolicy && !s.confirmed[at.Identity] {
			if _, done := checked[at.Namespace]; !done {
				checked[at.Namespace] = s.checkPolicies(ctx, at.Namespace, now.policies)
			}
			if checked[at.Namespace] != nil {
				continue
			}
		}
		s.confirmed[at.Identity] = true
		confirmed = append(confirmed, at)
	}
	return confirmed, errors.Join(slices.Collect(maps.Values(checked))...)
}

// checkPolicies asks the API server whether a namespace's policies are those that the watch has brought.
func (s *Syncer) checkPolicies(ctx context.Context, namespace string, known []*policy) error {
	const patience = 2 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	there, here := map[string]string{}, map[string]string{}
	list, err := s.metadata.Resource(policyResource).Namespace(namespace).List(ctx, metav1.ListOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("new pods in namespace %s stay closed until its policies can be listed: %w", namespace, err)
	}
	for _, item := range list.Items {
		there[item.Name] = item.ResourceVersion
	}
	for _, p := range known {
		if p.Namespace == namespace {
			here[p.Name] = p.ResourceVersion
		}
	}
	if !maps.Equal(here, there) {
		return fmt.Errorf("new pods in namespace %s stay closed until the watch of its policies has caught up", namespace)
	}
	return nil
}

// Findings are for doctor.
func (s *Syncer) Findings() (found nodeapi.Findings) {
	const check, mostMistakes = "policy by label", 20
	for _, i := range s.informers() {
		switch err := i.access.Err(); {
		case apierrors.IsNotFound(err) && i == s.policies:
			found.Add(nodeapi.Warn, check, "install the CRD of MultiNetworkPolicy", "the cluster does not serve %s, so no pod is restricted", policyResource)
		case err != nil:
			found.Add(nodeapi.Fail, check, "check that the API server is reachable, and the chart's RBAC", "the last known policy is in force, since %s cannot be watched: %v", i.name, err)
		}
	}
	if err := s.syncing.Err(); err != nil {
		found.Add(nodeapi.Fail, check, "if this lasts, read the controller's log", "%v", err)
	}
	mistakes := s.mistakes.Load()
	if mistakes == nil {
		found.Add(nodeapi.Warn, check, "wait", "the last known policy is in force, since the controller is still reading the cluster")
		return found
	}
	for _, m := range (*mistakes)[:min(len(*mistakes), mostMistakes)] {
		found.Add(nodeapi.Warn, check, m.cure, "%v", m)
	}
	if len(found) == 0 {
		found.Add(nodeapi.OK, check, "", "the agent's is up to date")
	}
	return found
}
