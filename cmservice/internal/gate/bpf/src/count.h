// What pods do, for flows and qps. Nothing here bears on a verdict.
#pragma once

#include "decide.h"
#include "tell.h"

static __always_inline struct count *find_count(pod_id pod, const struct count_key *key, __u64 now)
{
	void *table = bpf_map_lookup_elem(&counts, &pod);

	if (!table)
		return NULL;
	struct count *count = bpf_map_lookup_elem(table, key);

	if (count)
		return count;
	struct count empty = { .first_nanoseconds = now };

	bpf_map_update_elem(table, key, &empty, BPF_NOEXIST);
	return bpf_map_lookup_elem(table, key);
}

static __always_inline bool names_peer(const struct claim *claim)
{
	return claim->want == WANT_CONNECTION || claim->want == WANT_ADDRESS_HANDLE || claim->want == WANT_GROUP;
}

// count_call writes the tally last. So the agent, which reads that first, misses no count.
static __always_inline void count_call(pod_id pod, const struct claim *claim, bool is_refused)
{
	if (!names_peer(claim))
		return;
	struct count_key key = { .bits = ALL_BITS(key), .to = claim->to, .want = claim->want, .is_refused = is_refused };
	__u64 now = bpf_ktime_get_boot_ns();
	struct count *count = find_count(pod, &key, now);

	if (count) {
		__sync_fetch_and_add(&count->calls, 1);
		count->last_nanoseconds = now;
		if (count->process.pid != bpf_get_current_pid_tgid() >> 32)
			read_process(&count->process);
	}
	struct tally *tally = tally_of(pod);

	if (tally && count)
		__sync_fetch_and_add(&tally->counted, 1);
	else if (tally)
		__sync_fetch_and_add(&tally->uncounted, 1);
}

// count_passed leaves out what the agent's CM has approved, and so knows more of. It reports whether it has counted.
static __always_inline bool count_passed(const struct caller *caller, const struct claim *claim)
{
	if (!names_peer(claim) || is_approved(caller, claim))
		return false;
	count_call(caller->id, claim, false);
	return true;
}

static __always_inline void note_peer(const struct ib_qp *qp, const struct claim *claim)
{
	struct qp_key key = { .device = claim->to.device, .qpn = qp->qp_num };
	struct qp_peer peer = { .to = claim->to, .remote_qpn = claim->remote_qpn };

	// Without room, qps lacks this QP's peer.
	bpf_map_update_elem(&qp_peers, &key, &peer, BPF_ANY);
}
