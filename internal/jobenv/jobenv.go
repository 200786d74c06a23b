// Package jobenv says what NCCL, UCX and NVSHMEM must be told to use a pod's interfaces. They ask no
// CM, so nothing else gives them the right device, GID, partition, traffic class and service level.
package jobenv

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// setting is a value that the libraries take once, for all their devices.
type setting struct {
	names []string
	what  string
	// of is empty for a scope that needs none.
	of func(*nodeapi.Scope) string
	// cares is false for a scope that any value suits.
	cares func(*nodeapi.Scope) bool
}

func onRoCE(s *nodeapi.Scope) bool       { return !s.InfiniBand }
func onInfiniBand(s *nodeapi.Scope) bool { return s.InfiniBand }
func always(*nodeapi.Scope) bool         { return true }

var gidIndexNames = []string{"NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX", "NVSHMEM_IB_GID_INDEX"}

var settings = []setting{
	{gidIndexNames, "GID index", gidIndex, onRoCE},
	{[]string{"NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS", "NVSHMEM_IB_TRAFFIC_CLASS"}, "traffic class", trafficClass, always},
	{[]string{"NCCL_IB_SL", "UCX_IB_SL", "NVSHMEM_IB_SL"}, "service level", serviceLevel, always},
	// NCCL takes the index in the port's table, and UCX the partition itself.
	{[]string{"NCCL_IB_PKEY"}, "P_Key index", func(s *nodeapi.Scope) string { return strconv.Itoa(int(s.PKeyIndex)) }, always},
	{[]string{"UCX_IB_PKEY"}, "partition", func(s *nodeapi.Scope) string { return fmt.Sprintf("0x%x", uint16(s.PKey)&0x7fff) }, onInfiniBand},
}

// gidIndex is that of the interface's own IPv4 address, or else of its IPv6 one. It is empty if it has neither.
func gidIndex(s *nodeapi.Scope) string {
	var index string
	for _, a := range s.Addresses {
		switch {
		case a.Interface != "" || !a.IP.IsGlobalUnicast():
		case a.IP.Is4():
			return strconv.Itoa(int(a.GIDIndex))
		case index == "":
			index = strconv.Itoa(int(a.GIDIndex))
		}
	}
	return index
}

func trafficClass(s *nodeapi.Scope) string {
	if s.TrafficClass == nil {
		return ""
	}
	return strconv.Itoa(int(*s.TrafficClass))
}

// serviceLevel leaves zero out. That is every library's default, but that UCX may then choose one with adaptive routing.
func serviceLevel(s *nodeapi.Scope) string {
	if s.ServiceLevel == nil || *s.ServiceLevel == 0 {
		return ""
	}
	return strconv.Itoa(int(*s.ServiceLevel))
}

// isPlainName keeps out what would mean more than a name in a list of devices. A pod with NET_ADMIN can rename its own.
func isPlainName(name string) bool {
	return !strings.ContainsFunc(name, func(r rune) bool {
		return (r < '0' || r > '9') && (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && !strings.ContainsRune("_-.", r)
	})
}

// For leaves out a setting on which the pod's interfaces differ, since any value would be wrong for one of them.
func For(pod *nodeapi.Pod) nodeapi.Env {
	env := nodeapi.Env{Identity: pod.Identity, Variables: []nodeapi.Variable{}}
	note := func(format string, args ...any) { env.Notes = append(env.Notes, fmt.Sprintf(format, args...)) }
	var scopes []*nodeapi.Scope
	var ports []string
	for i := range pod.Scopes {
		switch s := &pod.Scopes[i]; {
		case s.Port == 0:
			note("%s is left out: it has no RDMA device", s.Interface)
		case !isPlainName(s.RDMADevice):
			note("%s is left out: its device's name, %q, cannot stand in a list", s.Interface, s.RDMADevice)
		default:
			scopes = append(scopes, s)
		}
	}
	if len(scopes) == 0 {
		return env
	}
	// The order of attachments changes with a restart of the agent.
	slices.SortFunc(scopes, func(a, b *nodeapi.Scope) int { return strings.Compare(a.Interface, b.Interface) })
	for _, s := range scopes {
		if port := fmt.Sprintf("%s:%d", s.RDMADevice, s.Port); !slices.Contains(ports, port) {
			ports = append(ports, port)
		}
	}
	// Without "=", NCCL takes a name for a prefix, and mlx5_1 for mlx5_10 too.
	list := strings.Join(ports, ",")
	env.Variables = append(env.Variables, nodeapi.Variable{Name: "NCCL_IB_HCA", Value: "=" + list},
		nodeapi.Variable{Name: "UCX_NET_DEVICES", Value: list}, nodeapi.Variable{Name: "NVSHMEM_HCA_LIST", Value: list})
	for _, s := range scopes {
		if s.InfiniBand && s.ServiceLevel == nil {
			note("the service level of %s is not known: the subnet administrator has not said", s.Interface)
		}
	}
	for _, setting := range settings {
		values, each := setting.valuesOf(scopes)
		if len(values) > 1 {
			note("%s not set: the interfaces differ in their %s (%s)", strings.Join(setting.names, ", "), setting.what, strings.Join(each, ", "))
			continue
		}
		for _, name := range setting.names {
			if len(values) == 1 && values[0] != "" {
				env.Variables = append(env.Variables, nodeapi.Variable{Name: name, Value: values[0]})
			}
		}
	}
	return env
}

// valuesOf lists the distinct values, and each interface's in words.
func (s *setting) valuesOf(scopes []*nodeapi.Scope) (values, each []string) {
	for _, scope := range scopes {
		if !s.cares(scope) {
			continue
		}
		value := s.of(scope)
		each = append(each, scope.Interface+" has "+cmp.Or(value, "none"))
		if !slices.Contains(values, value) {
			values = append(values, value)
		}
	}
	return values, each
}

// Missing picks the variables that an environment of NAME=VALUE entries lacks. An empty value is the container's own choice too.
func Missing(variables []nodeapi.Variable, environment []string) []nodeapi.Variable {
	return slices.DeleteFunc(slices.Clone(variables), func(v nodeapi.Variable) bool {
		return slices.ContainsFunc(environment, func(entry string) bool { return strings.HasPrefix(entry, v.Name+"=") })
	})
}
