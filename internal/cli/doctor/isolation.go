package doctor

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// isolation says where traffic that the gate does not see can cross between tenants.
func (r *report) isolation(name string, s *nodeapi.Scope) {
	i := s.Isolation
	if i == nil {
		return
	}
	if !s.InfiniBand && i.VLAN == 0 && s.PKey.Partition() != mad.DefaultPKey.Partition() {
		r.Add(nodeapi.Warn, name, `give each partition's network a "vlan" of its own, unless the switches keep the tenants apart`,
			"it has P_Key %v and no VLAN; on RoCE only the agents then keep the partition apart, and not its TCP and UDP", s.PKey)
	}
	switch {
	case i.SharedDevice:
		r.Add(nodeapi.Warn, name, "give each pod a VF of its own",
			"%s is shared: other pods that have it can send from this pod's addresses, and its traffic is not counted by pod", s.RDMADevice)
	case !i.Exclusive:
		r.Add(nodeapi.Warn, name, "give /dev/infiniband to no pod; or, but for Soft-RoCE, run before any pod starts: rdma system set netns exclusive",
			"%s can be opened by any pod that is privileged or has all of /dev/infiniband, since the node's RDMA namespace mode is shared", s.RDMADevice)
	}
}
