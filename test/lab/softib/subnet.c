/* The subnet management agents of the adapters and of the switch. M_Keys are not checked. */
#include <linux/unaligned.h>
#include <rdma/ib_pma.h>

#include "softib.h"

#define SWITCH_GUID	0x0200000000005700ULL
#define LIDS		1024
#define MLIDS		256
#define BAD_ATTRIBUTE	IB_MGMT_MAD_STATUS_UNSUPPORTED_METHOD_ATTRIB
#define BAD_VALUE	IB_MGMT_MAD_STATUS_INVALID_ATTRIB_VALUE

/* Entry 0 is the switch's own port. */
struct sib_port sib_ports[1 + SIB_PORTS];

static u8 unicast[LIDS];
/* For each group of 16 switch ports, and each multicast LID, a bit for each port. */
static __be16 multicast[SIB_PORTS / 16 + 1][MLIDS];
static u16 top_lid;
static u8 life_time;
static bool ports_changed;

static int number(const struct sib_port *port)
{
	return port - sib_ports;
}

static void set_state(struct ib_port_info *info, int state)
{
	int physical = state == IB_PORT_DOWN ? IB_PORT_PHYS_STATE_POLLING : IB_PORT_PHYS_STATE_LINK_UP;

	info->linkspeed_portstate = 0x70 | state;
	info->portphysstate_linkdown = physical << 4 | IB_PORT_PHYS_STATE_POLLING;
}

/* A 4x QDR port with one data lane. */
static void reset_info(struct ib_port_info *info)
{
	*info = (struct ib_port_info){
		.link_width_enabled = 3, .link_width_supported = 3, .link_width_active = 2,
		.linkspeedactive_enabled = 0x47, .neighbormtu_mastersmsl = IB_MTU_4096 << 4,
		.vlcap_inittype = 1 << 4, .inittypereply_mtucap = IB_MTU_4096,
		.operationalvl_pei_peo_fpi_fpo = 1 << 4, .resv_resptimevalue = 16,
	};
	set_state(info, IB_PORT_DOWN);
}

void sib_reset_port(struct sib_port *port)
{
	reset_info(&port->info);
	port->info.gid_prefix = cpu_to_be64(0xfe80ULL << 48);
	port->info.guid_cap = ARRAY_SIZE(port->guids);
	port->info.cap_mask = cpu_to_be32(IB_PORT_TRAP_SUP | IB_PORT_SYS_IMAGE_GUID_SUP |
					  (number(port) ? IB_PORT_CLIENT_REG_SUP : 0));
	memset(port->guids, 0, sizeof(port->guids));
	memset(port->pkeys, 0, sizeof(port->pkeys));
	port->pkeys[0] = IB_DEFAULT_PKEY_FULL;
}

void sib_subnet_init(void)
{
	for (int n = 0; n <= SIB_PORTS; n++) {
		sib_reset_port(&sib_ports[n]);
		reset_info(&sib_ports[n].switch_info);
	}
	sib_ports[0].guids[0] = cpu_to_be64(SWITCH_GUID);
	set_state(&sib_ports[0].info, IB_PORT_ACTIVE);
	memset(unicast, 0xff, sizeof(unicast));
}

void sib_event(struct sib_end *end, enum ib_event_type type)
{
	if (end && end->dev->registered)
		ib_dispatch_event(&(struct ib_event){ &end->dev->ib, { .port_num = end->num }, type });
}

static void announce(struct sib_port *port, enum ib_event_type type)
{
	for (int i = 0; i <= SIB_VFS; i++)
		sib_event(port->ends[i], type);
}

static bool allowed(struct sib_end *end)
{
	return end && end->guid && !(end->dev->as_vf && end->dev->as_vf->link_state == IFLA_VF_LINK_STATE_DISABLE);
}

int sib_end_state(struct sib_end *end)
{
	if (end->vport && (!allowed(end) || end->dev->as_vf->alias != end->guid))
		return IB_PORT_DOWN;
	return sib_state(&end->port->info);
}

/* Trap 128 tells the subnet manager to sweep. */
static void trap_link_change(void)
{
	static u64 tid;
	struct sib_port *sw = sib_ports, *sm = sib_forward(sw, be16_to_cpu(sw->info.sm_lid));
	struct ib_smp smp = { .tid = cpu_to_be64(++tid), .attr_id = IB_SMP_ATTR_NOTICE };

	ports_changed = true;
	if (!sm)
		return;
	ib_init_query_mad(&smp);
	smp.method = IB_MGMT_METHOD_TRAP;
	smp.data[0] = 0x81; /* generic, urgent */
	smp.data[3] = RDMA_NODE_IB_SWITCH;
	put_unaligned_be16(128, smp.data + 4);
	put_unaligned_be16(sib_lid(sw), smp.data + 6);
	put_unaligned_be16(sib_lid(sw), smp.data + 10);
	sib_deliver_smp(sm, sib_lid(sw), &smp);
}

