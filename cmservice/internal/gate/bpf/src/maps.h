// What the agent and the programs share. The maps are pinned, so a change to any layout
// here needs a new gatedir.Version.
#pragma once

#include "kernel.h"

// A pod is known by the cookie of its network namespace, which is never given out again.
typedef __u64 pod_id;
#define NO_POD 0

enum limit {
	MAX_PODS = 1 << 14,
	MAX_MADE_NAMESPACES = 1 << 16,
	MAX_QP_PEERS = 1 << 20,
	// These hold for each pod.
	MAX_DEVICES = 64,
	MAX_OPEN = 1 << 17,
	MAX_APPROVALS = 1 << 18,
	MAX_NAMED = 1 << 14,
	MAX_COUNTS = 1 << 14,
	// A pod may send so many reports of each outcome until the agent has next taken its tally.
	MAX_REPORTS = 32,
};

// A device is one that some of a pod's attachments are on.
struct device {
	__u32 index;
	// Bit n is set if port n is InfiniBand.
	__u8 infiniband_ports;
	// Unless is_restricted, nothing is refused, and the fields after it are false.
	bool is_restricted;
	// Several attachments share a RoCE port, so the source address says whose rules apply.
	bool by_source;
	bool refuses_datagram_qps;
	// This covers DC as well: with either, a QP reaches peers that the kernel is never told of.
	bool refuses_devx;
	__u8 padding[3];
};

struct pod {
	// That of its namespace, by which the agent's records know it.
	__u64 inode;
	// A quarantine covers every device, also those that are not listed.
	bool is_quarantined;
	bool is_restricted;
	__u16 device_count;
	__u32 padding;
	struct device devices[MAX_DEVICES];
};

// A made_namespace is one that a pod's process has made, and so is still that pod's.
struct made_namespace {
	pod_id pod;
	__u64 inode;
};

// A destination is where a QP or an address handle leads. The fields are in the order in which a prefix covers them.
struct destination {
	__u32 device;
	__u8 port;
	// The source GID's index. It is zero except in the map of open peers, for a device that is by_source.
	__u8 source;
	// The LID is zero on RoCE, and the GID on InfiniBand without a global route header.
	__u16 lid;
	__u8 gid[16];
};

// An identity is what policy knows an InfiniBand destination as. The programs only copy it.
struct identity {
	__u8 gid[16];
	__u8 ip[16];
};

struct open_key {
	__u32 bits;
	struct destination to;
};

// These stand in for a remote QP's number, which has 24 bits.
enum pseudo_qpn {
	QPN_DATAGRAMS = 1 << 24,
	QPN_ALTERNATE_PATH,
	QPN_UNSTATED,
};

struct approval_key {
	__u32 bits;
	struct destination to;
	__u32 remote_qpn;
};

// An admission is what the agent needs to judge an approval of datagrams again. The programs do not read it.
struct admission {
	__u64 service_id;
	struct identity peer;
	__u32 scope;
	__u16 pkey;
	bool is_inbound;
	bool is_foreign;
};

struct named_key {
	__u32 bits;
	struct destination to;
	// The process that made an address handle, or zero for a connected QP.
	__u32 datagram_pid;
};

struct process {
	__u32 pid;
	__u32 uid;
	__u8 command[16];
};

struct count_key {
	__u32 bits;
	// It always has the source.
	struct destination to;
	// An enum want.
	__u16 want;
	bool is_refused;
	__u8 padding;
};

// A count is of the calls that have one key. Its times are CLOCK_BOOTTIME's, and its process is the last call's.
struct count {
	__u64 calls;
	__u64 first_nanoseconds;
	__u64 last_nanoseconds;
	struct process process;
};

struct qp_key {
	__u32 device;
	__u32 qpn;
};

struct qp_peer {
	struct destination to;
	__u32 remote_qpn;
};

// A pod's tables are tries, since those take no memory for entries that they lack.
#define TABLE(key_type, value_type, limit) \
	__uint(type, BPF_MAP_TYPE_LPM_TRIE); \
	__uint(map_flags, BPF_F_NO_PREALLOC); \
	__uint(max_entries, limit); \
	__uint(key_size, sizeof(key_type)); \
	__uint(value_size, sizeof(value_type))

