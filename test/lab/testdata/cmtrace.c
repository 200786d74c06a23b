/*
 * cmtrace OWN_IPV4 OWN_IPV6 QUIET_MS reads librdmacm calls, one on each line,
 * and prints what each gives. With QUIET_MS it then prints the events that come
 * until there has been none for that long, ordered by ID; without, "next" prints
 * one. Only "port" and "peerport" print what differs between two runs.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <infiniband/ib.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { SLOTS = 32, FIRST_REQUEST = 10 };
static struct rdma_cm_id *ids[SLOTS];
static struct rdma_event_channel *channels[2];
static char seen[SLOTS][4096];
static const char *own4, *own6;
static char mapped4[64];
static int next_request = FIRST_REQUEST;
static bool show_time_wait, awaiting[SLOTS];
static char alphabet[256];

static struct sockaddr *address(const char *name, int port)
{
	static struct sockaddr_storage s;
	const char *names[][2] = {{"own4", own4}, {"own6", own6}, {"any4", "0.0.0.0"}, {"any6", "::"}, {"lo4", "127.0.0.1"},
				  {"absent4", "192.0.2.99"}, {"far4", "198.51.100.1"}, {"link6", "fe80::99"}, {"mapped4", mapped4}};
	memset(&s, 0, sizeof s);
	if (strcmp(name, "anyib") == 0) {
		*(struct sockaddr_ib *)&s = (struct sockaddr_ib){.sib_family = AF_IB, .sib_pkey = 0xffff,
			.sib_sid = htobe64(RDMA_IB_IP_PS_TCP + port), .sib_sid_mask = ~0ULL};
		return (struct sockaddr *)&s;
	}
	for (size_t i = 0; i < sizeof names / sizeof *names; i++)
		if (strcmp(name, names[i][0]) == 0)
			name = names[i][1];
	s.ss_family = strchr(name, ':') ? AF_INET6 : AF_INET;
	((struct sockaddr_in *)&s)->sin_port = htons(port);
	inet_pton(s.ss_family, name, s.ss_family == AF_INET ? (void *)&((struct sockaddr_in *)&s)->sin_addr : (void *)&((struct sockaddr_in6 *)&s)->sin6_addr);
	return (struct sockaddr *)&s;
}

static const char *name_of(int family, const void *raw)
{
	static char text[INET6_ADDRSTRLEN];
	inet_ntop(family, raw, text, sizeof text);
	const char *bare = strncmp(text, "::ffff:", 7) == 0 ? text + 7 : text;
	return strcmp(bare, own4) == 0 ? "own4" : strcmp(bare, own6) == 0 ? "own6" : text;
}

static void print_address(struct sockaddr *a)
{
	int port = ntohs(((struct sockaddr_in *)a)->sin_port);
	if (a->sa_family == AF_INET || a->sa_family == AF_INET6)
		printf(" %s:%d", name_of(a->sa_family, a->sa_family == AF_INET ? (void *)&((struct sockaddr_in *)a)->sin_addr : (void *)&((struct sockaddr_in6 *)a)->sin6_addr),
		       port >= 32768 ? -1 : port);
	else
		printf(" family %d", a->sa_family);
}

static void note(struct rdma_cm_event *e)
{
	int slot = (int)(long)e->id->context;
	if (e->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		slot = next_request < SLOTS - 1 ? next_request++ : next_request;
		ids[slot] = e->id;
		e->id->context = (void *)(long)slot;
	}
	awaiting[slot] = false;
	char *s = seen[slot] + strlen(seen[slot]);
	struct rdma_conn_param *p = &e->param.conn;
	if (e->event != RDMA_CM_EVENT_TIMEWAIT_EXIT || show_time_wait) {
		s += sprintf(s, "  %d: %s status %d", slot, rdma_event_str(e->event) + strlen("RDMA_CM_EVENT_"), e->status);
		if (e->id->qp_type == IBV_QPT_UD && (e->event == RDMA_CM_EVENT_ESTABLISHED || e->event == RDMA_CM_EVENT_MULTICAST_JOIN))
			s += sprintf(s, " qp %u qkey %#x to %s hops %u", e->param.ud.qp_num % 100, e->param.ud.qkey,
				     name_of(AF_INET6, &e->param.ud.ah_attr.grh.dgid), e->param.ud.ah_attr.grh.hop_limit);
		if (p->private_data && e->event <= RDMA_CM_EVENT_TIMEWAIT_EXIT)
			s += sprintf(s, " data %u \"%.8s\"", p->private_data_len, (const char *)p->private_data);
		if (e->id->qp_type != IBV_QPT_UD && p->qp_num)
			s += sprintf(s, " qp %u resources %u depth %u flow %u retry %u rnr %u srq %u", p->qp_num % 100, p->responder_resources,
				     p->initiator_depth, p->flow_control, p->retry_count, p->rnr_retry_count, p->srq);
#ifdef HAS_USER_EVENTS
		if (e->event == RDMA_CM_EVENT_USER)
			s += sprintf(s, " argument %d", (int)e->param.arg);
#endif
		strcpy(s, "\n");
	}
	rdma_ack_cm_event(e);
}

static void events(int quiet_ms, bool one)
{
	struct pollfd fds[2] = {{channels[0]->fd, POLLIN, 0}, {channels[1]->fd, POLLIN, 0}};
	struct rdma_cm_event *e;
	for (int before = -1; before != 0 && poll(fds, 2, quiet_ms) > 0 && rdma_get_cm_event(channels[!fds[0].revents], &e) == 0;) {
		before = !one || e->event == RDMA_CM_EVENT_TIMEWAIT_EXIT;
		note(e);
	}
	for (int i = 0; i < SLOTS; i++) {
		fputs(seen[i], stdout);
		seen[i][0] = 0;
	}
}

static int attributes(struct rdma_cm_id *id, int state)
{
	struct ibv_qp_attr a = {.qp_state = state};
	int mask, rc = rdma_init_qp_attr(id, &a, &mask);
	if (rc == 0)
		printf(" mask %#x access %#x pkey %u port %u qkey %#x mtu %u qp %u psn %d/%d depth %u/%u rnr %u timeout %u retry %u/%u"
		       " global %u to %s hops %u class %u label %d sl %u lid %u rate %u",
		       mask, a.qp_access_flags, a.pkey_index, a.port_num, a.qkey, a.path_mtu, a.dest_qp_num % 100, !!a.rq_psn, !!a.sq_psn,
		       a.max_rd_atomic, a.max_dest_rd_atomic, a.min_rnr_timer, a.timeout, a.retry_cnt, a.rnr_retry, a.ah_attr.is_global,
		       name_of(AF_INET6, &a.ah_attr.grh.dgid), a.ah_attr.grh.hop_limit, a.ah_attr.grh.traffic_class,
		       !!a.ah_attr.grh.flow_label, a.ah_attr.sl, a.ah_attr.dlid, a.ah_attr.static_rate);
	return rc;
}

static int names(struct rdma_cm_id *id)
{
	print_address(rdma_get_local_addr(id));
	print_address(rdma_get_peer_addr(id));
	printf(" device %d port %u pkey %#x paths %d", !!id->verbs, id->port_num, ntohs(id->route.addr.addr.ibaddr.pkey), id->route.num_paths);
	struct ibv_sa_path_rec *p = id->route.path_rec;
	if (p)
		printf(" to %s pkey %#x mtu %u life %u hops %u class %u sl %u", name_of(AF_INET6, &p->dgid), ntohs(p->pkey), p->mtu, p->packet_life_time, p->hop_limit, p->traffic_class, p->sl);
	return 0;
}

/* Resolves an address and its route. A failure may be told at once or in an event, and is the same to a program. */
static int reach(struct rdma_cm_id *id, struct sockaddr *to)
{
	struct rdma_cm_event *e;
	for (int step = 0; step < 2; step++) {
		if (step == 0 ? rdma_resolve_addr(id, NULL, to, 100) : rdma_resolve_route(id, 100))
			return -1;
		if (rdma_get_cm_event(id->channel, &e))
			return -1;
		int status = e->status;
		rdma_ack_cm_event(e);
		errno = -status;
		if (status)
			return -1;
	}
	return names(id);
}