static void set_link(struct sib_port *port, int state)
{
	set_state(&port->info, state);
	set_state(&port->switch_info, state);
	trap_link_change();
}

/* Brings the link, and what the adapters on it have been told, up to date. */
void sib_relink(struct sib_port *port)
{
	bool up = allowed(port->ends[0]) && !port->disabled;

	if (up != (sib_state(&port->info) != IB_PORT_DOWN))
		set_link(port, up ? IB_PORT_INIT : IB_PORT_DOWN);
	for (int i = 0; i <= SIB_VFS; i++) {
		struct sib_end *end = port->ends[i];

		if (end && end->active != (sib_end_state(end) == IB_PORT_ACTIVE)) {
			end->active = !end->active;
			sib_event(end, end->active ? IB_EVENT_PORT_ACTIVE : IB_EVENT_PORT_ERR);
		}
	}
}

/* The port that a packet reaches, or NULL. One for its sender's own LID never leaves. */
struct sib_port *sib_forward(struct sib_port *from, u16 dlid)
{
	struct sib_port *to;

	if (!dlid || dlid == sib_lid(from))
		return dlid ? from : NULL;
	if (dlid >= LIDS || dlid > top_lid || unicast[dlid] > SIB_PORTS)
		return NULL;
	to = &sib_ports[unicast[dlid]];
	return sib_lid(to) == dlid && sib_state(&to->info) != IB_PORT_DOWN ? to : NULL;
}

bool sib_forwards_group(struct sib_port *to, u16 mlid)
{
	return mlid - SIB_MLID < MLIDS &&
	       be16_to_cpu(multicast[number(to) / 16][mlid - SIB_MLID]) & BIT(number(to) % 16);
}

/* The fields that both ends of a cable have. */
static int set_link_info(struct sib_port *port, struct ib_port_info *info, const struct ib_port_info *want)
{
	int state = sib_state(want), physical = want->portphysstate_linkdown >> 4;

	info->neighbormtu_mastersmsl = want->neighbormtu_mastersmsl;
	info->vl_high_limit = want->vl_high_limit;
	info->vlstallcnt_hoqlife = want->vlstallcnt_hoqlife;
	info->localphyerrors_overrunerrors = want->localphyerrors_overrunerrors;
	if (!number(port))
		return 0;
	if (physical)
		port->disabled = physical == IB_PORT_PHYS_STATE_DISABLED;
	if (state == IB_PORT_DOWN) {
		set_link(port, IB_PORT_DOWN);
		announce(port, IB_EVENT_PORT_ERR);
	} else if (state >= IB_PORT_ARMED && state == sib_state(info) + 1) {
		set_state(info, state);
	} else if (state && state != sib_state(info)) {
		return BAD_VALUE;
	}
	sib_relink(port);
	return 0;
}

static int set_port_info(struct sib_port *port, const struct ib_port_info *want)
{
	struct ib_port_info *info = &port->info, old = *info;
	struct sib_end *owner = port->ends[0];
	bool reregister = want->clientrereg_resv_subnetto & 0x80;
	int status;

	info->mkey = want->mkey;
	info->mkey_lease_period = want->mkey_lease_period;
	info->gid_prefix = want->gid_prefix;
	info->lid = want->lid;
	info->sm_lid = want->sm_lid;
	info->clientrereg_resv_subnetto = want->clientrereg_resv_subnetto & 0x1f;
	if (old.gid_prefix != info->gid_prefix)
		announce(port, IB_EVENT_GID_CHANGE);
	if (old.lid != info->lid)
		announce(port, IB_EVENT_LID_CHANGE);
	if (old.sm_lid != info->sm_lid)
		announce(port, IB_EVENT_SM_CHANGE);
	status = set_link_info(port, info, want);
	if (reregister && owner) {
		sib_event(owner, IB_EVENT_CLIENT_REREGISTER);
		/* VFs that share the LID are told once the administrator knows them again. */
		for (int i = 0; i < SIB_VFS; i++)
			owner->dev->vfs[i].alias_stale = true;
	}
	return status;
}

/* Sets a block of a table from an SMP, or the other way round. */
static int block(struct ib_smp *smp, void *table, size_t size, u32 n)
{
	if (n >= size / IB_SMP_DATA_SIZE)
		return BAD_VALUE;
	if (smp->method == IB_MGMT_METHOD_SET)
		memcpy(table + n * IB_SMP_DATA_SIZE, smp->data, IB_SMP_DATA_SIZE);
	memcpy(smp->data, table + n * IB_SMP_DATA_SIZE, IB_SMP_DATA_SIZE);
	return 0;
}

