// The gate's programs. docs/architecture.md says how they work together.

#include "command.h"
#include "count.h"
#include "kill.h"
#include "pass.h"
#include "tell.h"

// The kernel gives its tracing helpers only to programs that declare a licence which is compatible with its own.
char gate_license[] SEC("license") = "Dual BSD/GPL";

// The loader's generator writes Go only for the types that a variable has.
const struct open_key *export_open_key __attribute__((unused));
const struct identity *export_identity __attribute__((unused));
const struct approval_key *export_approval_key __attribute__((unused));
const struct admission *export_admission __attribute__((unused));
const struct named_key *export_named_key __attribute__((unused));
const struct count_key *export_count_key __attribute__((unused));
const struct count *export_count __attribute__((unused));
const struct report *export_report __attribute__((unused));
const enum limit *export_limit __attribute__((unused));
const enum pseudo_qpn *export_pseudo_qpn __attribute__((unused));

// check_ioctl is the first check. It fails a call before the kernel has done anything.
static __always_inline int check_ioctl(struct file *file, unsigned long argument)
{
	struct caller caller = {};

	if (!find_caller(&caller))
		return 0;
	if (!caller.pod->is_restricted) {
		give_pass(NULL);
		return 0;
	}
	const struct ib_uverbs_file *verbs_file = BPF_CORE_READ(file, private_data);
	find_device(&caller, device_of_file(verbs_file));
	// A pass is not for one device, so the pod's other devices get none.
	if (!is_restricted(&caller))
		return 0;

	struct command command = {};
	if (!read_command(&command, (const struct ib_uverbs_ioctl_hdr *)argument))
		return 0;
	// rdma-core asks for DEVX whenever it opens an mlx5, and then tries again without. So this is not reported.
	if (caller.device.refuses_devx && opens_devx_context(&command))
		return -EACCES;

	struct call call = {};
	if (is_write_command(&command, IB_USER_VERBS_CMD_MODIFY_QP))
		read_modify_qp(&call, &caller.device, verbs_file, command.input);
	else if (is_write_command(&command, IB_USER_VERBS_CMD_CREATE_AH))
		read_create_ah(&call, &caller.device, command.input);
	else if (caller.device.refuses_devx && uses_devx_object(&command))
		describe_devx(&call, &caller.device);
	if (call.first.want == WANT_NOTHING && call.alternate.want == WANT_NOTHING)
		return 0;

	const struct claim *denied = find_denied(&caller, &call);
	if (denied) {
		tell(caller.id, denied, OUTCOME_REFUSED);
		count_call(caller.id, denied, true);
		return -EACCES;
	}
	give_pass(&call);
	return 0;
}

// Every ioctl of the node passes one of these two.
SEC("lsm/file_ioctl")
int BPF_PROG(refuse, struct file *file, unsigned int request, unsigned long argument, int earlier_result)
{
	if (request != RDMA_VERBS_IOCTL || earlier_result)
		return earlier_result;
	return check_ioctl(file, argument);
}

SEC("fmod_ret/security_file_ioctl")
int BPF_PROG(refuse_traced, struct file *file, unsigned int request, unsigned long argument, int earlier_result)
{
	if (request != RDMA_VERBS_IOCTL || earlier_result)
		return earlier_result;
	return check_ioctl(file, argument);
}

volatile bool has_lsm_run;

// The loader attaches this for a moment, to learn which of the two it needs.
SEC("lsm/file_ioctl")
int BPF_PROG(try_lsm, struct file *file, unsigned int request, unsigned long argument, int earlier_result)
{
	has_lsm_run = true;
	return earlier_result;
}

// verify is the second check, of the kernel's own copy of a call. It can no longer fail the call.
// It reports whether the caller lives on.
static __always_inline bool verify(const struct caller *caller, const struct call *call, const struct ib_uverbs_file *file)
{
	const struct claim *denied = find_denied(caller, call);

	if (!denied) {
		note_named(caller, &call->first);
		note_named(caller, &call->alternate);
	} else if (use_pass(call)) {
		tell(caller->id, denied, OUTCOME_OVERTAKEN);
	} else {
		kill_holders(caller->id, file);
		tell(caller->id, denied, OUTCOME_KILLED);
		count_call(caller->id, denied, true);
		return false;
	}
	return true;
}

static __always_inline void read_kernel_address(struct address *address, const struct rdma_ah_attr *attr)
{
	__u64 halves[2] = { attr->grh.dgid.global.subnet_prefix, attr->grh.dgid.global.interface_id };

	__builtin_memcpy(address->gid, halves, sizeof(address->gid));
	address->lid = attr->ib.dlid;
	address->port = attr->port_num;
	address->source = attr->grh.sgid_index;
	address->is_global = attr->ah_flags & IB_AH_GRH;
}

