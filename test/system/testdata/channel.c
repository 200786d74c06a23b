/* channel OWN_IP PEER_IP checks an event channel's descriptor, through the
 * kernel's command ABI alone. The peer listens on port 1. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define _LINUX_IN6_H /* libc has already declared what it holds */
#include <rdma/rdma_user_cm.h>

#define CHECK(condition)                                                             \
	do {                                                                         \
		if (!(condition)) {                                                  \
			printf("line %d: %s (errno %d)\n", __LINE__, #condition, errno); \
			exit(1);                                                     \
		}                                                                    \
	} while (0)

enum { ADDR_RESOLVED = 0, ROUTE_RESOLVED = 2, CONNECT_RESPONSE = 5, DISCONNECTED = 10, THREADS = 8, ROUNDS = 50 };
static const char *own, *peer;
static int channel;

static int command(int fd, uint32_t number, const void *in, uint16_t size, uint16_t room)
{
	char buf[512];
	memcpy(buf, &(struct rdma_ucm_cmd_hdr){number, size, room}, 8);
	memcpy(buf + 8, in, size);
	return write(fd, buf, 8 + size) == 8 + size ? 0 : errno;
}
#define COMMAND(fd, name, type, room, ...) command(fd, RDMA_USER_CM_CMD_##name, &(struct rdma_ucm_##type){__VA_ARGS__}, sizeof(struct rdma_ucm_##type), room)

static int get_event(int fd, struct rdma_ucm_event_resp *e) { return COMMAND(fd, GET_EVENT, get_event, sizeof *e, (uintptr_t)e); }

static void expect(int fd, uint32_t kind)
{
	struct rdma_ucm_event_resp e;
	CHECK(get_event(fd, &e) == 0 && e.event == kind && e.status == 0 && e.uid == 42);
}

static uint32_t resolve(int fd, const char *ip)
{
	uint32_t id;
	struct rdma_ucm_resolve_ip r = {.timeout_ms = 5000};
	struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(1), .sin_addr = {inet_addr(ip)}};
	CHECK(COMMAND(fd, CREATE_ID, create_id, 4, .uid = 42, .response = (uintptr_t)&id, .ps = RDMA_PS_TCP) == 0);
	memcpy(&r.dst_addr, &to, sizeof to);
	r.id = id;
	CHECK(command(fd, RDMA_USER_CM_CMD_RESOLVE_IP, &r, sizeof r, 0) == 0);
	return id;
}

static uint32_t destroy(int fd, uint32_t id)
{
	uint32_t reported;
	CHECK(COMMAND(fd, DESTROY_ID, destroy_id, 4, .response = (uintptr_t)&reported, .id = id) == 0);
	return reported;
}

static int readable(int fd, int timeout_ms) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms); }

static void readiness(void)
{
	struct rdma_ucm_event_resp e;
	struct stat st;
	fd_set set;
	CHECK(fstat(channel, &st) == 0 && S_ISCHR(st.st_mode));
	CHECK(readable(channel, 0) == 0);
	fcntl(channel, F_SETFL, O_NONBLOCK);
	CHECK(get_event(channel, &e) == EAGAIN);
	uint32_t id = resolve(channel, own);
	FD_ZERO(&set);
	FD_SET(channel, &set);
	CHECK(select(channel + 1, &set, NULL, NULL, NULL) == 1);
	CHECK(destroy(channel, id) == 0); /* which takes its event back */
	CHECK(readable(channel, 0) == 0 && get_event(channel, &e) == EAGAIN);
	fcntl(channel, F_SETFL, 0);

	/* An ID takes its events along to another channel; a copy of a descriptor is the same channel. */
	int first = open("/dev/infiniband/rdma_cm", O_RDWR), other = dup(first);
	uint32_t reported;
	close(first);
	id = resolve(channel, own);
	CHECK(readable(channel, -1) == 1);
	CHECK(COMMAND(other, MIGRATE_ID, migrate_id, 4, .response = (uintptr_t)&reported, .id = id, .fd = channel) == 0);
	expect(other, ADDR_RESOLVED);
	CHECK(readable(channel, 0) == 0 && readable(other, 0) == 0);
	CHECK(COMMAND(channel, LISTEN, listen, 0, .id = id) == EINVAL);
	CHECK(COMMAND(other, JOIN_MCAST, join_mcast, 4, .id = id) == EOPNOTSUPP);
	CHECK(COMMAND(other, GET_EVENT, get_event, sizeof e, 0) == EFAULT && write(other, "x", 1) == -1 && errno == EINVAL);
	close(other);
}

