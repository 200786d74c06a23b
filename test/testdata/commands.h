/* The kernel's command ABI, for programs that test the preload library where
 * librdmacm would find no RDMA device. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

enum { ADDR_RESOLVED = 0, ROUTE_RESOLVED = 2, CONNECT_REQUEST = 4, CONNECT_RESPONSE = 5, ESTABLISHED = 9, DISCONNECTED = 10, TIMEWAIT_EXIT = 15 };
enum { RTR = 2 };

static inline int open_channel(void) { return open("/dev/infiniband/rdma_cm", O_RDWR); }

static inline int command(int fd, uint32_t number, const void *in, uint16_t size, uint16_t room)
{
	char buf[512];
	memcpy(buf, &(struct rdma_ucm_cmd_hdr){number, size, room}, 8);
	memcpy(buf + 8, in, size);
	return write(fd, buf, 8 + size) == 8 + size ? 0 : errno;
}
#define COMMAND(fd, name, type, room, ...) command(fd, RDMA_USER_CM_CMD_##name, &(struct rdma_ucm_##type){__VA_ARGS__}, sizeof(struct rdma_ucm_##type), room)

static inline int get_event(int fd, struct rdma_ucm_event_resp *e) { return COMMAND(fd, GET_EVENT, get_event, sizeof *e, (uintptr_t)e); }

static inline uint32_t resolve_port(int fd, const char *ip, uint16_t port)
{
	uint32_t id;
	struct rdma_ucm_resolve_ip r = {.timeout_ms = 5000};
	struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(ip)}};
	CHECK(COMMAND(fd, CREATE_ID, create_id, 4, .uid = 42, .response = (uintptr_t)&id, .ps = RDMA_PS_TCP) == 0);
	memcpy(&r.dst_addr, &to, sizeof to);
	r.id = id;
	CHECK(command(fd, RDMA_USER_CM_CMD_RESOLVE_IP, &r, sizeof r, 0) == 0);
	return id;
}

static inline uint32_t destroy(int fd, uint32_t id)
{
	uint32_t reported;
	CHECK(COMMAND(fd, DESTROY_ID, destroy_id, 4, .response = (uintptr_t)&reported, .id = id) == 0);
	return reported;
}
