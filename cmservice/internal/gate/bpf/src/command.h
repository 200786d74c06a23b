// Reads a verbs ioctl from its program's memory. Another thread can change that afterwards, and a
// program can lay it out in ways that rdma-core does not. What is missed here is left to the second check.
#pragma once

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "decide.h"

// rdma-core gives the commands that matter here five attributes at most.
enum { MAX_ATTRIBUTES = 5 };

struct command {
	__u16 object;
	__u16 method;
	// For INVOKE_WRITE, the classic command without its flag for "extended".
	__u64 write_command;
	// The program's input for the core and for the driver, or NULL.
	const void *input;
	const void *driver_input;
};

static __always_inline bool read_command(struct command *command, const struct ib_uverbs_ioctl_hdr *user)
{
	struct ib_uverbs_ioctl_hdr header;
	struct ib_uverbs_attr attributes[MAX_ATTRIBUTES];

	if (bpf_probe_read_user(&header, sizeof(header), user))
		return false;
	command->object = header.object_id;
	command->method = header.method_id;
	if (header.object_id != UVERBS_OBJECT_DEVICE)
		return true;
	__u64 count = header.num_attrs;
	if (count > MAX_ATTRIBUTES)
		count = MAX_ATTRIBUTES;
	__builtin_memset(attributes, 0xff, sizeof(attributes));
	if (bpf_probe_read_user(attributes, count * sizeof(attributes[0]), user->attrs))
		return false;
	for (int i = 0; i < MAX_ATTRIBUTES; i++) {
		if (attributes[i].attr_id == UVERBS_ATTR_WRITE_CMD)
			command->write_command = attributes[i].data & ~(__u64)IB_USER_VERBS_CMD_FLAG_EXTENDED;
		if (attributes[i].attr_id == UVERBS_ATTR_CORE_IN)
			command->input = (const void *)attributes[i].data;
		if (attributes[i].attr_id == UVERBS_ATTR_UHW_IN)
			command->driver_input = (const void *)attributes[i].data;
	}
	return true;
}

static __always_inline bool is_write_command(const struct command *command, __u64 which)
{
	bool is_invoke_write = command->object == UVERBS_OBJECT_DEVICE && command->method == UVERBS_METHOD_INVOKE_WRITE;

	return is_invoke_write && command->write_command == which;
}

static __always_inline bool opens_devx_context(const struct command *command)
{
	bool is_method = command->object == UVERBS_OBJECT_DEVICE && command->method == UVERBS_METHOD_GET_CONTEXT;
	const struct mlx5_ib_alloc_ucontext_req_v2 *request = command->driver_input;
	__u32 flags;

	if (!is_method && !is_write_command(command, IB_USER_VERBS_CMD_GET_CONTEXT))
		return false;
	if (!request || bpf_probe_read_user(&flags, sizeof(flags), &request->flags))
		return false;
	return flags & MLX5_IB_ALLOC_UCTX_DEVX;
}

static __always_inline bool uses_devx_object(const struct command *command)
{
	return command->object == MLX5_IB_OBJECT_DEVX_OBJ && command->method != MLX5_IB_METHOD_DEVX_OBJ_DESTROY;
}

// find_object follows a file's xarray of handles. An entry whose low bits are 2 is a node of 64 more.
static __always_inline const void *find_object(const struct ib_uverbs_file *file, __u32 handle)
{
	enum { LOW_BITS = 3, NODE_MARK = 2, SLOT_MASK = 63, MAX_DEPTH = 6 };
	unsigned long entry = (unsigned long)BPF_CORE_READ(file, idr.xa_head);

	for (int depth = 0; depth < MAX_DEPTH && (entry & LOW_BITS) == NODE_MARK; depth++) {
		const struct xa_node *node = (const struct xa_node *)(entry - NODE_MARK);
		void *const *slots = __builtin_preserve_access_index(&node->slots[0]);
		__u32 slot = (handle >> BPF_CORE_READ(node, shift)) & SLOT_MASK;

		bpf_probe_read_kernel(&entry, sizeof(entry), slots + slot);
	}
	return BPF_CORE_READ((const struct ib_uobject *)entry, object);
}

static __always_inline void read_qp_address(struct address *address, const struct ib_uverbs_qp_dest *dest)
{
	__builtin_memcpy(address->gid, dest->dgid, sizeof(address->gid));
	address->lid = dest->dlid;
	address->port = dest->port_num;
	address->source = dest->sgid_index;
	address->is_global = dest->is_global;
}

static __always_inline void read_modify_qp(struct call *call, const struct device *device, const struct ib_uverbs_file *file, const void *input)
{
	// The extended command begins with the classic one.
	struct ib_uverbs_modify_qp request;
	struct change change = {};

	if (bpf_probe_read_user(&request, sizeof(request), input))
		return;
	change.mask = request.attr_mask;
	change.state = request.qp_state;
	change.remote_qpn = request.dest_qp_num;
	read_qp_address(&change.primary, &request.dest);
	read_qp_address(&change.alternate, &request.alt_dest);
	if (device->refuses_devx) {
		const struct ib_qp *qp = find_object(file, request.qp_handle);

		change.is_dc = BPF_CORE_READ(qp, qp_type) == IB_QPT_DRIVER;
	}
	describe_change(call, device, &change);
}

static __always_inline void read_create_ah(struct call *call, const struct device *device, const struct ib_uverbs_create_ah *request)
{
	struct ib_uverbs_ah_attr attr;
	struct address address;

	if (bpf_probe_read_user(&attr, sizeof(attr), &request->attr))
		return;
	__builtin_memcpy(address.gid, attr.grh.dgid, sizeof(address.gid));
	address.lid = attr.dlid;
	address.port = attr.port_num;
	address.source = attr.grh.sgid_index;
	address.is_global = attr.is_global;
	describe_address_handle(call, device, &address);
}
