package view

import (
	"cmp"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// FlowHeader is for FlowRow, and FlowWidths for a watch.
var (
	FlowHeader = Row{"FIRST", "LAST", "POD", "WAY", "PEER", "SERVICE", "VERDICT", "QPS", "CM", "PROCESS", "RULE"}
	FlowWidths = []int{8, 8, 24, 4, 36, 14, 10, 5, 3, 24, 0}
)

// The help of both command lines.
const (
	FlowsHelp      = "List who has talked to whom, with or without a CM, also of pods that are gone"
	DeniedHelp     = "only what was denied, or would be without audit mode"
	WatchFlowsHelp = "go on, with a line whenever a flow has new QPs; in JSON, an object on each line"
)

// FlowRow goes under FlowHeader.
func FlowRow(f *nodeapi.Flow) Row {
	first, last, qps := Clock(f.First), Clock(f.Last), number(f.QPs)
	if f.Verdict == nodeapi.Lost {
		return Row{first, last, cmp.Or(f.String(), "(node)"), "", "", "", string(f.Verdict), qps, "", "", f.Rule}
	}
	usedCM := "no"
	if f.UsedCM {
		usedCM = "yes"
	}
	return Row{first, last, f.String(), cmp.Or(f.Direction, "both"), peerName(f.Peer, f.PeerPod), ServiceName(f),
		string(f.Verdict), qps, usedCM, processName(f.Process), f.Rule}
}

// ServiceName gives the kind of QP for a flow without a CM, which has no service.
func ServiceName(f *nodeapi.Flow) string {
	switch {
	case !f.UsedCM && f.Kind == nodeapi.Connected:
		return "connected QP"
	case !f.UsedCM:
		return string(f.Kind)
	case f.ServiceID == 0:
		return "other ports"
	case f.Kind == nodeapi.Multicast:
		return "multicast, " + f.ServiceID.String()
	}
	return f.ServiceID.String()
}
