/*
 * Verbs objects but for queues. Programs use them through rdma-core's provider for Soft-RoCE,
 * which knows nothing of Ethernet once the kernel numbers its address handles. There are no
 * atomics, memory windows or fast registrations.
 */
#include <linux/module.h>
#include <linux/vmalloc.h>
#include <rdma/ib_umem.h>
#include <rdma/uverbs_ioctl.h>

#include "softib.h"

static bool reuse_numbers;
module_param(reuse_numbers, bool, 0644);
MODULE_PARM_DESC(reuse_numbers, "give a new QP the lowest free number, as some drivers do");

DEFINE_SPINLOCK(sib_lock);
DEFINE_IDR(sib_qps);
DEFINE_IDR(sib_ahs);
DEFINE_IDR(sib_mrs);
LIST_HEAD(sib_members);

struct sib_pd {
	struct ib_pd ib;
};

int sib_add_id(struct idr *idr, void *object, int first)
{
	sib_locked();
	if (reuse_numbers)
		return idr_alloc(idr, object, first, SIB_MAX_ID, GFP_ATOMIC);
	return idr_alloc_cyclic(idr, object, first, SIB_MAX_ID, GFP_ATOMIC);
}

static void remove_id(struct idr *idr, int id)
{
	sib_locked();
	idr_remove(idr, id);
}

int sib_respond(struct ib_udata *udata, void *response, size_t size)
{
	if (!udata)
		return 0;
	return udata->outlen < size ? -EINVAL : ib_copy_to_udata(udata, response, size);
}

static int query_device(struct ib_device *ib, struct ib_device_attr *attr, struct ib_udata *udata)
{
	*attr = (struct ib_device_attr){
		.sys_image_guid = ib->node_guid, .max_mr_size = ~0ULL, .page_size_cap = PAGE_SIZE,
		.device_cap_flags = IB_DEVICE_SYS_IMAGE_GUID | IB_DEVICE_RC_RNR_NAK_GEN | IB_DEVICE_PORT_ACTIVE_EVENT |
				    IB_DEVICE_AUTO_PATH_MIG,
		.kernel_cap_flags = IBK_LOCAL_DMA_LKEY | (to_dev(ib)->as_vf ? IBK_VIRTUAL_FUNCTION : 0),
		.max_qp = SIB_MAX_ID, .max_cq = SIB_MAX_ID, .max_mr = SIB_MAX_ID, .max_pd = SIB_MAX_ID, .max_ah = SIB_MAX_ID,
		.max_qp_wr = SIB_MAX_WR, .max_cqe = SIB_MAX_CQE,
		.max_send_sge = SIB_SGES, .max_recv_sge = SIB_SGES, .max_sge_rd = SIB_SGES,
		.max_qp_rd_atom = SIB_READS, .max_qp_init_rd_atom = SIB_READS, .max_res_rd_atom = SIB_MAX_ID,
		.max_mcast_grp = 256, .max_mcast_qp_attach = 256, .max_total_mcast_qp_attach = 65536,
		.max_srq = SIB_MAX_ID, .max_srq_wr = SIB_MAX_WR, .max_srq_sge = SIB_SGES,
		.max_pkeys = SIB_PKEYS, .local_ca_ack_delay = 16,
	};
	return 0;
}

static int query_port(struct ib_device *ib, u32 port_num, struct ib_port_attr *attr)
{
	struct sib_end *end = sib_end_at(ib, port_num);
	struct ib_port_info *info = &end->port->info;

	sib_locked();
	attr->state = sib_end_state(end);
	attr->phys_state = info->portphysstate_linkdown >> 4;
	attr->lid = be16_to_cpu(info->lid);
	attr->sm_lid = be16_to_cpu(info->sm_lid);
	attr->sm_sl = info->neighbormtu_mastersmsl & 0xf;
	attr->subnet_timeout = info->clientrereg_resv_subnetto;
	attr->port_cap_flags = be32_to_cpu(info->cap_mask);
	attr->bad_pkey_cntr = be16_to_cpu(info->pkey_violations);
	attr->qkey_viol_cntr = be16_to_cpu(info->qkey_violations);
	attr->max_mtu = attr->active_mtu = IB_MTU_4096;
	attr->max_msg_sz = SZ_1G;
	attr->gid_tbl_len = attr->max_vl_num = 1;
	attr->pkey_tbl_len = SIB_PKEYS;
	attr->active_width = IB_WIDTH_4X;
	attr->active_speed = IB_SPEED_QDR;
	return 0;
}

