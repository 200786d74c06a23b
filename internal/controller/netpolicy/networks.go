package netpolicy

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// PolicyForAnnotation names the networks that a policy applies to.
const PolicyForAnnotation = "k8s.v1.cni.cncf.io/policy-for"

// maxPolicyFor bounds the entries of that annotation.
const maxPolicyFor = 256

// readPolicyFor keeps one entry too many, so that resolve sees that there are more.
func readPolicyFor(annotation string) (entries []string) {
	for entry := range strings.SplitSeq(annotation, ",") {
		// The packet filters ignore spaces too.
		entry = strings.Join(strings.Fields(entry), "")
		if entry != "" && len(entries) <= maxPolicyFor {
			entries = append(entries, strings.Clone(entry[:min(len(entry), maxNetworkName+1)]))
		}
	}
	return entries
}

type networkSet map[nodeapi.NetworkName]bool

// matching gives the members whose namespace and name fit a pattern in any letter case, in no order.
func (s networkSet) matching(pattern string) (found []nodeapi.NetworkName) {
	pattern = strings.ToLower(pattern)
	for network := range s {
		// A pattern that is not valid matches nothing.
		if fits, _ := path.Match(pattern, strings.ToLower(string(network))); fits {
			found = append(found, network)
		}
	}
	return found
}

// directory tells which networks an entry of policy-for means.
type directory struct {
	// declared are the cluster's NetworkAttachmentDefinitions, and the networks of its DeviceClasses.
	declared networkSet
	// usedIn has, by namespace, the networks that its pods are on. A pod's annotations
	// are its author's word, so they count only for policies of the same namespace.
	usedIn map[string]networkSet
}

func (d *directory) noteUse(namespace string, network nodeapi.NetworkName) {
	if d.usedIn[namespace] == nil {
		d.usedIn[namespace] = networkSet{}
	}
	d.usedIn[namespace][network] = true
}

// lookup is empty for an entry that names no network. An entry without a namespace means the policy's
// own, if that declares such a network, and otherwise the networks of that name wherever they are.
func (d *directory) lookup(namespace, entry string) []nodeapi.NetworkName {
	exact := networkName(namespace, entry)
	if d.declared[exact] {
		return []nodeapi.NetworkName{exact}
	}
	pattern := entry
	if !strings.Contains(entry, "/") {
		pattern = "*/" + entry
	}
	return append(d.usedIn[namespace].matching(pattern), d.declared.matching(pattern)...)
}

// resolved is a policy in the two forms that it may take on an interface.
type resolved struct {
	// named is for the networks that it names.
	named *policy
	// closed is for every other network, which a mistaken entry may have meant. It is nil if none is mistaken.
	closed *policy
}

func (d *directory) resolve(p *policy) resolved {
	named := *p
	var problem string
	for _, entry := range p.policyFor {
		networks := d.lookup(p.Namespace, entry)
		if len(networks) == 0 && problem == "" {
			problem = fmt.Sprintf("for the network %.80q, which does not exist: correct its annotation %s",
				entry, PolicyForAnnotation)
		}
		named.networks = append(named.networks, networks...)
	}
	slices.Sort(named.networks)
	named.networks = slices.Compact(named.networks)
	switch {
	case len(p.policyFor) == 0:
		problem = "for no network: name one in the annotation " + PolicyForAnnotation
	case len(p.policyFor) > maxPolicyFor:
		problem = fmt.Sprintf("over the limit of %d networks: use a pattern such as rail*", maxPolicyFor)
	case problem == "":
		return resolved{named: &named}
	}
	return resolved{named: &named, closed: p.allowingNothing(problem)}
}

// formFor is nil if the policy has no say on an interface that is on one of the networks.
func (r resolved) formFor(networks []nodeapi.NetworkName) *policy {
	if slices.ContainsFunc(networks, func(n nodeapi.NetworkName) bool { return slices.Contains(r.named.networks, n) }) {
		return r.named
	}
	return r.closed
}

// allowingNothing gives a policy that restricts the same directions, and has no rule.
func (p *policy) allowingNothing(problem string) *policy {
	return &policy{ObjectMeta: p.ObjectMeta, problem: problem, isAudited: p.isAudited,
		restrictsIngress: p.restrictsIngress, restrictsEgress: p.restrictsEgress}
}

// networkName completes a name that lacks its namespace.
func networkName(namespace, name string) nodeapi.NetworkName {
	if strings.Contains(name, "/") {
		return nodeapi.NetworkName(name)
	}
	return nodeapi.NetworkName(path.Join(namespace, name))
}
