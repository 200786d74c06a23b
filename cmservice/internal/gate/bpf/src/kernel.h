// The kernel's own structures, with only the fields that the gate reads. The loader finds
// each field's offset in the running kernel's BTF, so the order here means nothing.
#pragma once

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/errno.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ns_common {
	unsigned int inum;
};

struct net {
	struct ns_common ns;
	__u64 net_cookie;
};

struct nsproxy {
	struct net *net_ns;
};

struct file {
	void *private_data;
};

struct fdtable {
	unsigned int max_fds;
	struct file **fd;
};

struct files_struct {
	struct fdtable *fdt;
};

struct task_struct {
	struct task_struct *group_leader;
	struct nsproxy *nsproxy;
	struct files_struct *files;
	char comm[16];
};

struct ib_device {
	__u32 index;
};

struct ib_uverbs_device {
	struct ib_device *ib_dev;
};

struct xarray {
	void *xa_head;
};

struct xa_node {
	unsigned char shift;
	void *slots[64];
};

struct ib_uverbs_file {
	struct ib_uverbs_device *device;
	struct xarray idr;
};

struct ib_uobject {
	struct ib_uverbs_file *ufile;
	void *object;
};

struct ib_uevent_object {
	struct ib_uobject uobject;
};

struct ib_uqp_object {
	struct ib_uevent_object uevent;
};

struct uverbs_attr_bundle {
	struct ib_uverbs_file *ufile;
};

enum ib_qp_type { IB_QPT_DRIVER = 0xff };
enum ib_qp_state { IB_QPS_RTR = 2, IB_QPS_RTS = 3 };

struct ib_qp {
	struct ib_device *device;
	struct ib_uqp_object *uobject;
	enum ib_qp_type qp_type;
	__u32 qp_num;
	__u32 port;
};

struct ib_pd {
	struct ib_device *device;
	struct ib_uobject *uobject;
};

union ib_gid {
	struct {
		__u64 subnet_prefix;
		__u64 interface_id;
	} global;
};

struct ib_global_route {
	union ib_gid dgid;
	__u8 sgid_index;
};

struct ib_ah_attr {
	__u16 dlid;
};

struct rdma_ah_attr {
	struct ib_global_route grh;
	__u32 port_num;
	__u8 ah_flags;
	struct ib_ah_attr ib;
};

struct ib_qp_attr {
	enum ib_qp_state qp_state;
	__u32 dest_qp_num;
	struct rdma_ah_attr ah_attr;
	struct rdma_ah_attr alt_ah_attr;
};

#pragma clang attribute pop

// From ib_verbs.h, uverbs_ioctl.h, signal.h and sched.h.
enum {
	IB_QP_STATE = 1 << 0,
	IB_QP_AV = 1 << 7,
	IB_QP_ALT_PATH = 1 << 14,
	IB_QP_DEST_QPN = 1 << 20,
	IB_AH_GRH = 1,
	UVERBS_IDR_ANY_OBJECT = 0xffff,
	UVERBS_ACCESS_NEW = 2,
	SIGKILL = 9,
	CLONE_NEWNET = 0x40000000,
};

// A function that returns a pointer gives its error as one of the last 4,095 addresses.
static __always_inline bool is_error(const void *pointer)
{
	return (unsigned long)pointer >= (unsigned long)-4095;
}
