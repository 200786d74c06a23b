// The agent can close the gate between the two checks of a call. The first therefore notes what
// it lets through, so that the second can tell such a call from one that has cheated.
#pragma once

#include "maps.h"

// The kernel's longest wait in these calls is a second, for the peer's MAC.
#define PASS_NANOSECONDS (5 * 1000000000ULL)

// give_pass takes NULL for a call that nothing restricts.
static __always_inline void give_pass(const struct call *call)
{
	struct pass *pass = bpf_task_storage_get(&passes, bpf_get_current_task_btf(), NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);

	if (!pass)
		return;
	pass->nanoseconds = bpf_ktime_get_ns();
	pass->is_unrestricted = call == NULL;
	if (call)
		pass->call = *call;
}

static __always_inline bool is_same_call(const struct call *a, const struct call *b)
{
	const __u32 *words_a = (const __u32 *)a;
	const __u32 *words_b = (const __u32 *)b;
	__u32 difference = 0;

	for (unsigned int i = 0; i < sizeof(*a) / sizeof(__u32); i++)
		difference |= words_a[i] ^ words_b[i];
	return difference == 0;
}

// use_pass reports whether the thread has a pass for the call. It serves once.
static __always_inline bool use_pass(const struct call *call)
{
	struct pass *pass = bpf_task_storage_get(&passes, bpf_get_current_task_btf(), NULL, 0);

	if (!pass || bpf_ktime_get_ns() - pass->nanoseconds > PASS_NANOSECONDS)
		return false;
	pass->nanoseconds = 0;
	return pass->is_unrestricted || is_same_call(&pass->call, call);
}
