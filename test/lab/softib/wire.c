/*
 * The data path. A message is copied from its sender to its receiver at once, but only
 * if their LIDs, GIDs, P_Keys, Q_Keys, QP numbers, PSNs and MTUs would have let it through.
 */
#include <linux/module.h>
#include <linux/unaligned.h>
#include <rdma/ib_sa.h>

#include "softib.h"

#define lost(at, format, ...) pr_debug("%s: " format "\n", dev_name(&(at)->dev->ib.dev), ##__VA_ARGS__)

#define PSN_MASK	0xffffff
#define UNREACHABLE	(-1)
#define NOT_READY	(-2)

static unsigned int loss;
module_param(loss, uint, 0644);
MODULE_PARM_DESC(loss, "the percentage of unicast datagrams to lose, but for QP 0's; a connected QP would repeat its own");

static unsigned int dropped;
module_param(dropped, uint, 0444);
MODULE_PARM_DESC(dropped, "how many have been lost that way");

struct span {
	int count;
	size_t length;
	struct kvec parts[SIB_SGES];
};

struct datagram {
	u16 slid, pkey;
	u32 source, qkey;
	u8 sl;
	bool global, solicited, has_immediate;
	__be32 immediate;
	size_t length;
	struct ib_grh grh;
	u8 payload[SIB_MTU];
};

/* The lock makes one of each enough. */
static struct datagram datagram;
static struct span local, remote;

static void complete_work(struct ib_cq *ib, const struct ib_wc *wc, bool solicited)
{
	struct sib_cq *cq = to_cq(ib);
	void *slot = sib_ring_tail(&cq->ring);

	if (!slot) {
		pr_warn_ratelimited("softib: a completion queue has overrun\n");
		return;
	}
	if (cq->ring.owner)
		*(struct ib_uverbs_wc *)slot = (struct ib_uverbs_wc){
			.wr_id = wc->wr_id, .status = wc->status, .opcode = wc->opcode, .byte_len = wc->byte_len,
			.ex.imm_data = wc->ex.imm_data, .qp_num = wc->qp->qp_num, .src_qp = wc->src_qp,
			.wc_flags = wc->wc_flags, .pkey_index = wc->pkey_index, .slid = wc->slid, .sl = wc->sl,
			.port_num = wc->port_num,
		};
	else
		*(struct ib_wc *)slot = *wc;
	sib_ring_push(&cq->ring);
	if (cq->armed & IB_CQ_NEXT_COMP || (cq->armed && (solicited || wc->status))) {
		cq->armed = 0;
		queue_work(system_bh_wq, &cq->notify);
	}
}

static void raise_event(struct sib_qp *qp, enum ib_event_type type)
{
	if (qp->ib.event_handler)
		qp->ib.event_handler(&(struct ib_event){ qp->ib.device, { .qp = &qp->ib }, type }, qp->ib.qp_context);
}

static struct sib_ring *receive_queue(struct sib_qp *qp)
{
	return qp->ib.srq ? &to_srq(qp->ib.srq)->ring : &qp->rq;
}

/* These two complete the request at the head of a queue. */
static void complete_receive(struct sib_qp *qp, struct ib_wc *wc, bool solicited)
{
	struct rxe_recv_wqe *wqe = sib_ring_head(receive_queue(qp));

	if (!wqe)
		return;
	wc->wr_id = wqe->wr_id;
	wc->qp = &qp->ib;
	wc->port_num = qp->attr.port_num;
	sib_ring_pop(receive_queue(qp));
	complete_work(qp->ib.recv_cq, wc, solicited);
}

static void complete_send(struct sib_qp *qp, struct rxe_send_wqe *wqe, int status)
{
	struct ib_wc wc = { .wr_id = wqe->wr.wr_id, .status = status, .qp = &qp->ib, .byte_len = wqe->dma.length };
	bool signal = status || qp->signal_all || wqe->wr.send_flags & IB_SEND_SIGNALED;

	if (wqe->wr.opcode == IB_WR_RDMA_READ)
		wc.opcode = IB_WC_RDMA_READ;
	else if (wqe->wr.opcode == IB_WR_RDMA_WRITE || wqe->wr.opcode == IB_WR_RDMA_WRITE_WITH_IMM)
		wc.opcode = IB_WC_RDMA_WRITE;
	qp->deadline = 0;
	sib_ring_pop(&qp->sq);
	if (signal)
		complete_work(qp->ib.send_cq, &wc, false);
}

