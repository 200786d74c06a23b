package stop

import (
	"fmt"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qpowner"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rdmadev"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestWhichQPsAreHidden(t *testing.T) {
	const typeRC, typeXRC = 2, 9
	honest, hider := nodeapi.Process{PID: 10}, nodeapi.Process{PID: 20}
	listed := func(number, remote mad.QPN, qpType uint8, maker nodeapi.Process) listedQP {
		qp := rdmadev.QP{Number: number, Remote: remote, Type: qpType}
		return listedQP{qpowner.QP{QP: qp, Owner: qpowner.Owner{Process: maker}}, 1}
	}
	kept := QP{Holders: []nodeapi.Process{honest}, Primary: access.Destination{Device: 1}, RemoteQPN: 50}
	onOtherDevice := kept
	onOtherDevice.Primary.Device = 2

	for name, c := range map[string]struct {
		listed []listedQP
		kept   QP
		want   string
	}{
		"the kept one":                       {[]listedQP{listed(1, 50, typeRC, honest)}, kept, "[]"},
		"one whose maker has exited":         {[]listedQP{listed(1, 50, typeRC, nodeapi.Process{})}, kept, "[]"},
		"one with the kept one's remote QPN": {[]listedQP{listed(1, 50, typeRC, hider), listed(2, 50, typeRC, honest)}, kept, "[1]"},
		"another remote QP":                  {[]listedQP{listed(1, 51, typeRC, honest)}, kept, "[1]"},
		"another device":                     {[]listedQP{listed(1, 50, typeRC, honest)}, onOtherDevice, "[1]"},
		"two whose remote QP is not listed":  {[]listedQP{listed(1, 0, typeXRC, honest), listed(2, 0, typeXRC, honest)}, kept, "[2]"},
	} {
		var numbers []uint32
		for _, qp := range unaccounted(c.listed, []QP{c.kept}) {
			numbers = append(numbers, uint32(qp.Number))
		}
		Equal(t, name, fmt.Sprint(numbers), c.want)
	}
}
