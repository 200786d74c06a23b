/* Before its first channel, librdmacm asks RDMA netlink for the kernel's device. Where rdma_ucm is not loaded, the
 * kernel then runs modprobe, and the kernel's CM would take the standard class from the node's later pods. So the
 * question fails here. librdmacm then opens the usual path, and expects no device number. */
#include "hook.h"

#include <errno.h>
#include <linux/netlink.h>
#include <sys/socket.h>

/* From rdma_netlink.h. */
enum { NLDEV = 5, GET_CHARDEV = 15, CHARDEV_TYPE = 69 };

struct question {
	struct nlmsghdr header;
	struct nlattr attribute;
	char type[sizeof "rdma_cm"];
};

static bool asks_for_device(const struct msghdr *message)
{
	bool fits = message && message->msg_name && message->msg_namelen == sizeof(struct sockaddr_nl) && message->msg_iovlen == 1 &&
		    message->msg_iov && message->msg_iov->iov_base && message->msg_iov->iov_len == sizeof(struct question);
	if (!fits)
		return false;
	struct sockaddr_nl to;
	struct question q;
	memcpy(&to, message->msg_name, sizeof to);
	memcpy(&q, message->msg_iov->iov_base, sizeof q);
	return to.nl_family == AF_NETLINK && q.header.nlmsg_type == (NLDEV << 10 | GET_CHARDEV) &&
	       q.attribute.nla_type == CHARDEV_TYPE && memcmp(q.type, "rdma_cm", sizeof q.type) == 0;
}

HOOK(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
	if (asks_for_device(message)) {
		errno = ENOENT;
		return -1;
	}
	return NEXT(sendmsg) ? NEXT(sendmsg)(fd, message, flags) : syscall(SYS_sendmsg, fd, message, flags);
}