static void on_alarm(int signal) { (void)signal; }

static void *resolve_later(void *unused)
{
	usleep(100000);
	resolve(channel, own);
	return unused;
}

static void signals(void)
{
	struct rdma_ucm_event_resp e;
	struct sigaction action = {.sa_handler = on_alarm};
	pthread_t thread;
	sigaction(SIGALRM, &action, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL);
	CHECK(get_event(channel, &e) == EINTR);
	action.sa_flags = SA_RESTART;
	sigaction(SIGALRM, &action, NULL);
	pthread_create(&thread, NULL, resolve_later, NULL);
	expect(channel, ADDR_RESOLVED);
	setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
	pthread_join(thread, NULL);
}

/* Every thread makes events and takes anyone's; none may be lost or doubled. */
static void *take_turns(void *unused)
{
	for (int i = 0; i < ROUNDS; i++) {
		struct rdma_ucm_event_resp e;
		resolve(channel, own);
		CHECK(get_event(channel, &e) == 0 && destroy(channel, e.id) == 1);
	}
	return unused;
}

static void threads_and_fork(void)
{
	pthread_t threads[THREADS];
	int status;
	pid_t child = fork();
	for (int i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, take_turns, NULL);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	if (child == 0)
		_exit(0);
	CHECK(waitpid(child, &status, 0) == child && status == 0 && readable(channel, 0) == 0);
}

static uint32_t connect_to_peer(void)
{
	struct ib_uverbs_qp_attr attr;
	uint32_t id = resolve(channel, peer);
	expect(channel, ADDR_RESOLVED);
	CHECK(COMMAND(channel, RESOLVE_ROUTE, resolve_route, 0, id, 1000) == 0);
	expect(channel, ROUTE_RESOLVED);
	CHECK(COMMAND(channel, CONNECT, connect, 0, .conn_param = {.qp_num = id + 2, .valid = 1}, .id = id) == 0);
	expect(channel, CONNECT_RESPONSE);
	CHECK(COMMAND(channel, INIT_QP_ATTR, init_qp_attr, sizeof attr, (uintptr_t)&attr, id, 2) == 0 && attr.dest_qp_num != 0);
	CHECK(COMMAND(channel, ACCEPT, accept, 0, .id = id) == 0);
	return id;
}

int main(int argc, char **argv)
{
	struct epoll_event ready = {.events = EPOLLIN};
	CHECK(argc == 3);
	own = argv[1], peer = argv[2];
	setlinebuf(stdout);
	if (open("/dev/infiniband/rdma_cm", O_RDWR) < 0 || (channel = open("/dev/infiniband/rdma_cm", O_RDWR)) < 0)
		return open("/dev/infiniband/rdma_cm", O_RDWR) < 0;
	readiness();
	signals();
	threads_and_fork();

	int epoll = epoll_create1(0);
	uint32_t id = connect_to_peer();
	epoll_ctl(epoll, EPOLL_CTL_ADD, channel, &ready);
	puts("first is up");
	getchar();
	CHECK(epoll_wait(epoll, &ready, 1, -1) == 1);
	expect(channel, DISCONNECTED);
	CHECK(destroy(channel, id) >= 4 && epoll_wait(epoll, &ready, 1, 0) == 0);
	puts("ready for the gap");
	getchar();
	connect_to_peer();
	puts("second is up");
	pause();
}