static int print_port(__be16 port)
{
	printf(" %d", ntohs(port));
	return 0;
}

static int option(struct rdma_cm_id *id, int name, int value, size_t size) { return rdma_set_option(id, RDMA_OPTION_ID, name, &value, size); }

static int readiness(struct rdma_event_channel *channel)
{
	struct pollfd fd = {channel->fd, POLLIN | POLLOUT, 0};
	poll(&fd, 1, 0);
	printf(" events %#x", fd.revents);
	return 0;
}

/* None of the events is taken. */
static int count_edges(int events)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct epoll_event edge = {.events = EPOLLIN | EPOLLET};
	int epoll = epoll_create1(0), edges = 0;
	epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &edge);
	for (int i = 0; i < events; i++) {
		struct rdma_cm_id *id;
		if (rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) || rdma_resolve_addr(id, NULL, address("own4", 1), 500))
			return -1;
		edges += epoll_wait(epoll, &edge, 1, 5000);
	}
	printf(" edges %d", edges);
	return 0;
}

static int open_descriptors(void)
{
	int count = 0;
	DIR *d = opendir("/proc/self/fd");
	while (readdir(d))
		count++;
	closedir(d);
	return count;
}

static int count_descriptors(int new_channels)
{
	int before = open_descriptors();
	for (int i = 0; i < new_channels; i++)
		if (!rdma_create_event_channel())
			return -1;
	printf(" descriptors %d", open_descriptors() - before);
	return 0;
}

