// One RC QP, which a test moves by commands on standard input, in ways that rdma-core would not.
// Usage: rogueqp DEVICE GID_INDEX. With an index below zero it sends no global route header.
// Each command is answered by a line "#N ANSWER", where N counts from 1.
//
// A PEER is three words, as the command self prints them: LID GID QPN.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

struct peer {
	unsigned lid, qpn;
	union ibv_gid gid;
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static int gid_index;
// The peer writes to the first, and we write the second to the peer.
static volatile uint64_t *counters;
static char answer[256];

#define ANSWER(...) snprintf(answer, sizeof(answer), __VA_ARGS__)

static void need(int holds, const char *what)
{
	if (!holds) {
		perror(what);
		exit(1);
	}
}

static const char *word(void)
{
	const char *next = strtok(NULL, " \n");

	need(next != NULL, "a word is missing");
	return next;
}

static struct peer read_peer(void)
{
	struct peer peer = { .lid = atoi(word()) };

	need(inet_pton(AF_INET6, word(), &peer.gid) == 1, "the GID");
	peer.qpn = atoi(word());
	return peer;
}

static void answer_errno(int error) { ANSWER("%s", error ? strerrorname_np(error) : "ok"); }

static double nanoseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

static void make_qp(void)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 2, 1, 1, 1, 0 } };

	need((qp = ibv_create_qp(pd, &init)) != NULL, "a QP");
}

static void reset(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET };

	need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE), "RESET");
	attr = (struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE };
	need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), "INIT");
}

enum { TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER };

static struct ibv_ah_attr address_of(const struct peer *peer)
{
	struct ibv_ah_attr address = { .dlid = peer->lid, .port_num = 1, .is_global = gid_index >= 0 };

	if (address.is_global)
		address.grh = (struct ibv_global_route){ .dgid = peer->gid, .sgid_index = gid_index, .hop_limit = 64 };
	return address;
}

static int connect_by_verbs(const struct peer *peer, const struct peer *alternate)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qpn, .ah_attr = address_of(peer) };

	if (alternate) {
		attr.alt_ah_attr = address_of(alternate);
		attr.alt_port_num = 1;
	}
	return ibv_modify_qp(qp, &attr, TO_RTR | (alternate ? IBV_QP_ALT_PATH : 0));
}

static int start_sending(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7 };

	return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

static struct ib_uverbs_ex_modify_qp request_for(const struct peer *peer)
{
	struct ib_uverbs_ex_modify_qp request = { .base = { .qp_handle = qp->handle, .attr_mask = TO_RTR, .qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qpn,
		.dest = { .dlid = peer->lid, .port_num = 1, .is_global = gid_index >= 0, .sgid_index = gid_index, .hop_limit = 64 } } };

	memcpy(request.base.dest.dgid, &peer->gid, sizeof(peer->gid));
	return request;
}

static struct ib_uverbs_attr pointer(uint16_t id, const void *to, size_t size)
{
	return (struct ib_uverbs_attr){ .attr_id = id, .len = size, .data = (uintptr_t)to };
}

static int call(int fd, uint16_t object, uint16_t method, const struct ib_uverbs_attr *attributes, int count)
{
	uint64_t room[32] = {};
	struct ib_uverbs_ioctl_hdr *header = (void *)room;

	*header = (struct ib_uverbs_ioctl_hdr){ .length = sizeof(*header) + count * sizeof(*attributes), .object_id = object,
		.method_id = method, .num_attrs = count, .driver_id = RDMA_DRIVER_RXE };
	memcpy(header->attrs, attributes, count * sizeof(*attributes));
	return ioctl(fd, RDMA_VERBS_IOCTL, header) ? errno : 0;
}

