package view

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// PrintDescription ends with the ladder of messages. more are rows to add to its table.
func PrintDescription(out io.Writer, d *nodeapi.Description, more ...Row) error {
	t, a := NewTable(out), &d.Attributes
	path := func(name string, r *cm.Route) {
		if !r.IsZero() {
			t.Add(name, fmt.Sprintf("%v -> %v, GID index %d, MTU %d, traffic class %d, SL %d, ACK timeout %d",
				r.LocalGID, r.RemoteGID, r.GIDIndex, r.MTU.Bytes(), r.TrafficClass, r.SL, r.AckTimeout))
		}
	}
	t.Add("Connection", fmt.Sprintf("%s, %s, %s side, %s wire mode", d.ID, d.Transport, d.Role, d.WireMode))
	t.Add("CM", string(d.CM))
	t.Add("State", strings.TrimSuffix(d.State.String()+": "+d.Outcome, ": "))
	t.Add("Pod", fmt.Sprintf("%s, %s on %s, P_Key %v", d.String(), d.Interface, cmp.Or(d.RDMADevice, "no RDMA device"), d.PKey))
	t.Add("Process", processName(d.Process))
	t.Add("Local", fmt.Sprintf("%s, QP %s, PSN %s", d.Local, hex24(d.LocalQPN), hex24(a.ReceivePSN)))
	t.Add("Remote", fmt.Sprintf("%s, QP %s, PSN %s, ID %s", d.Remote, hex24(d.RemoteQPN), hex24(a.SendPSN), remoteID(&d.Conn)))
	path("Path", &a.Primary)
	path("Alternate", &a.Alternate)
	t.Add("Limits", fmt.Sprintf("responder resources %d, initiator depth %d, retries %d, RNR retries %d", a.ResponderResources, a.InitiatorDepth, a.RetryCount, a.RNRRetryCount))
	t.Add("Started", d.Started.Local().Format("2006-01-02 15:04:05.000"))
	for _, row := range more {
		t.Add(row...)
	}
	if err := t.Flush(); err != nil {
		return err
	}
	fmt.Fprintf(out, "\n%13s  here%16speer\n", "", "")
	for _, r := range d.Ladder {
		label := " " + text.Safe(r.Message) + " "
		if r.Count > 1 {
			label += fmt.Sprintf("x%d ", r.Count)
		}
		arrow := "<---" + label + strings.Repeat("-", max(14-len(label), 1))
		if r.Sent {
			arrow = "----" + label + strings.Repeat("-", max(13-len(label), 1)) + ">"
		}
		fmt.Fprintf(out, "%10.3f ms    |%s|\n", r.Seconds*1000, arrow)
	}
	return nil
}

// PrintDisconnection says what disconnect has done.
func PrintDisconnection(out io.Writer, d *nodeapi.Description) error {
	_, err := fmt.Fprintf(out, "disconnecting %s from %s\n", text.Safe(d.ID), text.Safe(d.Remote))
	return err
}
