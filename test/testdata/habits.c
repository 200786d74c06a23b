/* habits serve HABIT accepts on port 1 for ever, and has a habit that the kernel's device allows.
 *
 * habits clean-up PEER_IP is busy with its channel, and uses that from a signal handler, and then again as it exits. */
#include "commands.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>

static int channel;
static const char *habit;

static bool has(const char *name) { return strcmp(habit, name) == 0; }

static uint32_t create(void)
{
	uint32_t id;
	CHECK(COMMAND(channel, CREATE_ID, create_id, 4, .uid = 1, .response = (uintptr_t)&id, .ps = RDMA_PS_TCP) == 0);
	return id;
}

static uint32_t bind_port(uint16_t port)
{
	uint32_t id = create();
	CHECK(COMMAND(channel, BIND_IP, bind_ip, 0, .addr = {.sin6_family = AF_INET6, .sin6_port = htons(port)}, .id = id) == 0);
	return id;
}

static void *accept_all(void *unused)
{
	enum { ABOVE_CHURNS = 0xff0000 };
	for (uint32_t qp = ABOVE_CHURNS;; qp++) {
		struct rdma_ucm_event_resp e;
		CHECK(get_event(channel, &e) == 0);
		if (e.event == CONNECT_REQUEST)
			CHECK(COMMAND(channel, ACCEPT, accept, 0, .uid = 1, .conn_param = {.qp_num = qp, .valid = 1}, .id = e.id) == 0);
	}
	return unused;
}

static void limit(int resource, rlim_t soft, rlim_t hard) { CHECK(setrlimit(resource, &(struct rlimit){soft, hard}) == 0); }

/* Before Linux 6.9, pidfd_open refuses a thread. */
static void refuse_pidfds(void)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pidfd_open, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
	CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

static rlim_t address_space(void)
{
	unsigned long pages;
	FILE *file = fopen("/proc/self/statm", "r");
	CHECK(file && fscanf(file, "%lu", &pages) == 1 && fclose(file) == 0);
	return pages * getpagesize();
}

static void before_opening(void)
{
	enum { ROOM = 1 << 20 };
	if (has("file-size-limit"))
		limit(RLIMIT_FSIZE, 0, 0);
	if (has("descriptor-limit"))
		limit(RLIMIT_NOFILE, STDERR_FILENO + 2, 64);
	if (has("address-space-limit"))
		limit(RLIMIT_AS, address_space() + ROOM, address_space() + ROOM);
	if (has("main-thread-ends-on-an-old-kernel"))
		refuse_pidfds();
}

static void after_listening(void)
{
	enum { MANY = 600 };
	if (has("closefrom"))
		closefrom(channel + 1);
	if (has("raw-close-range"))
		CHECK(syscall(SYS_close_range, channel + 1, ~0U, 0) == 0);
	for (int fd = channel + 1; fd < MANY; fd++) {
		if (has("close-each"))
			close(fd);
		if (has("dup2-onto-each"))
			CHECK(dup2(STDIN_FILENO, fd) == fd);
	}
	if (has("moves-its-channel")) {
		int moved = fcntl(channel, F_DUPFD, MANY);
		CHECK(moved >= MANY && close(channel) == 0);
		channel = moved;
	}
}

static void serve(void)
{
	before_opening();
	channel = open_channel();
	CHECK(channel >= 0);
	CHECK(COMMAND(channel, LISTEN, listen, 0, .id = bind_port(1)) == 0);
	after_listening();
	puts("listening");
	if (!has("main-thread-ends") && !has("main-thread-ends-on-an-old-kernel"))
		accept_all(NULL);
	pthread_t thread;
	CHECK(pthread_create(&thread, NULL, accept_all, NULL) == 0);
	pthread_exit(NULL);
}

static uint32_t kept;

static void clean_up(void)
{
	destroy(channel, kept);
	CHECK(close(channel) == 0);
	puts("cleaned up");
}

static void on_alarm(int signal)
{
	enum { ALARMS = 200 };
	static int count;
	(void)signal;
	destroy(channel, bind_port(0));
	if (++count == ALARMS)
		exit(0);
	CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 500}, NULL) == 0);
}

static void work_until_signalled(const char *peer)
{
	struct rdma_ucm_event_resp e;
	channel = open_channel();
	CHECK(channel >= 0);
	kept = create();
	CHECK(atexit(clean_up) == 0 && signal(SIGALRM, on_alarm) != SIG_ERR && raise(SIGALRM) == 0);
	for (;;) {
		uint32_t id = resolve_port(channel, peer, 1);
		CHECK(get_event(channel, &e) == 0 && e.id == id);
		destroy(channel, id);
		destroy(channel, bind_port(0));
	}
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	CHECK(argc == 3);
	if (strcmp(argv[1], "clean-up") == 0)
		work_until_signalled(argv[2]);
	habit = argv[2];
	serve();
}
