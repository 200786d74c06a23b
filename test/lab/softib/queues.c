/* Completion queues, queue pairs and shared receive queues. A program maps their rings, and fills them itself. */
#include <linux/vmalloc.h>
#include <rdma/uverbs_ioctl.h>

#include "softib.h"

/* The rings that programs may map, by page offset. */
static DEFINE_IDR(rings);
static DEFINE_MUTEX(rings_lock);

static void free_ring(struct sib_ring *r)
{
	guard(mutex)(&rings_lock);
	if (r->id > 0)
		idr_remove(&rings, r->id);
	vfree(r->buf); /* a program's mapping keeps the pages */
}

static int make_ring(struct sib_ring *r, u32 entries, size_t size, struct ib_udata *udata, struct mminfo *where)
{
	r->mask = roundup_pow_of_two(entries + 1) - 1;
	r->shift = order_base_2(size);
	r->size = PAGE_ALIGN(sizeof(*r->buf) + ((size_t)(r->mask + 1) << r->shift));
	r->buf = vmalloc_user(r->size);
	if (!r->buf)
		return -ENOMEM;
	r->buf->index_mask = r->mask;
	r->buf->log2_elem_size = r->shift;
	if (!udata)
		return 0;
	r->owner = &rdma_udata_to_drv_context(udata, struct sib_context, ib)->ib;
	guard(mutex)(&rings_lock);
	r->id = idr_alloc_cyclic(&rings, r, 1, SIB_MAX_ID, GFP_KERNEL);
	*where = (struct mminfo){ .offset = (u64)r->id << PAGE_SHIFT, .size = r->size };
	return min(r->id, 0);
}

static int map_ring(struct ib_ucontext *context, struct vm_area_struct *vma)
{
	struct sib_ring *r;

	guard(mutex)(&rings_lock);
	r = idr_find(&rings, vma->vm_pgoff);
	return r && r->owner == context ? remap_vmalloc_range(vma, r->buf, 0) : -EINVAL;
}

static void notify(struct work_struct *work)
{
	struct ib_cq *cq = &container_of(work, struct sib_cq, notify)->ib;

	if (cq->comp_handler)
		cq->comp_handler(cq, cq->cq_context);
}

static int create_cq(struct ib_cq *ib, const struct ib_cq_init_attr *attr, struct uverbs_attr_bundle *attrs)
{
	struct ib_udata *udata = attrs ? &attrs->driver_udata : NULL;
	struct rxe_create_cq_resp response = {};
	struct sib_cq *cq = to_cq(ib);
	int err;

	if (attr->flags || !attr->cqe || attr->cqe > SIB_MAX_CQE)
		return -EINVAL;
	INIT_WORK(&cq->notify, notify);
	err = make_ring(&cq->ring, attr->cqe, udata ? sizeof(struct ib_uverbs_wc) : sizeof(struct ib_wc), udata, &response.mi) ?:
	      sib_respond(udata, &response, sizeof(response));
	if (err)
		free_ring(&cq->ring);
	ib->cqe = cq->ring.mask;
	return err;
}

static int destroy_cq(struct ib_cq *ib, struct ib_udata *udata)
{
	cancel_work_sync(&to_cq(ib)->notify);
	free_ring(&to_cq(ib)->ring);
	return 0;
}

static int poll_cq(struct ib_cq *ib, int room, struct ib_wc *wc)
{
	struct sib_ring *r = &to_cq(ib)->ring;
	struct ib_wc *next;
	int n = 0;

	sib_locked();
	while (n < room && !r->owner && (next = sib_ring_head(r))) {
		wc[n++] = *next;
		sib_ring_pop(r);
	}
	return n;
}

static int arm_cq(struct ib_cq *ib, enum ib_cq_notify_flags flags)
{
	sib_locked();
	to_cq(ib)->armed |= flags & IB_CQ_SOLICITED_MASK;
	return flags & IB_CQ_REPORT_MISSED_EVENTS && sib_ring_head(&to_cq(ib)->ring);
}

/* Only programs have these, and none is resized or given a limit. */
static int create_srq(struct ib_srq *ib, struct ib_srq_init_attr *init, struct ib_udata *udata)
{
	struct rxe_create_srq_resp response = {};
	struct sib_srq *srq = to_srq(ib);
	int err;

	if (!udata || init->srq_type != IB_SRQT_BASIC)
		return -EOPNOTSUPP;
	if (init->attr.max_wr > SIB_MAX_WR || init->attr.max_sge > SIB_SGES)
		return -EINVAL;
	srq->attr = init->attr;
	err = make_ring(&srq->ring, init->attr.max_wr, sizeof(struct rxe_recv_wqe) + SIB_INLINE, udata, &response.mi) ?:
	      sib_respond(udata, &response, sizeof(response));
	if (err)
		free_ring(&srq->ring);
	return err;
}

static int query_srq(struct ib_srq *ib, struct ib_srq_attr *attr)
{
	*attr = to_srq(ib)->attr;
	return 0;
}

static int destroy_srq(struct ib_srq *ib, struct ib_udata *udata)
{
	free_ring(&to_srq(ib)->ring);
	return 0;
}