static int pkey_table(struct sib_port *port, struct ib_smp *smp)
{
	bool changed = false;

	if (smp->attr_mod)
		return BAD_VALUE;
	for (int i = 0; i < SIB_PKEYS; i++) {
		u16 pkey = get_unaligned_be16(smp->data + 2 * i);

		if (smp->method == IB_MGMT_METHOD_SET && pkey != port->pkeys[i]) {
			port->pkeys[i] = pkey;
			changed = true;
		}
		put_unaligned_be16(port->pkeys[i], smp->data + 2 * i);
	}
	if (changed)
		announce(port, IB_EVENT_PKEY_CHANGE);
	return 0;
}

static int switch_info(struct ib_smp *smp)
{
	if (smp->method == IB_MGMT_METHOD_SET) {
		top_lid = get_unaligned_be16(smp->data + 6);
		life_time = smp->data[11] & 0xf8;
		if (smp->data[11] & 4)
			ports_changed = false;
	}
	memset(smp->data, 0, sizeof(smp->data));
	put_unaligned_be16(LIDS, smp->data);
	put_unaligned_be16(MLIDS, smp->data + 4);
	put_unaligned_be16(top_lid, smp->data + 6);
	smp->data[11] = life_time | (ports_changed ? 4 : 0);
	return 0;
}

/* node is an adapter's port or the switch's own; the request came in on its port number in. */
static int attribute(struct sib_port *node, int in, struct ib_smp *smp)
{
	bool set = smp->method == IB_MGMT_METHOD_SET, is_switch = !number(node);
	struct ib_port_info want, *info = &node->info;
	u32 mod = be32_to_cpu(smp->attr_mod);
	struct sib_dev *dev = node->ends[0] ? node->ends[0]->dev : NULL;
	struct ib_node_info about;
	int status = 0;

	if (!is_switch && !dev)
		return BAD_VALUE;
	switch (smp->attr_id) {
	case IB_SMP_ATTR_NODE_DESC:
		strscpy_pad(smp->data, is_switch ? "softib switch" : dev->ib.node_desc, sizeof(smp->data));
		return 0;
	case IB_SMP_ATTR_NODE_INFO:
		about = (struct ib_node_info){
			.base_version = 1, .class_version = 1, .local_port_num = in,
			.node_type = is_switch ? RDMA_NODE_IB_SWITCH : RDMA_NODE_IB_CA,
			.num_ports = is_switch ? SIB_PORTS : dev->ib.phys_port_cnt,
			.node_guid = is_switch ? node->guids[0] : dev->ib.node_guid,
			.port_guid = node->guids[0], .partition_cap = cpu_to_be16(SIB_PKEYS),
		};
		about.sys_guid = about.node_guid;
		memcpy(smp->data, &about, sizeof(about));
		return 0;
	case IB_SMP_ATTR_PORT_INFO:
		mod &= 0xff;
		if (mod > (is_switch ? SIB_PORTS : dev->ib.phys_port_cnt))
			return BAD_VALUE;
		if (!is_switch && mod) {
			node = dev->ends[mod - 1].port;
			info = &node->info;
		}
		memcpy(&want, smp->data, sizeof(want));
		if (is_switch && mod) {
			info = &sib_ports[mod].switch_info;
			status = set ? set_link_info(&sib_ports[mod], info, &want) : 0;
		} else if (set) {
			status = set_port_info(node, &want);
		}
		info->local_port_num = in;
		memset(smp->data, 0, sizeof(smp->data));
		memcpy(smp->data, info, sizeof(*info));
		return status;
	case IB_SMP_ATTR_PKEY_TABLE:
		return pkey_table(node, smp);
	case IB_SMP_ATTR_GUID_INFO:
		memcpy(smp->data, node->guids, sizeof(node->guids[0])); /* the first is read-only */
		return block(smp, node->guids, sizeof(node->guids), mod);
	case IB_SMP_ATTR_SL_TO_VL_TABLE:
	case IB_SMP_ATTR_VL_ARB_TABLE:
		memset(smp->data, 0, sizeof(smp->data)); /* everything is on lane 0 */
		return 0;
	}
	if (!is_switch)
		return BAD_ATTRIBUTE;
	switch (smp->attr_id) {
	case IB_SMP_ATTR_SWITCH_INFO:
		return switch_info(smp);
	case IB_SMP_ATTR_LINEAR_FORWARD_TABLE:
		return block(smp, unicast, sizeof(unicast), mod);
	case IB_SMP_ATTR_MCAST_FORWARD_TABLE:
		if (mod >> 28 >= ARRAY_SIZE(multicast))
			return BAD_VALUE;
		return block(smp, multicast[mod >> 28], sizeof(multicast[0]), mod & 0x1ff);
	}
	return BAD_ATTRIBUTE;
}