#define TABLE_OF_EACH_POD(table) \
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS); \
	__uint(map_flags, BPF_F_NO_PREALLOC); \
	__uint(max_entries, MAX_PODS); \
	__type(key, pod_id); \
	__array(values, struct table)

#define HASH(key_type, value_type, limit) \
	__uint(type, BPF_MAP_TYPE_HASH); \
	__uint(map_flags, BPF_F_NO_PREALLOC); \
	__uint(max_entries, limit); \
	__type(key, key_type); \
	__type(value, value_type)

// The peers that any QP may name.
struct open_table { TABLE(struct open_key, struct identity, MAX_OPEN); };
// The remote QPs that the agent's CM has approved.
struct approval_table { TABLE(struct approval_key, struct admission, MAX_APPROVALS); };
// The peers that the pod has named, but for those of approved connections. It tells the agent
// whether a new policy leaves anything to stop.
struct named_table { TABLE(struct named_key, struct identity, MAX_NAMED); };

// What the pod has done without a CM, and all that it was refused. It is summed up here, so that no burst is too
// fast and no agent need be running. The agent takes it by putting an empty one in its place.
struct count_table { TABLE(struct count_key, struct count, MAX_COUNTS); };

struct { HASH(pod_id, struct pod, MAX_PODS); } pods SEC(".maps");
struct { HASH(__u64, struct made_namespace, MAX_MADE_NAMESPACES); } made_namespaces SEC(".maps");
struct { TABLE_OF_EACH_POD(open_table); } open_peers SEC(".maps");
struct { TABLE_OF_EACH_POD(approval_table); } approvals SEC(".maps");
struct { TABLE_OF_EACH_POD(named_table); } named_peers SEC(".maps");
struct { TABLE_OF_EACH_POD(count_table); } counts SEC(".maps");
// The peer of each QP of a pod that no CM has connected, for as long as the QP exists.
struct { HASH(struct qp_key, struct qp_peer, MAX_QP_PEERS); } qp_peers SEC(".maps");

// What a call asks for.
enum want {
	WANT_NOTHING,
	WANT_CONNECTION,
	WANT_ADDRESS_HANDLE,
	// A QP is to receive, and names no peer.
	WANT_DATAGRAM_QP,
	WANT_SENDING,
	WANT_DEVX,
	// A QP is to receive a multicast group's datagrams. That is counted, and not judged.
	WANT_GROUP,
};

// A claim is one thing that a call asks for. It has no padding, so that two can be compared.
struct claim {
	struct destination to;
	__u32 remote_qpn;
	enum want want;
};

// A call can name an alternate path beside its first claim.
struct call {
	struct claim first;
	struct claim alternate;
};

// A pass is the last call of a thread that the first check has let through.
struct pass {
	__u64 nanoseconds;
	// The call is not read if nothing restricts it.
	bool is_unrestricted;
	struct call call;
};

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct pass);
} passes SEC(".maps");

enum outcome {
	// The call failed with EACCES.
	OUTCOME_REFUSED,
	// The call went round the first check, so its process was killed.
	OUTCOME_KILLED,
	// The call was allowed as it began, and no longer as it ended.
	OUTCOME_OVERTAKEN,
	// A client in the kernel has connected a QP. Nothing here can tell whose that is, so its pod is NO_POD.
	OUTCOME_KERNEL_QP,
	OUTCOMES,
};

struct report {
	pod_id pod;
	// Its destination always has the source.
	struct claim claim;
	enum outcome outcome;
	struct process process;
	__u32 padding;
};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 20);
} reports SEC(".maps");

// A tally counts a pod's outcomes. The agent deletes it as it reads it, which renews the pod's share of the ring.
struct tally {
	__u32 reported[OUTCOMES];
	__u32 unreported[OUTCOMES];
	// The calls that are in the pod's table of counts, and those for which it had no room.
	__u32 counted;
	__u32 uncounted;
};

struct { HASH(pod_id, struct tally, MAX_PODS); } tallies SEC(".maps");