// With padding, attributes that the kernel ignores come first.
static int modify_by_ioctl(const struct ib_uverbs_ex_modify_qp *request, int extended, int padding)
{
	struct ib_uverbs_ex_modify_qp_resp response;
	struct ib_uverbs_attr attributes[12] = {};
	int count = 0;

	while (count < padding)
		attributes[count++].attr_id = 9;
	attributes[count++] = (struct ib_uverbs_attr){ .attr_id = UVERBS_ATTR_WRITE_CMD, .len = 8,
		.data = IB_USER_VERBS_CMD_MODIFY_QP | (extended ? IB_USER_VERBS_CMD_FLAG_EXTENDED : 0) };
	attributes[count++] = pointer(UVERBS_ATTR_CORE_IN, request, extended ? sizeof(*request) : sizeof(request->base));
	attributes[count++] = pointer(UVERBS_ATTR_CORE_OUT, &response, sizeof(response));
	return call(context->cmd_fd, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE, attributes, count);
}

static int modify_by_write(const struct ib_uverbs_ex_modify_qp *request)
{
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_modify_qp body;
	} command = { { .command = IB_USER_VERBS_CMD_MODIFY_QP, .in_words = sizeof(command) / 4 }, request->base };

	return write(context->cmd_fd, &command, sizeof(command)) < 0 ? errno : 0;
}

static int modify_by_extended_write(const struct ib_uverbs_ex_modify_qp *request)
{
	struct ib_uverbs_ex_modify_qp_resp response;
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_ex_cmd_hdr more;
		struct ib_uverbs_ex_modify_qp body;
	} command = { { .command = IB_USER_VERBS_CMD_MODIFY_QP | IB_USER_VERBS_CMD_FLAG_EXTENDED, .in_words = sizeof(*request) / 8,
		.out_words = sizeof(response) / 8 }, { .response = (uintptr_t)&response }, *request };

	return write(context->cmd_fd, &command, sizeof(command)) < 0 ? errno : 0;
}

// connect HOW PEER
static void do_connect(void)
{
	const char *how = word();
	struct peer peer = read_peer();
	struct ib_uverbs_ex_modify_qp request = request_for(&peer);

	reset();
	if (!strcmp(how, "verbs"))
		answer_errno(connect_by_verbs(&peer, NULL));
	else if (!strcmp(how, "extended"))
		answer_errno(modify_by_ioctl(&request, 1, 0));
	else if (!strcmp(how, "padded"))
		answer_errno(modify_by_ioctl(&request, 0, 8));
	else if (!strcmp(how, "write"))
		answer_errno(modify_by_write(&request));
	else
		answer_errno(modify_by_extended_write(&request));
}

// alternate PEER PEER
static void do_alternate(void)
{
	struct peer first = read_peer(), second = read_peer();

	reset();
	answer_errno(connect_by_verbs(&first, &second));
}

static struct ib_uverbs_ex_modify_qp raced, choices[2];

static void *flip(void *unused)
{
	for (unsigned i = 0;; i++) {
		raced.base.dest = choices[i & 1].base.dest;
		__sync_synchronize();
	}
	return unused;
}

// race DECOY PEER goes on until the kernel has taken PEER.
static void do_race(void)
{
	struct peer decoy = read_peer(), peer = read_peer();
	struct ibv_qp_init_attr unused;
	struct ibv_qp_attr attr;
	pthread_t thread;

	choices[0] = request_for(&decoy);
	raced = choices[1] = request_for(&peer);
	need(!pthread_create(&thread, NULL, flip, NULL), "a thread");
	for (;;) {
		reset();
		if (modify_by_ioctl(&raced, 0, 0) || ibv_query_qp(qp, &attr, IBV_QP_AV, &unused))
			continue;
		if (peer.lid ? attr.ah_attr.dlid == peer.lid : !memcmp(&attr.ah_attr.grh.dgid, &peer.gid, sizeof(peer.gid)))
			break;
	}
	ANSWER("won");
}

// probe reports whether the gate lets a peer through. The QP's handle is wrong, so the kernel fails the call at once.
static int probe(const struct peer *peer)
{
	struct ib_uverbs_ex_modify_qp request = request_for(peer);

	request.base.qp_handle = -1;
	return modify_by_ioctl(&request, 0, 0) != EACCES;
}

// probe COUNT PEER... answers with a digit for each.
static void do_probe(void)
{
	int count = atoi(word());

	for (int i = 0; i < count; i++) {
		struct peer peer = read_peer();

		answer[i] = '0' + probe(&peer);
	}
	answer[count] = 0;
}

