package ucmabi

import (
	"fmt"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// inC has each C structure, its Go type, and C's names for that type's fields in their order.
// InfiniBand is in no header of the kernel's, and WriteEventArgs only in the newest.
var inC = []struct {
	name   string
	value  any
	fields string
}{
	{"sockaddr_in", Inet4{}, "sin_family sin_port sin_addr"},
	{"sockaddr_in6", Inet6{}, "sin6_family sin6_port sin6_addr sin6_scope_id"},
	{"rdma_ucm_cmd_hdr", Header{}, "cmd in out"},
	{"rdma_ucm_destroy_id", Question{}, "response id reserved"},
	{"rdma_ucm_query", Question{}, "response id option"},
	{"rdma_ucm_init_qp_attr", Question{}, "response id qp_state"},
	{"rdma_ucm_migrate_id", Question{}, "response id fd"},
	{"rdma_ucm_resolve_route", Order{}, "id timeout_ms"},
	{"rdma_ucm_listen", Order{}, "id backlog"},
	{"rdma_ucm_notify", Order{}, "id event"},
	{"rdma_ucm_create_id", CreateIDArgs{}, "uid response ps qp_type"},
	{"rdma_ucm_bind_ip", BindIPArgs{}, "addr id"},
	{"rdma_ucm_bind", BindArgs{}, "id addr_size reserved addr"},
	{"rdma_ucm_resolve_ip", ResolveIPArgs{}, "src_addr dst_addr id timeout_ms"},
	{"rdma_ucm_resolve_addr", ResolveAddrArgs{}, "id timeout_ms src_size dst_size reserved src_addr dst_addr"},
	{"rdma_ucm_conn_param", ConnParam{}, "qp_num qkey private_data private_data_len srq responder_resources initiator_depth " +
		"flow_control retry_count rnr_retry_count valid"},
	{"rdma_ucm_connect", ConnectArgs{}, "conn_param id ece"},
	{"rdma_ucm_accept", AcceptArgs{}, "uid conn_param id ece"},
	{"rdma_ucm_ece", ConnectArgs{}.ECE, "vendor_id attr_mod"},
	{"rdma_ucm_reject", RejectArgs{}, "id private_data_len reason private_data"},
	{"rdma_ucm_set_option", SetOptionArgs{}, "optval id level optname optlen"},
	{"rdma_ucm_join_ip_mcast", JoinIPArgs{}, "response uid addr id"},
	{"rdma_ucm_join_mcast", JoinArgs{}, "response uid id addr_size join_flags addr"},
	{"ib_uverbs_ah_attr", AddressVector{}, "grh.dgid grh.flow_label grh.sgid_index grh.hop_limit grh.traffic_class " +
		"dlid sl static_rate is_global port_num"},
	{"rdma_ucm_ud_param", DatagramParam{}, "qp_num qkey ah_attr private_data private_data_len"},
	{"rdma_ucm_event_resp", EventResponse{}, "uid id event status param.ud ece"},
	{"ib_uverbs_qp_attr", QPAttributes{}, "qp_attr_mask qp_state path_mtu qkey rq_psn sq_psn dest_qp_num qp_access_flags ah_attr " +
		"pkey_index max_rd_atomic max_dest_rd_atomic port_num timeout retry_cnt rnr_retry"},
	{"rdma_ucm_query_addr_resp", AddrResponse{}, "node_guid port_num pkey src_size dst_size src_addr dst_addr ibdev_index"},
	{"rdma_ucm_query_path_resp", PathsResponse{}, "num_paths"},
	{"ib_path_rec_data", PathData{}, "flags path_rec"},
	{"ib_user_path_rec", UserPath{}, "dgid sgid dlid slid flow_label reversible mtu pkey hop_limit traffic_class sl " +
		"mtu_selector rate_selector rate packet_life_time_selector packet_life_time"},
	{"rdma_ucm_query_route_resp", RouteResponse{}, "node_guid ib_route[0] src_addr dst_addr num_paths port_num ibdev_index"},
}

// The C compiler is given each size and offset as an assertion.
func TestLayoutsAreTheKernels(t *testing.T) {
	harness.Need(t, "cc")
	var source strings.Builder
	source.WriteString("#include <stddef.h>\n#include <netinet/in.h>\n#define _LINUX_IN6_H\n#include <rdma/rdma_user_cm.h>\n")
	assert := func(format string, args ...any) {
		fmt.Fprintf(&source, "_Static_assert(%s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	for _, c := range inC {
		goType, names := reflect.TypeOf(c.value), strings.Fields(c.fields)
		assert("sizeof(struct %s) == %d", c.name, goType.Size())
		for field := range goType.Fields() {
			if field.Name == "_" {
				continue
			}
			assert("offsetof(struct %s, %s) == %d", c.name, names[0], field.Offset)
			assert("sizeof(((struct %s *)0)->%s) == %d", c.name, names[0], field.Type.Size())
			names = names[1:]
		}
		harness.Equal(t, "the names left over of "+c.name, names, []string{})
	}
	for command := range ResolveIBService {
		assert("RDMA_USER_CM_CMD_%v == %d", command, uint32(command))
	}
	compiler := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	compiler.Stdin = strings.NewReader(source.String())
	if out, err := compiler.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