void sib_fail(struct sib_qp *qp)
{
	struct rxe_send_wqe *wqe;

	qp->attr.qp_state = IB_QPS_ERR;
	while ((wqe = sib_ring_head(&qp->sq)))
		complete_send(qp, wqe, IB_WC_WR_FLUSH_ERR);
	while (!qp->ib.srq && sib_ring_head(&qp->rq))
		complete_receive(qp, &(struct ib_wc){ .status = IB_WC_WR_FLUSH_ERR, .opcode = IB_WC_RECV }, false);
	if (qp->ib.srq && !qp->flushed)
		raise_event(qp, IB_EVENT_QP_LAST_WQE_REACHED);
	qp->flushed = true;
}

static void one_part(struct span *s, void *start, size_t length)
{
	s->count = 1;
	s->length = length;
	s->parts[0] = (struct kvec){ start, length };
}

static void *region(struct sib_qp *qp, u32 key, u64 address, u64 length, int access)
{
	struct sib_mr *mr = idr_find(&sib_mrs, key >> 8);

	if (!length)
		return ZERO_SIZE_PTR;
	if (!mr || mr->ib.pd != qp->ib.pd || (mr->access & access) != access ||
	    address < mr->iova || length > mr->length || address - mr->iova > mr->length - length)
		return NULL;
	return mr->start + (address - mr->iova);
}

static bool gather(struct span *s, struct sib_qp *qp, struct rxe_dma_info *dma, int access)
{
	s->count = min_t(u32, READ_ONCE(dma->num_sge), SIB_SGES);
	s->length = 0;
	for (int i = 0; i < s->count; i++) {
		struct rxe_sge sge = dma->sge[i];
		void *start = qp->sq.owner ? region(qp, sge.lkey, sge.addr, sge.length, access) :
					     ib_virt_dma_to_ptr(sge.addr);

		if (!start)
			return false;
		s->parts[i] = (struct kvec){ start, sge.length };
		s->length += sge.length;
	}
	return true;
}

/* Copies all of from, and uses up as much of to. */
static void copy(struct span *to, struct span *from)
{
	struct kvec *out = to->parts, *end = out + to->count;

	for (int i = 0; i < from->count; i++) {
		struct kvec in = from->parts[i];

		while (in.iov_len && out < end) {
			size_t n = min(in.iov_len, out->iov_len);

			memmove(out->iov_base, in.iov_base, n);
			in = (struct kvec){ in.iov_base + n, in.iov_len - n };
			*out = (struct kvec){ out->iov_base + n, out->iov_len - n };
			if (!out->iov_len)
				out++;
		}
	}
}

static void count(struct sib_end *from, struct sib_end *to, size_t length, u32 packets)
{
	if (from) {
		from->tx_bytes += length;
		from->tx_packets += packets;
	}
	if (to) {
		to->rx_bytes += length;
		to->rx_packets += packets;
	}
}

/* Two P_Keys match if they name one partition, and at least one is a full member's. */
static bool pkeys_match(u16 a, u16 b)
{
	return (a & 0x7fff) && !((a ^ b) & 0x7fff) && ((a | b) & 0x8000);
}

static u16 pkey_of(struct sib_qp *qp)
{
	return sib_end_of(qp)->port->pkeys[qp->attr.pkey_index];
}

static bool receives(struct sib_qp *qp)
{
	return qp && qp->attr.qp_state >= IB_QPS_RTR && qp->attr.qp_state < IB_QPS_ERR;
}

static bool is_active(struct sib_end *end)
{
	return sib_end_state(end) == IB_PORT_ACTIVE;
}

/* The port that an address leads to. Without a GRH, a shared LID leads to the physical function. */
static struct sib_end *destination(struct sib_end *from, const struct rdma_ah_attr *av)
{
	struct sib_port *port = sib_forward(from->port, rdma_ah_get_dlid(av));
	__be64 guid = av->grh.dgid.global.interface_id;

