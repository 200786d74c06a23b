// The verdict on a call. It only looks up what the agent has decided.
#pragma once

#include "caller.h"

#define ALL_BITS(key) (8 * (sizeof(key) - sizeof(__u32)))

enum { QPN_MASK = (1 << 24) - 1 };

// An address is an address vector, from a program's memory or from the kernel's.
struct address {
	__u8 gid[16];
	__u16 lid;
	__u8 port;
	__u8 source;
	bool is_global;
};

// A change is what a program asks of a QP.
struct change {
	__u32 mask;
	__u32 state;
	__u32 remote_qpn;
	bool is_dc;
	struct address primary;
	struct address alternate;
};

// set_destination leaves out what the link type ignores, since programs leave rubbish there.
static __always_inline void set_destination(struct destination *to, const struct device *device, const struct address *address)
{
	to->port = address->port;
	if (address->port < 8 && (device->infiniband_ports & (1 << address->port)))
		to->lid = address->lid;
	if (address->is_global) {
		to->source = address->source;
		__builtin_memcpy(to->gid, address->gid, sizeof(to->gid));
	}
}

static __always_inline void describe_change(struct call *call, const struct device *device, const struct change *change)
{
	bool sets_state = change->mask & IB_QP_STATE;
	bool starts_receiving = sets_state && change->state == IB_QPS_RTR;

	call->first.to.device = device->index;
	if (change->is_dc && starts_receiving) {
		call->first.want = WANT_DEVX;
	} else if (change->mask & IB_QP_AV) {
		call->first.want = WANT_CONNECTION;
		call->first.remote_qpn = change->mask & IB_QP_DEST_QPN ? change->remote_qpn & QPN_MASK : QPN_UNSTATED;
		set_destination(&call->first.to, device, &change->primary);
	} else if (starts_receiving) {
		call->first.want = WANT_DATAGRAM_QP;
	} else if (sets_state && change->state == IB_QPS_RTS) {
		call->first.want = WANT_SENDING;
	}
	if (change->mask & IB_QP_ALT_PATH) {
		call->alternate.want = WANT_CONNECTION;
		call->alternate.remote_qpn = QPN_ALTERNATE_PATH;
		call->alternate.to.device = device->index;
		set_destination(&call->alternate.to, device, &change->alternate);
	}
}

static __always_inline void describe_address_handle(struct call *call, const struct device *device, const struct address *address)
{
	call->first.want = WANT_ADDRESS_HANDLE;
	call->first.remote_qpn = QPN_DATAGRAMS;
	call->first.to.device = device->index;
	set_destination(&call->first.to, device, address);
}

static __always_inline void describe_devx(struct call *call, const struct device *device)
{
	call->first.want = WANT_DEVX;
	call->first.to.device = device->index;
}

static __always_inline const struct identity *find_open(const struct caller *caller, const struct claim *claim)
{
	struct open_key key = { .bits = ALL_BITS(key), .to = claim->to };
	void *table = bpf_map_lookup_elem(&open_peers, &caller->id);

	if (!caller->device.by_source)
		key.to.source = 0;
	return table ? bpf_map_lookup_elem(table, &key) : NULL;
}

static __always_inline bool is_approved(const struct caller *caller, const struct claim *claim)
{
	struct approval_key key = { .bits = ALL_BITS(key), .to = claim->to, .remote_qpn = claim->remote_qpn };
	void *table = bpf_map_lookup_elem(&approvals, &caller->id);

	key.to.source = 0;
	return table && bpf_map_lookup_elem(table, &key);
}

static __always_inline bool allows(const struct caller *caller, const struct claim *claim)
{
	if (claim->want == WANT_NOTHING)
		return true;
	if (caller->pod->is_quarantined)
		return false;
	switch (claim->want) {
	case WANT_CONNECTION:
	case WANT_ADDRESS_HANDLE:
		return !caller->device.is_restricted || find_open(caller, claim) || is_approved(caller, claim);
	case WANT_DATAGRAM_QP:
		return !caller->device.refuses_datagram_qps;
	case WANT_DEVX:
		return !caller->device.refuses_devx;
	default:
		return true;
	}
}

// find_denied is NULL for a call that is allowed.
static __always_inline const struct claim *find_denied(const struct caller *caller, const struct call *call)
{
	if (!allows(caller, &call->first))
		return &call->first;
	if (!allows(caller, &call->alternate))
		return &call->alternate;
	return NULL;
}

// note_named leaves out approved connections, which the agent knows of already.
static __always_inline void note_named(const struct caller *caller, const struct claim *claim)
{
	struct named_key key = { .bits = ALL_BITS(key), .to = claim->to };
	struct identity unknown = {};

	if (claim->want != WANT_CONNECTION && claim->want != WANT_ADDRESS_HANDLE)
		return;
	if (claim->want == WANT_ADDRESS_HANDLE)
		key.datagram_pid = bpf_get_current_pid_tgid() >> 32;
	void *table = bpf_map_lookup_elem(&named_peers, &caller->id);
	if (!table || bpf_map_lookup_elem(table, &key))
		return;
	const struct identity *identity = find_open(caller, claim);
	if (!identity && caller->device.is_restricted && claim->want == WANT_CONNECTION)
		return;
	// The agent sees for itself that the table is full.
	bpf_map_update_elem(table, &key, identity ? identity : &unknown, BPF_NOEXIST);
}
