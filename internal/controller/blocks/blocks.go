// Package blocks gives a node a part of each subnet that no other node has, so that its CNI plugin
// can choose addresses alone. A block is a Lease that is named for it, so the API server lets one node
// create it, and Kubernetes frees it with that node.
package blocks

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// A block's Lease has its node's UID in nodeLabel, and the block in blockAnnotation.
const nodeLabel, blockAnnotation = "rdma-cm-plugin.io/block-of", "rdma-cm-plugin.io/block"

// blockOf asks the API server each time, for a node that was deleted has lost its blocks.
func (s *Server) blockOf(ctx context.Context, want *nodeapi.BlockRequest) (netip.Prefix, error) {
	s.allocating.Lock()
	defer s.allocating.Unlock()
	node, err := s.cfg.Client.CoreV1().Nodes().Get(ctx, s.cfg.Node, metav1.GetOptions{})
	if err != nil {
		return netip.Prefix{}, err
	}
	own, err := s.list(ctx, nodeLabel+"="+string(node.UID))
	if err != nil {
		return netip.Prefix{}, err
	}
	for _, block := range own {
		if block.Bits() == want.BlockBits() && want.Subnet.Contains(block.Addr()) && !overlapsAny(block, want.Exclude) {
			return block, nil
		}
	}
	return s.allocate(ctx, node, want)
}

func (s *Server) allocate(ctx context.Context, node *corev1.Node, want *nodeapi.BlockRequest) (netip.Prefix, error) {
	// Nodes that start together all want the first block. After each loss they choose among more.
	const growth, mostChoices = 8, 4096
	for choices := 1; ; choices = min(choices*growth, mostChoices) {
		others, err := s.list(ctx, fmt.Sprintf("%s,%[1]s!=%s", nodeLabel, node.UID))
		if err != nil {
			return netip.Prefix{}, err
		}
		free := freeBlocks(want, append(others, want.Exclude...), choices)
		if len(free) == 0 {
			return netip.Prefix{}, nodeapi.Errorf(http.StatusConflict,
				"%v has no block of %d addresses left for node %s: give the network a larger subnet",
				want.Subnet, want.AddressesPerNode, node.Name)
		}
		block := free[rand.IntN(len(free))]
		_, err = s.cfg.Client.CoordinationV1().Leases(s.cfg.Namespace).Create(ctx, leaseOf(block, node), metav1.CreateOptions{})
		if !apierrors.IsAlreadyExists(err) {
			return block, err
		}
	}
}

func (s *Server) list(ctx context.Context, selector string) (blocks []netip.Prefix, err error) {
	leases, err := s.cfg.Client.CoordinationV1().Leases(s.cfg.Namespace).List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, err
	}
	for _, lease := range leases.Items {
		block, err := netip.ParsePrefix(lease.Annotations[blockAnnotation])
		if err != nil {
			return nil, fmt.Errorf("the Lease %s/%s has no CIDR in its annotation %s: put it back, or delete the Lease",
				lease.Namespace, lease.Name, blockAnnotation)
		}
		blocks = append(blocks, block)
	}
	return blocks, nil
}

func leaseOf(block netip.Prefix, node *corev1.Node) *coordinationv1.Lease {
	address := strings.NewReplacer(".", "-", ":", "-").Replace(block.Addr().StringExpanded())
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Name:            fmt.Sprintf("rdma-block-%s-%d", address, block.Bits()),
			Labels:          map[string]string{nodeLabel: string(node.UID)},
			Annotations:     map[string]string{blockAnnotation: block.String()},
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}},
		},
		Spec: coordinationv1.LeaseSpec{HolderIdentity: &node.Name},
	}
}

func overlapsAny(block netip.Prefix, ranges []netip.Prefix) bool {
	return slices.ContainsFunc(ranges, block.Overlaps)
}

// freeBlocks gives the lowest ones, up to a number. It steps over a taken range at once, however large that is.
func freeBlocks(want *nodeapi.BlockRequest, taken []netip.Prefix, most int) (free []netip.Prefix) {
	for start := want.Subnet.Addr(); want.Subnet.Contains(start) && len(free) < most; {
		block := netip.PrefixFrom(start, want.BlockBits())
		passed := block
		obstacle := slices.IndexFunc(taken, block.Overlaps)
		if obstacle < 0 {
			free = append(free, block)
		} else if taken[obstacle].Bits() < block.Bits() {
			passed = taken[obstacle]
		}
		start = netipx.PrefixLastIP(passed).Next()
	}
	return free
}
