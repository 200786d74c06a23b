package labelpolicy

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

func (j *Judge) withoutAudited() *Judge {
	enforced := &Judge{table: j.table, interfaces: map[interfaceKey]*Interface{}, holders: j.holders, asWritten: j}
	for key, written := range j.interfaces {
		local := *written
		local.Policies = slices.DeleteFunc(slices.Clone(local.Policies), func(index int) bool { return j.table.Policies[index].Audit })
		enforced.interfaces[key] = &local
	}
	return enforced
}

// AsWritten gives the verdicts that the policies would give if none were in audit mode.
func (j *Judge) AsWritten() *Judge {
	if j != nil && j.asWritten != nil {
		return j.asWritten
	}
	return j
}

// Audited names the policies in audit mode that select an interface.
func (j *Judge) Audited(pod nodeapi.Identity, ifName string) (names []string) {
	if j == nil || j.asWritten == nil {
		return nil
	}
	local := j.asWritten.interfaces[interfaceKey{pod, ifName}]
	if local == nil {
		return nil
	}
	for _, index := range local.Policies {
		if p := &j.table.Policies[index]; p.Audit {
			names = append(names, p.Name)
		}
	}
	return names
}