static int port_immutable(struct ib_device *ib, u32 port_num, struct ib_port_immutable *fixed)
{
	*fixed = (struct ib_port_immutable){
		.pkey_tbl_len = SIB_PKEYS, .gid_tbl_len = 1, .max_mad_size = IB_MGMT_MAD_SIZE,
		.core_cap_flags = RDMA_CORE_PORT_IBA_IB | (sib_end_at(ib, port_num)->vport ? RDMA_CORE_CAP_IB_GRH_REQUIRED : 0),
	};
	return 0;
}

static int modify_port(struct ib_device *ib, u32 port_num, int mask, struct ib_port_modify *change)
{
	struct sib_end *end = sib_end_at(ib, port_num);

	sib_locked();
	if (!end->vport) {
		end->port->info.cap_mask |= cpu_to_be32(change->set_port_cap_mask);
		end->port->info.cap_mask &= ~cpu_to_be32(change->clr_port_cap_mask);
	}
	return 0;
}

static int query_gid(struct ib_device *ib, u32 port_num, int index, union ib_gid *gid)
{
	sib_locked();
	gid->global.subnet_prefix = sib_end_at(ib, port_num)->port->info.gid_prefix;
	gid->global.interface_id = sib_end_at(ib, port_num)->guid;
	return 0;
}

static int query_pkey(struct ib_device *ib, u32 port_num, u16 index, u16 *pkey)
{
	if (index >= SIB_PKEYS)
		return -EINVAL;
	*pkey = READ_ONCE(sib_end_at(ib, port_num)->port->pkeys[index]);
	return 0;
}

static int make_context(struct ib_ucontext *context, struct ib_udata *udata)
{
	return 0;
}

static void end_context(struct ib_ucontext *context)
{
}

static int nothing_for_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	return 0;
}

static int create_ah(struct ib_ah *ib, struct rdma_ah_init_attr *init, struct ib_udata *udata)
{
	struct rxe_create_ah_resp response = {};
	struct sib_ah *ah = to_ah(ib);
	int err;

	ah->attr = *init->ah_attr;
	ah->attr.grh.sgid_attr = NULL;
	ah->id = sib_add_id(&sib_ahs, ah, 1);
	if (ah->id < 0)
		return ah->id;
	response.ah_num = ah->id;
	err = sib_respond(udata, &response, sizeof(response));
	if (err)
		remove_id(&sib_ahs, ah->id);
	return err;
}

static int query_ah(struct ib_ah *ib, struct rdma_ah_attr *attr)
{
	*attr = to_ah(ib)->attr;
	return 0;
}

static int destroy_ah(struct ib_ah *ib, u32 flags)
{
	remove_id(&sib_ahs, to_ah(ib)->id);
	return 0;
}

static int dereg_mr(struct ib_mr *ib, struct ib_udata *udata)
{
	struct sib_mr *mr = to_mr(ib);

	if (mr->id > 0)
		remove_id(&sib_mrs, mr->id);
	if (mr->mapping)
		vunmap(mr->mapping);
	ib_umem_release(mr->umem);
	kfree(mr);
	return 0;
}