	for (int i = 0; port && is_active(from) && i <= SIB_VFS; i++) {
		struct sib_end *end = port->ends[i];

		if (!end || sib_end_state(end) < IB_PORT_ARMED)
			continue;
		if (av->ah_flags & IB_AH_GRH ? guid == end->guid || (!i && guid == cpu_to_be64(IB_SA_WELL_KNOWN_GUID)) : !i)
			return end;
	}
	lost(from, "nobody has LID %u and GID %pI6c", rdma_ah_get_dlid(av), av->grh.dgid.raw);
	return NULL;
}

static struct sib_qp *find_qp(struct sib_end *end, u32 number)
{
	struct sib_qp *qp = number <= 1 ? end->special[number] : idr_find(&sib_qps, number);

	return receives(qp) && qp->ib.device == &end->dev->ib ? qp : NULL;
}

static void receive_datagram(struct sib_qp *qp, struct datagram *d)
{
	struct ib_wc wc = {
		.opcode = IB_WC_RECV, .byte_len = sizeof(d->grh) + d->length, .src_qp = d->source,
		.slid = d->slid, .sl = d->sl, .ex.imm_data = d->immediate, .pkey_index = qp->attr.pkey_index,
		.wc_flags = (d->global ? IB_WC_GRH : 0) | (d->has_immediate ? IB_WC_WITH_IMM : 0),
	};
	struct sib_end *end = sib_end_of(qp);
	struct rxe_recv_wqe *wqe = sib_ring_head(receive_queue(qp));
	u16 *pkeys = end->port->pkeys;

	/* QP 1 is in all of its port's partitions, and QP 0 knows of none. */
	if (qp->ib.qp_type == IB_QPT_GSI)
		for (wc.pkey_index = 0; wc.pkey_index < SIB_PKEYS - 1; wc.pkey_index++)
			if (pkeys_match(pkeys[wc.pkey_index], d->pkey))
				break;
	if (qp->ib.qp_type != IB_QPT_SMI) {
		if (!pkeys_match(pkeys[wc.pkey_index], d->pkey)) {
			be16_add_cpu(&end->port->info.pkey_violations, 1);
			lost(end, "QP %u refuses P_Key %#x from LID %u", qp->ib.qp_num, d->pkey, d->slid);
			return;
		}
		if (d->qkey != qp->attr.qkey) {
			be16_add_cpu(&end->port->info.qkey_violations, 1);
			lost(end, "QP %u refuses Q_Key %#x from LID %u", qp->ib.qp_num, d->qkey, d->slid);
			return;
		}
	}
	if (!wqe) {
		lost(end, "QP %u has no buffer", qp->ib.qp_num);
		return;
	}
	if (!gather(&remote, qp, &wqe->dma, IB_ACCESS_LOCAL_WRITE)) {
		wc.status = IB_WC_LOC_PROT_ERR;
	} else if (remote.length < wc.byte_len) {
		wc.status = IB_WC_LOC_LEN_ERR;
	} else {
		one_part(&local, &d->grh, wc.byte_len);
		copy(&remote, &local);
		count(NULL, end, d->length, 1);
	}
	complete_receive(qp, &wc, d->solicited);
}

void sib_deliver_smp(struct sib_port *to, u16 slid, struct ib_smp *smp)
{
	struct sib_qp *qp = to->ends[0] ? find_qp(to->ends[0], 0) : NULL;
	static struct datagram d = { .length = sizeof(*smp) };

	d.slid = slid;
	memcpy(d.payload, smp, sizeof(*smp));
	if (qp)
		receive_datagram(qp, &d);
}

static bool shares_a_lid(const u8 *gid)
{
	for (int n = 1; n <= SIB_PORTS; n++)
		for (int i = 1; i <= SIB_VFS; i++)
			if (sib_ports[n].ends[i] && !memcmp(&sib_ports[n].ends[i]->guid, gid + 8, 8))
				return true;
	return false;
}

/*
 * A subnet manager that knows virtual ports gives their paths a hop limit, so that
 * both ends use a GRH. OpenSM takes them for alias GUIDs and does not, so it is added here.
 */
