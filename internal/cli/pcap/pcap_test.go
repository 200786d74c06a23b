package pcap

import (
	"bytes"
	"os/exec"
	"testing"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// The system tests check RoCE captures against the real wire.
func TestTsharkReadsInfiniBand(t *testing.T) {
	Need(t, "tshark")
	var file bytes.Buffer
	var msg mad.MAD
	(&mad.DREP{}).Encode(&msg)
	OK(t, Must(NewWriter(&file))(t).Write(&nodeapi.Packet{Time: time.Now(), Sent: true, PKey: 0x8001, LocalLID: 3, RemoteLID: 4, MAD: msg[:]}))
	cmd := exec.Command("tshark", "-r", "-", "-T", "fields", "-e", "infiniband.lrh.slid", "-e", "infiniband.lrh.dlid", "-e", "infiniband.bth.p_key", "-e", "infiniband.mad.attributeid", "-e", "_ws.malformed")
	cmd.Stdin = &file
	Equal(t, "the fields", string(Must(cmd.Output())(t)), "3\t4\t32769\t0x0016\t\n")
}