static void retry(struct work_struct *work)
{
	sib_locked();
	sib_run(container_of(work, struct sib_qp, retry.work));
}

static int destroy_qp(struct ib_qp *ib, struct ib_udata *udata)
{
	struct sib_qp *qp = to_qp(ib);

	scoped_guard(spinlock_irqsave, &sib_lock) {
		qp->attr.qp_state = IB_QPS_RESET;
		if (qp->id > 0)
			idr_remove(&sib_qps, qp->id);
		else if (ib->qp_type <= IB_QPT_GSI)
			sib_end_of(qp)->special[ib->qp_type] = NULL;
	}
	cancel_delayed_work_sync(&qp->retry);
	free_ring(&qp->sq);
	free_ring(&qp->rq);
	return 0;
}

static int create_qp(struct ib_qp *ib, struct ib_qp_init_attr *init, struct ib_udata *udata)
{
	struct rxe_create_qp_resp response = {};
	struct ib_qp_cap *cap = &init->cap;
	struct sib_qp *qp = to_qp(ib);
	int err;

	if (init->create_flags || init->qp_type > IB_QPT_UD)
		return -EOPNOTSUPP;
	if (cap->max_send_wr > SIB_MAX_WR || cap->max_recv_wr > SIB_MAX_WR || cap->max_send_sge > SIB_SGES ||
	    cap->max_recv_sge > SIB_SGES || cap->max_inline_data > SIB_INLINE)
		return -EINVAL;
	cap->max_inline_data = SIB_INLINE;
	qp->attr.cap = *cap;
	qp->attr.port_num = init->qp_type <= IB_QPT_GSI ? init->port_num : 1;
	qp->signal_all = init->sq_sig_type == IB_SIGNAL_ALL_WR;
	INIT_DELAYED_WORK(&qp->retry, retry);
	err = make_ring(&qp->sq, cap->max_send_wr, sizeof(struct rxe_send_wqe) + SIB_INLINE, udata, &response.sq_mi);
	if (!err && !init->srq)
		err = make_ring(&qp->rq, cap->max_recv_wr, sizeof(struct rxe_recv_wqe) + SIB_INLINE, udata, &response.rq_mi);
	err = err ?: sib_respond(udata, &response, sizeof(response));
	if (!err && init->qp_type <= IB_QPT_GSI) {
		sib_locked();
		ib->qp_num = init->qp_type;
		sib_end_of(qp)->special[ib->qp_num] = qp;
	} else if (!err) {
		ib->qp_num = qp->id = sib_add_id(&sib_qps, qp, 0x100);
		err = min(qp->id, 0);
	}
	if (err)
		destroy_qp(ib, udata);
	return err;
}