static void mend_path_record(struct datagram *d)
{
	struct ib_sa_mad *mad = (void *)d->payload;
	const int dgid = 8, sgid = 24, hop_limit = 47;

	if (mad->mad_hdr.mgmt_class == IB_MGMT_CLASS_SUBN_ADM && mad->mad_hdr.method & IB_MGMT_METHOD_RESP &&
	    mad->mad_hdr.attr_id == cpu_to_be16(IB_SA_ATTR_PATH_REC) &&
	    (shares_a_lid(mad->data + dgid) || shares_a_lid(mad->data + sgid)))
		mad->data[hop_limit] = sib_vf_hop_limit;
}

static void send_to_group(struct sib_end *from, const struct rdma_ah_attr *av, struct datagram *d)
{
	struct sib_member *m;

	list_for_each_entry(m, &sib_members, list) {
		struct sib_end *to = sib_end_of(m->qp);

		if (m->lid == rdma_ah_get_dlid(av) && !memcmp(&m->gid, &av->grh.dgid, sizeof(m->gid)) &&
		    is_active(from) && is_active(to) && receives(m->qp) &&
		    (to->port == from->port || sib_forwards_group(to->port, m->lid)))
			receive_datagram(m->qp, d);
	}
}

static int send_datagram(struct sib_qp *qp, struct rxe_send_wr *wr)
{
	struct sib_ah *ah = idr_find(&sib_ahs, wr->wr.ud.ah_num);
	struct sib_end *from = sib_end_of(qp), *to;
	struct datagram *d = &datagram;
	const struct rdma_ah_attr *av;
	struct sib_qp *peer;

	if (!ah || ah->ib.device != qp->ib.device || (wr->opcode != IB_WR_SEND && wr->opcode != IB_WR_SEND_WITH_IMM))
		return IB_WC_LOC_QP_OP_ERR;
	if (local.length > SIB_MTU)
		return IB_WC_LOC_LEN_ERR;
	av = &ah->attr;
	memset(d, 0, offsetof(struct datagram, payload));
	d->length = local.length;
	one_part(&remote, d->payload, d->length);
	copy(&remote, &local);
	if (qp->ib.qp_type == IB_QPT_SMI) {
		if (!from->vport)
			sib_send_smp(from->port, rdma_ah_get_dlid(av), (struct ib_smp *)d->payload);
		return IB_WC_SUCCESS;
	}

	d->slid = sib_lid(from->port);
	d->sl = av->sl;
	d->source = qp->ib.qp_num;
	d->pkey = qp->ib.qp_type == IB_QPT_GSI ? from->port->pkeys[wr->wr.ud.pkey_index % SIB_PKEYS] : pkey_of(qp);
	d->qkey = wr->wr.ud.remote_qkey & BIT(31) ? qp->attr.qkey : wr->wr.ud.remote_qkey;
	d->solicited = wr->send_flags & IB_SEND_SOLICITED;
	d->has_immediate = wr->opcode == IB_WR_SEND_WITH_IMM;
	d->immediate = wr->ex.imm_data;
	d->global = av->ah_flags & IB_AH_GRH;
	if (d->global)
		d->grh = (struct ib_grh){
			.version_tclass_flow = cpu_to_be32(6 << 28 | av->grh.traffic_class << 20 | (av->grh.flow_label & 0xfffff)),
			.paylen = cpu_to_be16(ALIGN(d->length, 4) + 24), .next_hdr = 0x1b, .hop_limit = av->grh.hop_limit,
			.sgid.global = { from->port->info.gid_prefix, from->guid }, .dgid = av->grh.dgid,
		};
	count(from, NULL, d->length, 1);
	if (rdma_ah_get_dlid(av) >= SIB_MLID) {
		send_to_group(from, av, d);
		return IB_WC_SUCCESS;
	}
	if (loss && get_random_u32_below(100) < loss) {
		dropped++;
		return IB_WC_SUCCESS;
	}
	to = destination(from, av);
	peer = to && wr->wr.ud.remote_qpn ? find_qp(to, wr->wr.ud.remote_qpn) : NULL;
	if (!peer || sib_end_of(peer) != to)
		return IB_WC_SUCCESS;
	if (peer->ib.qp_type == IB_QPT_GSI)
		mend_path_record(d);
	if (peer->ib.qp_type == IB_QPT_GSI || peer->ib.qp_type == IB_QPT_UD)
		receive_datagram(peer, d);
	return IB_WC_SUCCESS;
}

