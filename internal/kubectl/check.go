package kubectl

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	kubeyaml "k8s.io/apimachinery/pkg/util/yaml"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/netpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl/workload"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/labelpolicy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

func (o *options) checkCommand() *cobra.Command {
	var path string
	var proposed []unstructured.Unstructured
	run := func(ctx context.Context, s *session, filters []string) error { return s.check(ctx, proposed, filters) }
	cmd := o.build(command{use: "check -f FILE", short: "List the flows that a MultiNetworkPolicy would refuse, and fail if there are any",
		withGone: true, filters: sinceFilter, run: run})
	cmd.Args = cobra.NoArgs
	// The file says which namespace to ask about, so it is read first.
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) (err error) {
		if path == "" {
			return errors.New("name the policy's file with -f, or - for standard input")
		}
		proposed, err = readPolicies(path, cmd.InOrStdin())
		if err == nil {
			err = o.takeNamespaceOf(proposed)
		}
		return err
	}
	cmd.Flags().StringVarP(&path, "filename", "f", "", "the `file` with the policies, or - for standard input")
	return cmd
}

func readPolicies(path string, stdin io.Reader) ([]unstructured.Unstructured, error) {
	var content []byte
	var err error
	if path == "-" {
		content, err = text.ReadAll(stdin, "standard input")
	} else {
		content, err = text.ReadFile(path)
	}
	if err != nil {
		return nil, err
	}
	policies, err := parsePolicies(content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return policies, nil
}

// parsePolicies reads documents and lists as kubectl apply does. It passes over objects of other kinds.
func parsePolicies(content []byte) (policies []unstructured.Unstructured, err error) {
	content, err = text.UTF8(content)
	if err != nil {
		return nil, err
	}
	documents := kubeyaml.NewYAMLOrJSONDecoder(bytes.NewReader(content), len(content)+1)
	for {
		var document json.RawMessage
		if err := documents.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		objects, err := objectsIn(document)
		if err != nil {
			return nil, err
		}
		policies = append(policies, objects...)
	}
	policies = slices.DeleteFunc(policies, func(u unstructured.Unstructured) bool { return u.GetKind() != "MultiNetworkPolicy" })
	if len(policies) == 0 {
		return nil, errors.New("it has no MultiNetworkPolicy; for the agent's or a network's policy, use rdma-cm-plugin policy check")
	}
	return policies, nil
}

// objectsIn gives none for a document that has only comments.
func objectsIn(document json.RawMessage) ([]unstructured.Unstructured, error) {
	if len(document) == 0 || string(document) == "null" {
		return nil, nil
	}
	var object unstructured.Unstructured
	if err := kubejson.Unmarshal(document, &object.Object); err != nil || object.GetKind() == "" {
		return nil, errors.New("one of its documents is no Kubernetes object: each needs a kind")
	}
	if !object.IsList() {
		return []unstructured.Unstructured{object}, nil
	}
	list, err := object.ToList()
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

// takeNamespaceOf has the command ask about the policies' own, if they state one.
func (o *options) takeNamespaceOf(policies []unstructured.Unstructured) error {
	for i := range policies {
		stated, chosen := policies[i].GetNamespace(), o.overrides.Context.Namespace
		if stated == "" || o.allNamespaces {
			continue
		}
		if chosen != "" && chosen != stated {
			return fmt.Errorf("the policy %s is for the namespace %s, and not for %s: check one namespace at a time, or give -A", policies[i].GetName(), stated, chosen)
		}
		o.overrides.Context.Namespace = stated
	}
	return nil
}

func (s *session) check(ctx context.Context, proposed []unstructured.Unstructured, filters []string) error {
	for i := range proposed {
		proposed[i].SetNamespace(cmp.Or(proposed[i].GetNamespace(), s.selection.namespace))
		if proposed[i].GetNamespace() == "" {
			return fmt.Errorf("the policy %s has no namespace: give one with -n, in place of -A", proposed[i].GetName())
		}
	}
	seen, err := s.observeAll(ctx, filters)
	if err != nil {
		return err
	}
	trial, err := s.newTrial(ctx, proposed, seen.flows())
	if err != nil {
		return err
	}
	refused := &report[flow]{Items: []flow{}, Unanswered: []unanswered{}}
	var checked int
	for _, f := range seen.Items {
		// No policy holds for a client in the kernel.
		if !f.HasPassed() || f.Process.Kernel || f.Namespace == "" {
			continue
		}
		checked++
		rule, err := refusalOf(trial, seen.withPods(&f))
		if err != nil {
			return err
		}
		if rule != "" {
			f.Verdict, f.Rule = nodeapi.WouldDeny, rule
			refused.Items = append(refused.Items, f)
		}
	}
	return s.printRefused(refused, checked)
}

func (s *session) printRefused(refused *report[flow], checked int) error {
	if len(refused.Items) > 0 || s.format == "json" {
		if err := refused.write(s.out, s.format, flowHeader, flowRows); err != nil {
			return err
		}
	}
	if len(refused.Items) > 0 {
		return fmt.Errorf("%d of %d flows would be refused", len(refused.Items), checked)
	}
	s.note("none of %d flows would be refused", checked)
	return nil
}

// refusalOf names the rule, and is empty for a flow that would pass.
func refusalOf(trial *netpolicy.Trial, f workload.Flow) (string, error) {
	if f.IsWithItself() {
		return "", nil
	}
	if f.Network == "" {
		return "", fmt.Errorf("the network of %v is not known: set the chart's networkPolicy.enabled, or leave old flows out with --since", f.Identity)
	}
	judge, own := trial.Judge(f.Own, f.Interface, f.Network, f.Other, f.PeerIP)
	for _, direction := range f.Directions() {
		request := labelpolicy.Request{Pod: own, Interface: f.Interface, Inbound: direction == policy.In, Peer: f.PeerIP, ServiceID: f.Service()}
		if !judge.Decide(&request).Allowed {
			return judge.Explain(&request), nil
		}
	}
	return "", nil
}

// newTrial makes do with what the flows show, where the user may not list the cluster's networks or namespaces.
func (s *session) newTrial(ctx context.Context, proposed []unstructured.Unstructured, flows []workload.Flow) (*netpolicy.Trial, error) {
	const group = "/apis/k8s.cni.cncf.io/"
	existing, err := listOf[unstructured.Unstructured](ctx, s.cluster, group+"v1beta1", s.selection.namespace, "multi-networkpolicies")
	if apierrors.IsForbidden(err) {
		s.note("you may not list MultiNetworkPolicies, so this goes by the file alone")
	} else if err != nil && !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("listing the policies that are in force: %w", err)
	}

	networks, namespaces := map[nodeapi.NetworkName]bool{}, map[string]corev1.Namespace{}
	for _, f := range flows {
		networks[f.Network] = true
		for _, name := range []string{f.Namespace, cmp.Or(f.Other, f.Own).Namespace} {
			namespaces[name] = corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelMetadataName: name}}}
		}
	}
	definitions, _ := listOf[metav1.PartialObjectMetadata](ctx, s.cluster, group+"v1", "", "network-attachment-definitions")
	for _, d := range definitions {
		networks[nodeapi.NetworkName(d.Namespace+"/"+d.Name)] = true
	}
	listed, _ := listOf[corev1.Namespace](ctx, s.cluster, "/api/v1", "", "namespaces")
	for _, n := range listed {
		if _, isOfFlow := namespaces[n.Name]; isOfFlow {
			namespaces[n.Name] = n
		}
	}
	return netpolicy.NewTrial(existing, proposed, slices.Collect(maps.Values(namespaces)), slices.Collect(maps.Keys(networks)))
}
