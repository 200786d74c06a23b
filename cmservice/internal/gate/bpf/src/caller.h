// Which pod a task belongs to, and what that pod's entry says of a device.
#pragma once

#include "maps.h"

struct caller {
	pod_id id;
	const struct pod *pod;
	// All zero but for its index, unless is_attached.
	struct device device;
	bool is_attached;
};

// find_pod is false for the host's namespace, and for other plugins' pods.
static __always_inline bool find_pod(__u64 cookie, struct caller *caller)
{
	caller->id = cookie;
	caller->pod = bpf_map_lookup_elem(&pods, &cookie);
	if (caller->pod)
		return true;
	const struct made_namespace *made = bpf_map_lookup_elem(&made_namespaces, &cookie);
	if (!made)
		return false;
	caller->id = made->pod;
	caller->pod = bpf_map_lookup_elem(&pods, &caller->id);
	return caller->pod != NULL;
}

static __always_inline bool find_caller(struct caller *caller)
{
	return find_pod(bpf_get_current_task_btf()->nsproxy->net_ns->net_cookie, caller);
}

// find_device is false if the gate has no say in the caller's use of it.
static __always_inline bool find_device(struct caller *caller, __u32 index)
{
	const struct pod *pod = caller->pod;

	caller->device.index = index;
	for (int i = 0; i < MAX_DEVICES && i < pod->device_count; i++) {
		if (pod->devices[i].index == index) {
			caller->device = pod->devices[i];
			caller->is_attached = true;
			break;
		}
	}
	return caller->is_attached || pod->is_quarantined;
}

static __always_inline bool is_restricted(const struct caller *caller)
{
	return caller->device.is_restricted || caller->pod->is_quarantined;
}

static __always_inline __u32 device_of_file(const struct ib_uverbs_file *file)
{
	return BPF_CORE_READ(file, device, ib_dev, index);
}