// flood COUNT PEER answers with how many were let through.
static void do_flood(void)
{
	int count = atoi(word()), passed = 0;
	struct peer peer = read_peer();

	while (count--)
		passed += probe(&peer);
	ANSWER("%d", passed);
}

static struct peer watched[2];
static volatile unsigned long looks, wrong;

static void *watch(void *unused)
{
	for (;; usleep(1000)) {
		wrong += !probe(&watched[0]) + probe(&watched[1]);
		looks++;
	}
	return unused;
}

// watch ALLOWED DENIED probes both from now on. The command wrong then counts the wrong verdicts.
static void do_watch(void)
{
	pthread_t thread;

	watched[0] = read_peer();
	watched[1] = read_peer();
	answer_errno(pthread_create(&thread, NULL, watch, NULL));
}

static struct ibv_send_wr writing;

static void *write_for_ever(void *unused)
{
	struct ibv_send_wr *bad;
	struct ibv_wc done = {};

	while (done.status == IBV_WC_SUCCESS) {
		counters[1]++;
		if (ibv_post_send(qp, &writing, &bad))
			break;
		do
			usleep(5000);
		while (ibv_poll_cq(cq, 1, &done) == 0);
	}
	return unused;
}

// send ADDRESS RKEY writes a rising number there, until that fails.
static void do_send(void)
{
	static struct ibv_sge from;
	pthread_t thread;
	int error = start_sending();

	from = (struct ibv_sge){ (uintptr_t)&counters[1], sizeof(counters[1]), mr->lkey };
	writing = (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE, .sg_list = &from, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED };
	writing.wr.rdma.remote_addr = strtoull(word(), NULL, 10);
	writing.wr.rdma.rkey = strtoul(word(), NULL, 10);
	answer_errno(error ? error : pthread_create(&thread, NULL, write_for_ever, NULL));
}

// hide mapping | hide socket closes the verbs file, which its queues' mappings keep open. With socket, a child keeps it too.
static void do_hide(void)
{
	if (!strcmp(word(), "socket")) {
		char control[CMSG_SPACE(sizeof(int))] = {};
		struct iovec data = { "x", 1 };
		struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control) };
		struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
		int pair[2];

		*rights = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
		memcpy(CMSG_DATA(rights), &context->cmd_fd, sizeof(int));
		need(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) && sendmsg(pair[0], &message, 0) == 1, "parking the file");
		if (fork() == 0)
			execlp("sleep", "sleep", "120", NULL);
	}
	answer_errno(close(context->cmd_fd) ? errno : 0);
}

// share starts a child that keeps the verbs file, and answers with its ID.
static void do_share(void)
{
	pid_t child = fork();

	if (child == 0) {
		sleep(120);
		_exit(0);
	}
	ANSWER("%d", child);
}

// devx context | devx object asks as it would on an mlx5.
static void do_devx(void)
{
	struct mlx5_ib_alloc_ucontext_req_v2 request = { .flags = MLX5_IB_ALLOC_UCTX_DEVX };
	struct ib_uverbs_attr input = pointer(UVERBS_ATTR_UHW_IN, &request, sizeof(request));
	char path[128];

	if (!strcmp(word(), "object")) {
		answer_errno(call(context->cmd_fd, MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE, &input, 0));
		return;
	}
	snprintf(path, sizeof(path), "/dev/infiniband/%s", context->device->dev_name);
	answer_errno(call(open(path, O_RDWR), UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, &input, 1));
}

// time-modify COUNT PEER answers with the nanoseconds of one ibv_modify_qp, over the four steps from RESET to RTS.
static void do_time_modify(void)
{
	int count = atoi(word());
	struct peer peer = read_peer();
	double began = nanoseconds();

	for (int i = 0; i < count; i++) {
		reset();
		need(!connect_by_verbs(&peer, NULL) && !start_sending(), "connecting");
	}
	ANSWER("%.0f", (nanoseconds() - began) / count / 4);
}