static int modify_qp(struct ib_qp *ib, struct ib_qp_attr *want, int mask, struct ib_udata *udata)
{
	struct sib_qp *qp = to_qp(ib);
	struct ib_qp_attr *attr = &qp->attr;
	bool migrates = mask & IB_QP_PATH_MIG_STATE && want->path_mig_state == IB_MIG_MIGRATED && attr->qp_state == IB_QPS_RTS;

	if (mask & ~IB_QP_ATTR_STANDARD_BITS)
		return -EOPNOTSUPP;
	sib_locked();
	if (!ib_modify_qp_is_ok(attr->qp_state, mask & IB_QP_STATE ? want->qp_state : attr->qp_state, ib->qp_type, mask) ||
	    (mask & IB_QP_PKEY_INDEX && want->pkey_index >= SIB_PKEYS) ||
	    (mask & IB_QP_ALT_PATH && want->alt_pkey_index >= SIB_PKEYS) ||
	    (migrates && attr->path_mig_state != IB_MIG_ARMED) ||
	    (mask & IB_QP_PATH_MTU && (want->path_mtu < IB_MTU_256 || want->path_mtu > IB_MTU_4096)) ||
	    (mask & IB_QP_MAX_QP_RD_ATOMIC && want->max_rd_atomic > SIB_READS) ||
	    (mask & IB_QP_MAX_DEST_RD_ATOMIC && want->max_dest_rd_atomic > SIB_READS))
		return -EINVAL;
#define TAKE(bit, field) (attr->field = mask & (bit) ? want->field : attr->field)
	TAKE(IB_QP_STATE, qp_state);
	TAKE(IB_QP_ACCESS_FLAGS, qp_access_flags);
	TAKE(IB_QP_PKEY_INDEX, pkey_index);
	TAKE(IB_QP_PORT, port_num);
	TAKE(IB_QP_QKEY, qkey);
	TAKE(IB_QP_AV, ah_attr);
	TAKE(IB_QP_PATH_MTU, path_mtu);
	TAKE(IB_QP_TIMEOUT, timeout);
	TAKE(IB_QP_RETRY_CNT, retry_cnt);
	TAKE(IB_QP_RNR_RETRY, rnr_retry);
	TAKE(IB_QP_RQ_PSN, rq_psn);
	TAKE(IB_QP_SQ_PSN, sq_psn);
	TAKE(IB_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
	TAKE(IB_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
	TAKE(IB_QP_MIN_RNR_TIMER, min_rnr_timer);
	TAKE(IB_QP_DEST_QPN, dest_qp_num);
	TAKE(IB_QP_ALT_PATH, alt_ah_attr);
	TAKE(IB_QP_ALT_PATH, alt_port_num);
	TAKE(IB_QP_ALT_PATH, alt_pkey_index);
	TAKE(IB_QP_ALT_PATH, alt_timeout);
	TAKE(IB_QP_PATH_MIG_STATE, path_mig_state);
	attr->ah_attr.grh.sgid_attr = attr->alt_ah_attr.grh.sgid_attr = NULL;
	if (migrates)
		sib_migrate(qp);
	if (attr->qp_state == IB_QPS_RESET) {
		qp->sq.buf->consumer_index = qp->sq.buf->producer_index;
		if (qp->rq.buf)
			qp->rq.buf->consumer_index = qp->rq.buf->producer_index;
		attr->path_mig_state = IB_MIG_MIGRATED;
		qp->heard = qp->flushed = false;
		qp->deadline = 0;
	}
	sib_run(qp);
	return 0;
}

static int query_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask, struct ib_qp_init_attr *init)
{
	struct sib_qp *qp = to_qp(ib);

	sib_locked();
	*attr = qp->attr;
	attr->cur_qp_state = attr->qp_state;
	init->cap = attr->cap;
	init->qp_type = ib->qp_type;
	init->sq_sig_type = qp->signal_all ? IB_SIGNAL_ALL_WR : IB_SIGNAL_REQ_WR;
	return 0;
}

static void put_sges(struct rxe_dma_info *dma, const struct ib_sge *list, int n)
{
	dma->num_sge = n;
	dma->length = 0;
	for (int i = 0; i < n; i++) {
		dma->sge[i] = (struct rxe_sge){ list[i].addr, list[i].length, list[i].lkey };
		dma->length += list[i].length;
	}
}

/* A program fills the ring itself, and calls this without a request. */
static int post_send(struct ib_qp *ib, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	struct sib_qp *qp = to_qp(ib);

	sib_locked();
	for (sib_run(qp); wr; wr = wr->next) {
		struct rxe_send_wqe *wqe = sib_ring_tail(&qp->sq);

		if (!wqe || qp->sq.owner || qp->attr.qp_state < IB_QPS_RTS || wr->num_sge > SIB_SGES) {
			*bad = wr;
			return wqe ? -EINVAL : -ENOMEM;
		}
		wqe->wr = (struct rxe_send_wr){
			.wr_id = wr->wr_id, .opcode = wr->opcode, .ex.imm_data = wr->ex.imm_data,
			.send_flags = wr->send_flags & ~IB_SEND_INLINE,
		};
		if (ib->qp_type == IB_QPT_RC || ib->qp_type == IB_QPT_UC) {
			if (wr->opcode != IB_WR_SEND && wr->opcode != IB_WR_SEND_WITH_IMM) {
				wqe->wr.wr.rdma.remote_addr = rdma_wr(wr)->remote_addr;
				wqe->wr.wr.rdma.rkey = rdma_wr(wr)->rkey;
			}
		} else if (qp->attr.qp_state != IB_QPS_ERR) {
			wqe->wr.wr.ud.ah_num = to_ah(ud_wr(wr)->ah)->id;
			wqe->wr.wr.ud.remote_qpn = ud_wr(wr)->remote_qpn;
			wqe->wr.wr.ud.remote_qkey = ud_wr(wr)->remote_qkey;
			wqe->wr.wr.ud.pkey_index = ud_wr(wr)->pkey_index;
		}
		put_sges(&wqe->dma, wr->sg_list, wr->num_sge);
		sib_ring_push(&qp->sq);
		sib_run(qp);
	}
	return 0;
}

static int post_recv(struct ib_qp *ib, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	struct sib_qp *qp = to_qp(ib);

	sib_locked();
	for (; wr; wr = wr->next) {
		struct rxe_recv_wqe *wqe = qp->rq.buf ? sib_ring_tail(&qp->rq) : NULL;

		if (!wqe || qp->rq.owner || wr->num_sge > SIB_SGES) {
			*bad = wr;
			return wqe ? -EINVAL : -ENOMEM;
		}
		wqe->wr_id = wr->wr_id;
		put_sges(&wqe->dma, wr->sg_list, wr->num_sge);
		sib_ring_push(&qp->rq);
	}
	if (qp->attr.qp_state == IB_QPS_ERR)
		sib_fail(qp);
	return 0;
}

const struct ib_device_ops sib_queues = {
	.mmap = map_ring,
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.req_notify_cq = arm_cq,
	.create_qp = create_qp,
	.modify_qp = modify_qp,
	.query_qp = query_qp,
	.destroy_qp = destroy_qp,
	.post_send = post_send,
	.post_recv = post_recv,
	.create_srq = create_srq,
	.query_srq = query_srq,
	.destroy_srq = destroy_srq,

	INIT_RDMA_OBJ_SIZE(ib_cq, sib_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, sib_qp, ib),
	INIT_RDMA_OBJ_SIZE(ib_srq, sib_srq, ib),
};
