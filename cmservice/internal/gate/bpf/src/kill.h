// A program cannot undo what the kernel has done. But a QP dies with its verbs file,
// and the file with the last process that has it.
#pragma once

#include "caller.h"

struct bpf_iter_task {
	__u64 opaque[3];
};

struct bpf_iter_num {
	__u64 opaque[1];
};

enum pid_type { PIDTYPE_TGID = 1 };
enum { BPF_TASK_ITER_ALL_THREADS = 1 };

// These are weak, so that the programs load on a kernel without them. The newest is from Linux 6.13.
extern int bpf_iter_task_new(struct bpf_iter_task *it, struct task_struct *task, unsigned int flags) __weak __ksym;
extern struct task_struct *bpf_iter_task_next(struct bpf_iter_task *it) __weak __ksym;
extern void bpf_iter_task_destroy(struct bpf_iter_task *it) __weak __ksym;
extern int bpf_iter_num_new(struct bpf_iter_num *it, int start, int end) __weak __ksym;
extern int *bpf_iter_num_next(struct bpf_iter_num *it) __weak __ksym;
extern void bpf_iter_num_destroy(struct bpf_iter_num *it) __weak __ksym;
extern struct task_struct *bpf_task_acquire(struct task_struct *task) __weak __ksym;
extern void bpf_task_release(struct task_struct *task) __weak __ksym;
extern int bpf_send_signal_task(struct task_struct *task, int signal, enum pid_type type, __u64 value) __weak __ksym;

// is_of_pod goes by a process's main thread while that lives. So the agent, whose other threads visit pods, is never one.
static __always_inline bool is_of_pod(const struct task_struct *task, pod_id pod)
{
	const struct nsproxy *namespaces = BPF_CORE_READ(task, group_leader, nsproxy);
	struct caller owner;

	if (!namespaces)
		namespaces = BPF_CORE_READ(task, nsproxy);
	return find_pod(BPF_CORE_READ(namespaces, net_ns, net_cookie), &owner) && owner.id == pod;
}

static __always_inline bool has_descriptor_for(const struct files_struct *files, const void *verbs_file)
{
	const struct fdtable *table = BPF_CORE_READ(files, fdt);
	struct file **descriptors = BPF_CORE_READ(table, fd);
	struct bpf_iter_num numbers;
	bool found = false;
	int *number;

	bpf_iter_num_new(&numbers, 0, BPF_CORE_READ(table, max_fds));
	while (!found && (number = bpf_iter_num_next(&numbers))) {
		const struct file *file;

		bpf_probe_read_kernel(&file, sizeof(file), descriptors + *number);
		found = file && BPF_CORE_READ(file, private_data) == verbs_file;
	}
	bpf_iter_num_destroy(&numbers);
	return found;
}

// kill_other_holders is global, so that the verifier looks at its loops once, and not for each way to them.
__noinline int kill_other_holders(pod_id pod, __u64 verbs_file)
{
	const struct files_struct *last = NULL;
	struct bpf_iter_task tasks;
	struct task_struct *task;

	if (!bpf_send_signal_task)
		return 0;
	bpf_iter_task_new(&tasks, NULL, BPF_TASK_ITER_ALL_THREADS);
	while ((task = bpf_iter_task_next(&tasks))) {
		// The threads of a process come one after another, and usually share their descriptors.
		const struct files_struct *files = BPF_CORE_READ(task, files);
		bool is_new = files != last;

		last = files;
		if (!is_new || !is_of_pod(task, pod) || !has_descriptor_for(files, (const void *)verbs_file))
			continue;
		struct task_struct *holder = bpf_task_acquire(task);
		if (holder) {
			bpf_send_signal_task(holder, SIGKILL, PIDTYPE_TGID, 0);
			bpf_task_release(holder);
		}
	}
	bpf_iter_task_destroy(&tasks);
	return 0;
}

static __always_inline void kill_holders(pod_id pod, const struct ib_uverbs_file *file)
{
	__u64 address;

	bpf_send_signal(SIGKILL);
	// A global function takes no kernel pointer. To the verifier, a copy is only a number.
	bpf_probe_read_kernel(&address, sizeof(address), &file);
	kill_other_holders(pod, address);
}
