package jobenv

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// Stale describes the entries of an environment, each NAME=VALUE, that name what the pod does not have.
// A value that differs from For's, and is the pod's all the same, is the user's choice.
func Stale(pod *nodeapi.Pod, environment []string) (problems []string) {
	var gidIndexes, pkeyIndexes, devices []string
	for _, s := range pod.Scopes {
		if s.Port == 0 {
			continue
		}
		devices = append(devices, s.RDMADevice)
		pkeyIndexes = append(pkeyIndexes, strconv.Itoa(int(s.PKeyIndex)))
		for _, a := range s.Addresses {
			gidIndexes = append(gidIndexes, strconv.Itoa(int(a.GIDIndex)))
		}
	}
	for _, entry := range environment {
		name, value, _ := strings.Cut(entry, "=")
		check := func(what, named string, own []string) {
			if len(own) > 0 && !slices.Contains(own, named) {
				problems = append(problems, fmt.Sprintf("%s names the %s %s, and the pod has %s", name, what, named, strings.Join(slices.Compact(slices.Clone(own)), ", ")))
			}
		}
		switch {
		case slices.Contains(gidIndexNames, name) && isIndex(value):
			check("GID index", value, gidIndexes)
		case name == "NCCL_IB_PKEY" && isIndex(value):
			check("P_Key index", value, pkeyIndexes)
		default:
			for _, device := range devicesIn(name, value) {
				check("device", device, devices)
			}
		}
	}
	return problems
}

// isIndex leaves out "auto" and -1, which have the library choose.
func isIndex(value string) bool {
	_, err := strconv.ParseUint(value, 10, 16)
	return err == nil
}

// devicesIn lists the devices that a variable names in full and with a port, as For does.
func devicesIn(name, value string) (devices []string) {
	list, isExact := strings.CutPrefix(value, "=")
	isList := name == "UCX_NET_DEVICES" || name == "NVSHMEM_HCA_LIST" || name == "NCCL_IB_HCA" && isExact
	if !isList || strings.HasPrefix(list, "^") {
		return nil
	}
	for item := range strings.SplitSeq(list, ",") {
		if device, _, hasPort := strings.Cut(item, ":"); hasPort {
			devices = append(devices, device)
		}
	}
	return devices
}