/* Makes the alternate path the primary. */
void sib_migrate(struct sib_qp *qp)
{
	struct ib_qp_attr *attr = &qp->attr;

	attr->ah_attr = attr->alt_ah_attr;
	attr->port_num = attr->alt_port_num;
	attr->pkey_index = attr->alt_pkey_index;
	attr->timeout = attr->alt_timeout;
	attr->path_mig_state = IB_MIG_MIGRATED;
	qp->deadline = 0;
}

/*
 * Each packet tells its receiver whether its sender has an alternate path. Both are armed once both
 * have one, and an armed QP migrates when its peer has done so and comes by that path.
 */
static void follow_migration(struct sib_qp *qp, struct sib_qp *peer, struct sib_end *to)
{
	struct ib_qp_attr *ours = &qp->attr, *theirs = &peer->attr;

	if (ours->path_mig_state != IB_MIG_MIGRATED && theirs->path_mig_state != IB_MIG_MIGRATED) {
		ours->path_mig_state = theirs->path_mig_state = IB_MIG_ARMED;
	} else if (theirs->path_mig_state == IB_MIG_ARMED && theirs->alt_port_num == to->num &&
		   destination(to, &theirs->alt_ah_attr) == sib_end_of(qp)) {
		sib_migrate(peer);
		raise_event(peer, IB_EVENT_PATH_MIG);
	}
}

/* The other end of a connection, if packets and their acknowledgements would pass. */
static struct sib_qp *find_peer(struct sib_qp *qp)
{
	struct sib_end *from = sib_end_of(qp), *to = destination(from, &qp->attr.ah_attr);
	struct sib_qp *peer = to ? find_qp(to, qp->attr.dest_qp_num) : NULL;
	const char *fault;

	if (peer && peer->attr.dest_qp_num == qp->ib.qp_num)
		follow_migration(qp, peer, to);
	if (!peer || peer->ib.qp_type != qp->ib.qp_type || sib_end_of(peer) != to)
		fault = "is not there, or not ready";
	else if (!pkeys_match(pkey_of(qp), pkey_of(peer)))
		fault = "has another P_Key";
	else if (peer->attr.dest_qp_num != qp->ib.qp_num || destination(to, &peer->attr.ah_attr) != from)
		fault = "answers to someone else";
	else if ((peer->attr.rq_psn ^ qp->attr.sq_psn) & PSN_MASK)
		fault = "expects another PSN";
	else if (peer->attr.path_mtu != qp->attr.path_mtu)
		fault = "has another MTU";
	else
		return peer;
	lost(from, "the peer of QP %u %s", qp->ib.qp_num, fault);
	return NULL;
}

