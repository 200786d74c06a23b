/*
 * softib: InfiniBand adapters and one switch, in memory, for tests in a guest.
 *
 *   device.c  the adapters: plain ones, and the functions of QEMU's igb
 *   subnet.c  what a subnet manager sees: ports, the switch and their agents
 *   verbs.c   what a program asks of an adapter, in the ABI of rdma-core's rxe provider
 *   queues.c  the same for completion queues, queue pairs and shared receive queues
 *   wire.c    moves messages, and refuses those that a fabric would lose
 *
 * One lock, sib_lock, guards everything.
 */
#ifndef SOFTIB_H
#define SOFTIB_H

#include <linux/idr.h>
#include <rdma/ib_smi.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_user_rxe.h>

#define SIB_PLAIN	7	/* switch ports 1 to 7 are for adapters without PCI */
#define SIB_ENDS	2	/* the most ports of one adapter */
#define SIB_PFS		2
#define SIB_VFS		7
#define SIB_PORTS	(SIB_PLAIN + SIB_PFS * (1 + SIB_VFS))
#define SIB_PKEYS	32
#define SIB_MTU		4096
#define SIB_SGES	20
#define SIB_INLINE	(SIB_SGES * sizeof(struct rxe_sge))
#define SIB_PERMISSIVE	0xffff
#define SIB_MLID	0xc000
#define SIB_MAX_WR	16383
#define SIB_MAX_CQE	(BIT(20) - 1)
#define SIB_MAX_ID	BIT(23)
#define SIB_READS	16

struct sib_dev;
struct sib_end;

/* One cable: an adapter's physical port, and the switch port at its other end. */
struct sib_port {
	struct ib_port_info info, switch_info;
	u16 pkeys[SIB_PKEYS];
	__be64 guids[1 + SIB_VFS];
	/* The port's owner, and then the VFs that share its LID. */
	struct sib_end *ends[1 + SIB_VFS];
	bool disabled;
};

/* What a physical function holds for a VF. The VF reads the GUIDs when it is bound. */
struct sib_vf {
	u64 node_guid, port_guid;
	int link_state;
	struct sib_end *end;
	/* The GUID that the subnet administrator has for this VF. */
	__be64 alias;
	bool alias_stale;
};

/* One port of an adapter, as its driver sees it. */
struct sib_end {
	struct sib_dev *dev;
	u32 num;
	struct sib_port *port;
	__be64 guid;
	/* The index in port->ends: not zero only for a VF that shares its PF's LID. */
	int vport;
	bool active;
	struct sib_qp *special[2];
	u64 tx_bytes, rx_bytes, tx_packets, rx_packets;
};

struct sib_dev {
	struct ib_device ib;
	struct sib_end ends[SIB_ENDS];
	struct sib_vf *as_vf;
	bool registered;

	/* Only for a physical function. */
	struct sib_vf vfs[SIB_VFS];
	struct delayed_work alias_work;
};

/* A queue that the kernel may share with a program. */
struct sib_ring {
	struct rxe_queue_buf *buf;
	struct ib_ucontext *owner;
	size_t size;
	u32 mask, shift;
	int id;
};

struct sib_cq {
	struct ib_cq ib;
	struct sib_ring ring;
	struct work_struct notify;
	int armed;
};

struct sib_srq {
	struct ib_srq ib;
	struct ib_srq_attr attr;
	struct sib_ring ring;
};

struct sib_qp {
	struct ib_qp ib;
	struct ib_qp_attr attr;
	/* rq has no buffer if the QP receives through a shared queue. */
	struct sib_ring sq, rq;
	struct delayed_work retry;
	/* When the request at the head of sq is given up, or zero. */
	unsigned long deadline;
	bool signal_all, heard, flushed;
	int id;
};

struct sib_ah {
	struct ib_ah ib;
	struct rdma_ah_attr attr;
	int id;
};

struct sib_mr {
	struct ib_mr ib;
	struct ib_umem *umem;
	void *mapping, *start;
	u64 iova, length;
	int access, id;
};