/* Turns a Get or a Set into its answer. */
static bool answer(struct sib_port *node, int in, struct ib_smp *smp)
{
	if (smp->method != IB_MGMT_METHOD_GET && smp->method != IB_MGMT_METHOD_SET)
		return false;
	smp->status = cpu_to_be16(attribute(node, in, smp));
	smp->method = IB_MGMT_METHOD_GET_RESP;
	if (smp->mgmt_class == IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE)
		smp->status |= IB_SMP_DIRECTION;
	return true;
}

/* The switch's part in an SMP's way. Routes that are partly by LID and partly directed are not served. */
void sib_send_smp(struct sib_port *from, u16 dlid, struct ib_smp *smp)
{
	struct sib_port *to;
	int out;

	if (sib_state(&from->info) == IB_PORT_DOWN)
		return;
	if (smp->mgmt_class != IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE) {
		to = sib_forward(from, dlid);
		if (to && number(to))
			sib_deliver_smp(to, sib_lid(from), smp);
		else if (to && answer(to, number(from), smp))
			sib_deliver_smp(from, dlid, smp);
		return;
	}
	if (!smp->hop_ptr || smp->hop_ptr > smp->hop_cnt || smp->hop_cnt >= IB_SMP_MAX_PATH_HOPS)
		return;
	if (ib_get_smp_direction(smp)) {
		out = smp->return_path[--smp->hop_ptr];
	} else {
		smp->return_path[smp->hop_ptr] = number(from);
		if (smp->hop_ptr < smp->hop_cnt)
			out = smp->initial_path[++smp->hop_ptr];
		else
			out = answer(sib_ports, number(from), smp) ? number(from) : 0;
	}
	if (out && out <= SIB_PORTS && sib_state(&sib_ports[out].info) != IB_PORT_DOWN)
		sib_deliver_smp(&sib_ports[out], SIB_PERMISSIVE, smp);
}

/* The counters that sysfs shows. Those of errors stay zero. */
static void performance(struct sib_end *end, struct ib_pma_mad *mad)
{
	struct ib_pma_portcounters_ext counters = {
		.port_select = end->num,
		.port_xmit_data = cpu_to_be64(end->tx_bytes / 4), .port_xmit_packets = cpu_to_be64(end->tx_packets),
		.port_rcv_data = cpu_to_be64(end->rx_bytes / 4), .port_rcv_packets = cpu_to_be64(end->rx_packets),
	};
	struct ib_class_port_info class = {
		.base_version = 1, .class_version = 1, .capability_mask = IB_PMA_CLASS_CAP_EXT_WIDTH,
	};

	memset(mad->data, 0, sizeof(mad->data));
	mad->mad_hdr.method = IB_MGMT_METHOD_GET_RESP;
	if (mad->mad_hdr.attr_id == IB_PMA_CLASS_PORT_INFO)
		memcpy(mad->data, &class, sizeof(class));
	else if (mad->mad_hdr.attr_id == IB_PMA_PORT_COUNTERS_EXT)
		memcpy(mad->data, &counters, sizeof(counters));
}

int sib_process_mad(struct ib_device *ib, int flags, u32 port_num, const struct ib_wc *wc,
		    const struct ib_grh *grh, const struct ib_mad *in, struct ib_mad *out,
		    size_t *size, u16 *pkey_index)
{
	const struct ib_mad_hdr *h = &in->mad_hdr;
	struct sib_end *end = sib_end_at(ib, port_num);

	sib_locked();
	switch (h->mgmt_class) {
	case IB_MGMT_CLASS_SUBN_LID_ROUTED:
	case IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE:
		/* SMInfo is the subnet manager's, and a VF on a shared port has no say. */
		if (h->attr_id == IB_SMP_ATTR_SM_INFO || (end->vport && h->method == IB_MGMT_METHOD_SET))
			break;
		*out = *in;
		if (answer(end->port, port_num, (struct ib_smp *)out))
			return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_REPLY;
		break;
	case IB_MGMT_CLASS_PERF_MGMT:
		if (h->method != IB_MGMT_METHOD_GET)
			break;
		*out = *in;
		performance(end, (struct ib_pma_mad *)out);
		return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_REPLY;
	}
	return IB_MAD_RESULT_SUCCESS;
}