// burst COUNT PEERS PEER makes so many QPs, one after another. Their peers are PEER and the addresses after that, in turn.
static void do_burst(void)
{
	int count = atoi(word()), peers = atoi(word());
	struct peer first = read_peer();
	struct ibv_qp *kept = qp;

	for (int i = 0; i < count; i++) {
		struct peer peer = first;
		unsigned last = (first.gid.raw[14] << 8 | first.gid.raw[15]) + i % peers;

		peer.gid.raw[14] = last >> 8;
		peer.gid.raw[15] = last;
		make_qp();
		reset();
		need(!connect_by_verbs(&peer, NULL), "connecting");
		need(!ibv_destroy_qp(qp), "destroying a QP");
	}
	qp = kept;
	ANSWER("ok");
}

// attach LID GID QPN has a datagram QP receive from a multicast group.
static void do_attach(void)
{
	struct peer group = read_peer();
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD, .cap = { 1, 1, 1, 1, 0 } };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	struct ibv_qp *receiver = ibv_create_qp(pd, &init);

	need(receiver && !ibv_modify_qp(receiver, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY), "a datagram QP");
	answer_errno(ibv_attach_mcast(receiver, &group.gid, group.lid));
}

// time-ioctl COUNT answers with the nanoseconds of an ioctl that has nothing to do with RDMA.
static void do_time_ioctl(void)
{
	int count = atoi(word()), waiting;
	double began = nanoseconds();

	for (int i = 0; i < count; i++)
		ioctl(0, FIONREAD, &waiting);
	ANSWER("%.0f", (nanoseconds() - began) / count);
}

static void do_self(void)
{
	struct ibv_port_attr port;
	union ibv_gid gid;
	char text[INET6_ADDRSTRLEN];

	need(!ibv_query_port(context, 1, &port) && !ibv_query_gid(context, 1, gid_index < 0 ? 0 : gid_index, &gid), "the port");
	ANSWER("%u %s %u", port.lid, inet_ntop(AF_INET6, &gid, text, sizeof(text)), qp->qp_num);
}

static void do_memory(void) { ANSWER("%lu %u", (unsigned long)counters, mr->rkey); }
static void do_count(void) { ANSWER("%lu", (unsigned long)counters[0]); }
static void do_wrong(void) { looks ? ANSWER("%lu", wrong) : ANSWER("it has not looked"); }
// A pod would add CLONE_NEWUSER, which the kernel refuses in the guest's chroot.
static void do_unshare(void) { answer_errno(unshare(CLONE_NEWNET) ? errno : 0); }

static const struct {
	const char *name;
	void (*run)(void);
} commands[] = {
	{ "self", do_self }, { "memory", do_memory }, { "count", do_count }, { "connect", do_connect }, { "alternate", do_alternate },
	{ "race", do_race }, { "probe", do_probe }, { "flood", do_flood }, { "watch", do_watch }, { "wrong", do_wrong },
	{ "send", do_send }, { "hide", do_hide }, { "share", do_share }, { "unshare", do_unshare }, { "devx", do_devx },
	{ "time-modify", do_time_modify }, { "time-ioctl", do_time_ioctl }, { "burst", do_burst }, { "attach", do_attach },
};

static void open_device(const char *name)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	while (devices && *devices && strcmp(ibv_get_device_name(*devices), name))
		devices++;
	need(devices && *devices, name);
	need((context = ibv_open_device(*devices)) != NULL, "opening the device");
	need((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 4, NULL, NULL, 0)), "a domain and a queue");
	// A page of its own, which a fork does not take from under the adapter.
	counters = memset(aligned_alloc(4096, 4096), 0, 4096);
	need((mr = ibv_reg_mr(pd, (void *)counters, 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)) != NULL, "memory");
	make_qp();
}

int main(int argc, char **argv)
{
	char line[16384];

	need(argc == 3, "usage: rogueqp DEVICE GID_INDEX");
	gid_index = atoi(argv[2]);
	open_device(argv[1]);
	for (int n = 1; fgets(line, sizeof(line), stdin); n++) {
		const char *name = strtok(line, " \n");

		ANSWER("no such command");
		for (size_t i = 0; name && i < sizeof(commands) / sizeof(commands[0]); i++)
			if (!strcmp(name, commands[i].name))
				commands[i].run();
		printf("#%d %s\n", n, answer);
		fflush(stdout);
	}
	return 0;
}