static void *await_event(void *channel)
{
	struct rdma_cm_event *e;
	rdma_get_cm_event(channel, &e);
	return NULL;
}

/* A thread is cancelled while it waits on a channel that has a port. The channel is then closed. */
static int cancel_waiter(int port)
{
	int before = open_descriptors();
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;
	pthread_t thread;
	if (rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) || rdma_bind_addr(id, address("any4", port)))
		return -1;
	pthread_create(&thread, NULL, await_event, channel);
	usleep(100000);
	pthread_cancel(thread);
	pthread_join(thread, NULL);
	rdma_destroy_event_channel(channel);
	printf(" descriptors %d", open_descriptors() - before);
	return 0;
}

static int bare_command(struct rdma_event_channel *channel, uint32_t number)
{
	uint32_t header[2] = {number, 0};
	return write(channel->fd, header, sizeof header) < 0 ? -1 : 0;
}

#define IS(word) (strcmp(verb, word) == 0)

static int call(const char *verb, int slot, const char *word, int number)
{
	static unsigned qps;
	struct rdma_cm_id *id = ids[slot];
	int n = atoi(word);
	/* No two QPs of any run share a number; the last two digits are the slot. */
	struct rdma_conn_param p = {.private_data = n ? alphabet : NULL, .private_data_len = n, .responder_resources = 2 + slot % 2, .initiator_depth = 1 + slot % 2,
				    .flow_control = 1, .retry_count = 5, .rnr_retry_count = 9, .qp_num = (1000 + getpid() % 600 * 256 + qps++ % 256) * 100 + slot};
	if (IS("create"))
		return rdma_create_id(channels[0], &ids[slot], (void *)(long)slot,
				      word[0] == 't' ? RDMA_PS_TCP : word[0] == 'u' ? RDMA_PS_UDP : word[1] == 'b' ? RDMA_PS_IB : word[1] == 'p' ? RDMA_PS_IPOIB : 99);
	if (IS("destroy")) {
		ids[slot] = NULL;
		return rdma_destroy_id(id);
	}
	if (IS("bind")) return rdma_bind_addr(id, address(word, number));
	if (IS("resolve")) return rdma_resolve_addr(id, NULL, address(word, number), 500);
	if (IS("route")) return rdma_resolve_route(id, 500);
	if (IS("reach")) return reach(id, address(word, number));
	if (IS("listen")) return rdma_listen(id, n);
	if (IS("connect")) return rdma_connect(id, &p);
	if (IS("accept")) return rdma_accept(id, &p);
	if (IS("reject")) return rdma_reject(id, p.private_data, n);
	if (IS("establish")) return rdma_establish(id);
	if (IS("disconnect")) return rdma_disconnect(id);
	if (IS("notify")) return rdma_notify(id, IBV_EVENT_COMM_EST);
	if (IS("migrate")) return rdma_migrate_id(id, channels[id->channel == channels[0]]);
	if (IS("join")) return rdma_join_multicast(id, address(word, number), NULL);
	if (IS("leave")) return rdma_leave_multicast(id, address(word, number));
	if (IS("reuse")) return option(id, RDMA_OPTION_ID_REUSEADDR, n, 4);
	if (IS("afonly")) return option(id, RDMA_OPTION_ID_AFONLY, n, 4);
	if (IS("tos")) return option(id, RDMA_OPTION_ID_TOS, n, 1);
	if (IS("acktimeout")) return option(id, RDMA_OPTION_ID_ACK_TIMEOUT, n, 1);
	if (IS("option")) return option(id, n, 0, number);
	if (IS("attr")) return attributes(id, n);
	if (IS("names")) return names(id);
	if (IS("cross")) return rdma_disconnect(id) || rdma_disconnect(ids[n]);
	if (IS("poll")) return readiness(id->channel);
	if (IS("edges")) return count_edges(n);
	if (IS("channels")) return count_descriptors(n);
	if (IS("cancel")) return cancel_waiter(n);
	if (IS("command")) return bare_command(id->channel, n);
#ifdef HAS_USER_EVENTS
	if (IS("user")) return rdma_write_cm_event(id, n, 7, 42);
	if (IS("addrinfo")) return rdma_resolve_addrinfo(id, own4, word, &(struct rdma_addrinfo){.ai_flags = RAI_DNS, .ai_port_space = RDMA_PS_TCP, .ai_qp_type = IBV_QPT_RC});
#endif
	if (IS("port")) return print_port(rdma_get_src_port(id));
	if (IS("peerport")) return print_port(rdma_get_dst_port(id));
	fprintf(stderr, "no such call: %s\n", verb);
	exit(2);
}