struct sib_context {
	struct ib_ucontext ib;
};

struct sib_member {
	struct list_head list;
	struct sib_qp *qp;
	union ib_gid gid;
	u16 lid;
};

#define to_dev(p)	container_of(p, struct sib_dev, ib)
#define to_cq(p)	container_of(p, struct sib_cq, ib)
#define to_qp(p)	container_of(p, struct sib_qp, ib)
#define to_srq(p)	container_of(p, struct sib_srq, ib)
#define to_ah(p)	container_of(p, struct sib_ah, ib)
#define to_mr(p)	container_of(p, struct sib_mr, ib)
#define sib_locked()	guard(spinlock_irqsave)(&sib_lock)

extern spinlock_t sib_lock;
extern struct sib_port sib_ports[1 + SIB_PORTS];
extern struct idr sib_qps, sib_ahs, sib_mrs;
extern struct list_head sib_members;
extern const struct ib_device_ops sib_verbs, sib_queues;
extern unsigned int sib_vf_hop_limit;

static inline struct sib_end *sib_end_at(struct ib_device *ib, u32 port_num)
{
	return &to_dev(ib)->ends[port_num - 1];
}

static inline struct sib_end *sib_end_of(struct sib_qp *qp)
{
	return sib_end_at(qp->ib.device, qp->attr.port_num);
}

static inline int sib_state(const struct ib_port_info *info)
{
	return info->linkspeed_portstate & 0xf;
}

static inline u16 sib_lid(const struct sib_port *port)
{
	return be16_to_cpu(port->info.lid);
}

/* The oldest entry, or NULL. */
static inline void *sib_ring_head(struct sib_ring *r)
{
	u32 at = READ_ONCE(r->buf->consumer_index) & r->mask;

	if (at == (smp_load_acquire(&r->buf->producer_index) & r->mask))
		return NULL;
	return r->buf->data + ((size_t)at << r->shift);
}

static inline void sib_ring_pop(struct sib_ring *r)
{
	smp_store_release(&r->buf->consumer_index, (r->buf->consumer_index + 1) & r->mask);
}

/* Room for a new entry, or NULL. */
static inline void *sib_ring_tail(struct sib_ring *r)
{
	u32 at = READ_ONCE(r->buf->producer_index) & r->mask;

	if (((at + 1) & r->mask) == (smp_load_acquire(&r->buf->consumer_index) & r->mask))
		return NULL;
	return r->buf->data + ((size_t)at << r->shift);
}

static inline void sib_ring_push(struct sib_ring *r)
{
	smp_store_release(&r->buf->producer_index, (r->buf->producer_index + 1) & r->mask);
}

/* subnet.c. All but sib_process_mad need the lock. */
void sib_subnet_init(void);
void sib_reset_port(struct sib_port *port);
void sib_relink(struct sib_port *port);
void sib_event(struct sib_end *end, enum ib_event_type type);
int sib_end_state(struct sib_end *end);
struct sib_port *sib_forward(struct sib_port *from, u16 dlid);
bool sib_forwards_group(struct sib_port *to, u16 mlid);
void sib_send_smp(struct sib_port *from, u16 dlid, struct ib_smp *smp);
int sib_process_mad(struct ib_device *ib, int flags, u32 port_num, const struct ib_wc *wc,
		    const struct ib_grh *grh, const struct ib_mad *in, struct ib_mad *out,
		    size_t *size, u16 *pkey_index);

/* verbs.c. These take the lock if they need it. */
int sib_add_id(struct idr *idr, void *object, int first);
int sib_respond(struct ib_udata *udata, void *response, size_t size);

/* wire.c. All need the lock. */
void sib_run(struct sib_qp *qp);
void sib_fail(struct sib_qp *qp);
void sib_migrate(struct sib_qp *qp);
void sib_deliver_smp(struct sib_port *to, u16 slid, struct ib_smp *smp);

#endif