static int send_connected(struct sib_qp *qp, struct rxe_send_wr *wr)
{
	bool is_read = wr->opcode == IB_WR_RDMA_READ;
	bool is_send = wr->opcode == IB_WR_SEND || wr->opcode == IB_WR_SEND_WITH_IMM;
	bool immediate = wr->opcode == IB_WR_SEND_WITH_IMM || wr->opcode == IB_WR_RDMA_WRITE_WITH_IMM;
	int access = is_read ? IB_ACCESS_REMOTE_READ : IB_ACCESS_REMOTE_WRITE;
	struct sib_qp *peer = find_peer(qp);
	struct ib_wc wc = {
		.opcode = is_send ? IB_WC_RECV : IB_WC_RECV_RDMA_WITH_IMM, .byte_len = local.length,
		.ex.imm_data = wr->ex.imm_data, .wc_flags = immediate ? IB_WC_WITH_IMM : 0, .src_qp = qp->ib.qp_num,
	};
	struct rxe_recv_wqe *wqe;
	u32 packets;
	void *start;

	if (wr->opcode > IB_WR_RDMA_READ)
		return IB_WC_LOC_QP_OP_ERR;
	if (!peer)
		return UNREACHABLE;
	if (peer->attr.qp_state == IB_QPS_RTR && !peer->heard)
		raise_event(peer, IB_EVENT_COMM_EST);
	peer->heard = true;
	wqe = sib_ring_head(receive_queue(peer));
	if ((is_send || immediate) && !wqe)
		return NOT_READY;
	if (is_send) {
		if (!gather(&remote, peer, &wqe->dma, IB_ACCESS_LOCAL_WRITE))
			return IB_WC_REM_OP_ERR;
		if (remote.length < local.length)
			return IB_WC_REM_INV_REQ_ERR;
	} else {
		if (is_read && !peer->attr.max_dest_rd_atomic)
			return IB_WC_REM_INV_REQ_ERR;
		start = region(peer, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, local.length, access);
		if (!start || !(peer->attr.qp_access_flags & access))
			return IB_WC_REM_ACCESS_ERR;
		one_part(&remote, start, local.length);
	}
	packets = max(DIV_ROUND_UP(wc.byte_len, ib_mtu_enum_to_int(qp->attr.path_mtu)), 1U);
	peer->attr.rq_psn = qp->attr.sq_psn = (qp->attr.sq_psn + packets) & PSN_MASK;
	copy(is_read ? &local : &remote, is_read ? &remote : &local);
	count(sib_end_of(is_read ? peer : qp), sib_end_of(is_read ? qp : peer), wc.byte_len, packets);
	if (is_send || immediate)
		complete_receive(peer, &wc, wr->send_flags & IB_SEND_SOLICITED);
	return IB_WC_SUCCESS;
}

/* Whether to try again later, as the QP's retry counts would have it. */
static bool waits(struct sib_qp *qp, int status)
{
	u64 patience = (4096ULL << (qp->attr.timeout & 31)) * (qp->attr.retry_cnt + 1);

	if (!qp->deadline || (status == NOT_READY ? qp->attr.rnr_retry == 7 : !qp->attr.timeout))
		qp->deadline = jiffies + HZ / 2 + nsecs_to_jiffies(patience);
	if (time_after(jiffies, qp->deadline))
		return false;
	schedule_delayed_work(&qp->retry, status == NOT_READY ? 1 : HZ / 20);
	return true;
}

/* Works off a send queue. */
void sib_run(struct sib_qp *qp)
{
	struct rxe_send_wqe *wqe;

	while (qp->attr.qp_state == IB_QPS_RTS && (wqe = sib_ring_head(&qp->sq))) {
		struct rxe_send_wr wr = wqe->wr;
		int status = IB_WC_SUCCESS;

		if (wr.send_flags & IB_SEND_INLINE)
			one_part(&local, wqe->dma.inline_data, min_t(u32, READ_ONCE(wqe->dma.length), SIB_INLINE));
		else if (!gather(&local, qp, &wqe->dma, wr.opcode == IB_WR_RDMA_READ ? IB_ACCESS_LOCAL_WRITE : 0))
			status = IB_WC_LOC_PROT_ERR;
		if (!status)
			status = qp->ib.qp_type == IB_QPT_RC || qp->ib.qp_type == IB_QPT_UC ?
				 send_connected(qp, &wr) : send_datagram(qp, &wr);
		if (status < 0 && qp->ib.qp_type == IB_QPT_UC)
			status = IB_WC_SUCCESS;
		if (status < 0 && waits(qp, status))
			return;
		if (status == UNREACHABLE && qp->attr.path_mig_state == IB_MIG_ARMED) {
			sib_migrate(qp);
			raise_event(qp, IB_EVENT_PATH_MIG);
			continue;
		}
		if (status < 0)
			status = status == NOT_READY ? IB_WC_RNR_RETRY_EXC_ERR : IB_WC_RETRY_EXC_ERR;
		complete_send(qp, wqe, status);
		if (status && qp->ib.qp_type == IB_QPT_RC)
			qp->attr.qp_state = IB_QPS_ERR;
	}
	if (qp->attr.qp_state == IB_QPS_ERR)
		sib_fail(qp);
}