// This runs once the QP has its peer. So either it sees a gate that has closed, or the agent that has closed it sees the QP.
SEC("fexit/ib_modify_qp_with_udata")
int BPF_PROG(verify_qp, struct ib_qp *qp, struct ib_qp_attr *attr, int mask, void *udata, int result)
{
	struct caller caller = {};
	struct change change = {};
	struct call call = {};

	if (result || !find_caller(&caller) || !find_device(&caller, qp->device->index))
		return 0;
	change.mask = mask;
	change.state = attr->qp_state;
	change.remote_qpn = attr->dest_qp_num;
	change.is_dc = caller.device.refuses_devx && qp->qp_type == IB_QPT_DRIVER;
	read_kernel_address(&change.primary, &attr->ah_attr);
	read_kernel_address(&change.alternate, &attr->alt_ah_attr);
	describe_change(&call, &caller.device, &change);
	// Linux 6.1's verifier does not know the type of uobject, and lets no program follow it directly.
	if (!verify(&caller, &call, BPF_CORE_READ(qp, uobject, uevent.uobject.ufile)))
		return 0;
	if (count_passed(&caller, &call.first))
		note_peer(qp, &call.first);
	count_passed(&caller, &call.alternate);
	return 0;
}

SEC("fexit/rdma_create_user_ah")
int BPF_PROG(verify_ah, struct ib_pd *pd, struct rdma_ah_attr *attr, void *udata, void *result)
{
	struct caller caller = {};
	struct address address;
	struct call call = {};

	if (is_error(result) || !find_caller(&caller) || !find_device(&caller, pd->device->index))
		return 0;
	read_kernel_address(&address, attr);
	describe_address_handle(&call, &caller.device, &address);
	if (verify(&caller, &call, pd->uobject->ufile))
		count_passed(&caller, &call.first);
	return 0;
}

// The kernel looks up a method's objects here. Only DEVX's methods take an object of any type.
SEC("fentry/uverbs_get_uobject_from_file")
int BPF_PROG(verify_devx, __u16 object, int access, __s64 handle, struct uverbs_attr_bundle *attrs)
{
	bool makes_devx_object = object == MLX5_IB_OBJECT_DEVX_OBJ && access == UVERBS_ACCESS_NEW;
	struct caller caller = {};
	struct call call = {};

	if (!makes_devx_object && object != UVERBS_IDR_ANY_OBJECT)
		return 0;
	const struct ib_uverbs_file *file = BPF_CORE_READ(attrs, ufile);
	if (!find_caller(&caller) || !find_device(&caller, device_of_file(file)) || !caller.device.refuses_devx)
		return 0;
	describe_devx(&call, &caller.device);
	verify(&caller, &call, file);
	return 0;
}

SEC("fexit/ib_attach_mcast")
int BPF_PROG(count_group, struct ib_qp *qp, union ib_gid *gid, __u16 lid, int result)
{
	struct caller caller = {};
	struct address address = { .lid = lid, .port = qp->port, .is_global = true };
	struct call call = {};

	// IPoIB attaches QPs too, and those are no program's.
	if (result || !BPF_CORE_READ(qp, uobject) || !find_caller(&caller) || !find_device(&caller, qp->device->index))
		return 0;
	bpf_probe_read_kernel(address.gid, sizeof(address.gid), gid);
	describe_address_handle(&call, &caller.device, &address);
	call.first.want = WANT_GROUP;
	count_passed(&caller, &call.first);
	return 0;
}

// Only the kernel's own clients call this. The agent then asks the kernel's CM whose the QP is.
SEC("fexit/ib_modify_qp")
int BPF_PROG(tell_kernel_qp, struct ib_qp *qp, struct ib_qp_attr *attr, int mask, int result)
{
	struct claim claim = { .to.device = qp->device->index, .want = WANT_CONNECTION };

	if (!result && (mask & IB_QP_AV))
		tell(NO_POD, &claim, OUTCOME_KERNEL_QP);
	return 0;
}

SEC("fentry/ib_destroy_qp_user")
int BPF_PROG(forget_qp, struct ib_qp *qp)
{
	struct qp_key key = { .device = qp->device->index, .qpn = qp->qp_num };

	bpf_map_delete_elem(&qp_peers, &key);
	return 0;
}

// A pod needs no privilege to make a network namespace. One that it makes is its own as well.
SEC("fexit/copy_net_ns")
int BPF_PROG(follow_namespace, __u64 flags, void *user_namespace, struct net *old, struct net *made)
{
	struct caller caller = {};

	if (!(flags & CLONE_NEWNET) || !find_pod(old->net_cookie, &caller))
		return 0;
	// This is zero if the call has failed, and so has returned no address.
	__u64 cookie = BPF_CORE_READ(made, net_cookie);
	if (!cookie)
		return 0;
	struct made_namespace entry = { .pod = caller.id, .inode = BPF_CORE_READ(made, ns.inum) };
	if (bpf_map_update_elem(&made_namespaces, &cookie, &entry, BPF_ANY) && caller.pod->is_restricted)
		bpf_send_signal(SIGKILL);
	return 0;
}

SEC("fentry/__put_net")
int BPF_PROG(forget_namespace, struct net *net)
{
	__u64 cookie = net->net_cookie;

	bpf_map_delete_elem(&made_namespaces, &cookie);
	return 0;
}