/* librdmacm crashes on some calls without a device. Others make the kernel reject
 * while its own message is unanswered, and then hang at exit until the retries end. */
static bool harmful(const char *verb, int slot)
{
	if (!ids[slot])
		return false;
	return (!ids[slot]->verbs && (IS("route") || IS("connect") || IS("accept") || IS("disconnect"))) ||
	       (awaiting[slot] && (IS("accept") || IS("reject") || IS("establish")));
}

int main(int argc, char **argv)
{
	if (argc != 4 || !(channels[0] = rdma_create_event_channel()) || !(channels[1] = rdma_create_event_channel()))
		return 2;
	own4 = argv[1], own6 = argv[2];
	snprintf(mapped4, sizeof mapped4, "::ffff:%s", own4);
	int quiet_ms = atoi(argv[3]);
	for (size_t i = 0; i < sizeof alphabet; i++)
		alphabet[i] = 'a' + i % 26;
	setlinebuf(stdout);
	for (char line[256]; fgets(line, sizeof line, stdin);) {
		char verb[32] = "", word[64] = "";
		int slot = 0, number = 0;
		line[strcspn(line, "\n")] = 0;
		sscanf(line, "%31s %d %63s %d", verb, &slot, word, &number);
		if (IS("next") || IS("wait")) {
			show_time_wait = IS("wait");
			events(IS("wait") ? slot : -1, IS("next"));
			show_time_wait = false;
		} else if (!ids[slot] == IS("create") && !harmful(verb, slot)) {
			fputs(line, stdout);
			int rc = call(verb, slot, word, number);
			printf(" = %s\n", rc ? strerrorname_np(errno) : "0");
			awaiting[slot] = IS("create") ? false : awaiting[slot] || (rc == 0 && (IS("connect") || IS("accept")));
			if (quiet_ms && strstr("resolve route connect accept reject establish disconnect notify destroy join cross user", verb))
				events(quiet_ms, false);
		}
	}
	return 0;
}
