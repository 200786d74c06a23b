// Reports to the agent.
#pragma once

#include "caller.h"

static __always_inline struct tally *tally_of(pod_id pod)
{
	struct tally empty = {};
	struct tally *tally = bpf_map_lookup_elem(&tallies, &pod);

	if (tally)
		return tally;
	bpf_map_update_elem(&tallies, &pod, &empty, BPF_NOEXIST);
	return bpf_map_lookup_elem(&tallies, &pod);
}

static __always_inline void read_process(struct process *process)
{
	process->pid = bpf_get_current_pid_tgid() >> 32;
	process->uid = (__u32)bpf_get_current_uid_gid();
	// A thread may have a name of its own.
	bpf_probe_read_kernel(process->command, sizeof(process->command), bpf_get_current_task_btf()->group_leader->comm);
}

// tell only counts what is over the pod's share, so that a flood leaves the ring to the others.
static __always_inline void tell(pod_id pod, const struct claim *claim, enum outcome outcome)
{
	struct tally *tally = tally_of(pod);
	struct report *report = NULL;

	if (!tally)
		return;
	if (tally->reported[outcome] < MAX_REPORTS)
		report = bpf_ringbuf_reserve(&reports, sizeof(*report), 0);
	if (!report) {
		__sync_fetch_and_add(&tally->unreported[outcome], 1);
		return;
	}
	__sync_fetch_and_add(&tally->reported[outcome], 1);
	report->pod = pod;
	report->claim = *claim;
	report->outcome = outcome;
	report->padding = 0;
	read_process(&report->process);
	bpf_ringbuf_submit(report, 0);
}