/* Maps a region's pages side by side, so that any part of it is one pointer. */
static void *map_pages(struct ib_umem *umem)
{
	struct page **pages = kvcalloc(ib_umem_num_pages(umem), sizeof(*pages), GFP_KERNEL);
	struct sg_page_iter iter;
	void *mapping;
	int n = 0;

	if (!pages)
		return NULL;
	for_each_sgtable_page(&umem->sgt_append.sgt, &iter, 0)
		pages[n++] = sg_page_iter_page(&iter);
	mapping = vmap(pages, n, VM_MAP, PAGE_KERNEL);
	kvfree(pages);
	return mapping;
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
				 struct ib_dmah *dmah, struct ib_udata *udata)
{
	struct ib_umem *umem = ib_umem_get_va(pd->device, start, length, access);
	struct sib_mr *mr;

	if (IS_ERR(umem))
		return ERR_CAST(umem);
	mr = kzalloc(sizeof(*mr), GFP_KERNEL);
	if (!mr) {
		ib_umem_release(umem);
		return ERR_PTR(-ENOMEM);
	}
	mr->umem = umem;
	mr->iova = iova;
	mr->length = length;
	mr->access = access;
	mr->mapping = map_pages(umem);
	mr->start = mr->mapping + ib_umem_offset(umem);
	mr->id = mr->mapping ? sib_add_id(&sib_mrs, mr, 1) : -ENOMEM;
	if (mr->id < 0) {
		dereg_mr(&mr->ib, udata);
		return ERR_PTR(-ENOMEM);
	}
	mr->ib.lkey = mr->ib.rkey = mr->id << 8;
	return &mr->ib;
}

/* The kernel's own buffers need no key, so this region is only a name. */
static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	struct sib_mr *mr = kzalloc(sizeof(*mr), GFP_KERNEL);

	return mr ? &mr->ib : ERR_PTR(-ENOMEM);
}

static struct sib_member *find_member(struct ib_qp *ib, union ib_gid *gid, u16 lid)
{
	struct sib_member *m;

	list_for_each_entry(m, &sib_members, list)
		if (m->qp == to_qp(ib) && m->lid == lid && !memcmp(&m->gid, gid, sizeof(*gid)))
			return m;
	return NULL;
}

static int attach(struct ib_qp *ib, union ib_gid *gid, u16 lid)
{
	struct sib_member *m;

	sib_locked();
	if (find_member(ib, gid, lid))
		return 0;
	m = kzalloc(sizeof(*m), GFP_ATOMIC);
	if (!m)
		return -ENOMEM;
	*m = (struct sib_member){ .qp = to_qp(ib), .gid = *gid, .lid = lid };
	list_add_tail(&m->list, &sib_members);
	return 0;
}

static int detach(struct ib_qp *ib, union ib_gid *gid, u16 lid)
{
	struct sib_member *m;

	sib_locked();
	m = find_member(ib, gid, lid);
	if (!m)
		return -EINVAL;
	list_del(&m->list);
	kfree(m);
	return 0;
}

const struct ib_device_ops sib_verbs = {
	.owner = THIS_MODULE,
	.driver_id = RDMA_DRIVER_RXE,
	.uverbs_abi_ver = 2,

	.query_device = query_device,
	.query_port = query_port,
	.get_port_immutable = port_immutable,
	.modify_port = modify_port,
	.query_gid = query_gid,
	.query_pkey = query_pkey,
	.process_mad = sib_process_mad,
	.alloc_ucontext = make_context,
	.dealloc_ucontext = end_context,
	.disassociate_ucontext = end_context, /* without it, a device cannot change its namespace */
	.alloc_pd = nothing_for_pd,
	.dealloc_pd = nothing_for_pd,
	.create_ah = create_ah,
	.create_user_ah = create_ah,
	.query_ah = query_ah,
	.destroy_ah = destroy_ah,
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
	.dereg_mr = dereg_mr,
	.attach_mcast = attach,
	.detach_mcast = detach,

	INIT_RDMA_OBJ_SIZE(ib_ah, sib_ah, ib),
	INIT_RDMA_OBJ_SIZE(ib_pd, sib_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_ucontext, sib_context, ib),
};
