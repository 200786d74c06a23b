/* A keeper is a socket that the program never reads. The agent leaves in it the
 * descriptor through which it drives the kernel's CM for this process. So those
 * connections outlive the agent, and end with the program. A process's channels
 * share one keeper. */
#include "channel.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* A forked child holds its parent's keeper for the channels that it has inherited,
 * and makes another for its own. */
static struct keeper *current;

static bool is_open(const struct keeper *k) { return inode_of(k->fd) == k->inode; }

struct keeper *keeper_get(void)
{
	if (current && current->process == getpid() && is_open(current)) {
		current->users++;
		return current;
	}
	struct keeper *k = calloc(1, sizeof *k);
	if (!k)
		return NULL;
	k->token = random_word();
	k->fd = open_event_socket(k->token, O_CLOEXEC);
	if (k->fd < 0) {
		free(k);
		return NULL;
	}
	k->inode = inode_of(k->fd);
	k->process = getpid();
	k->users = 1;
	current = k;
	return k;
}

int keeper_put(struct keeper *k)
{
	if (!k)
		return -1;
	k->users--;
	if (k->users > 0)
		return -1;
	/* The program may have closed it behind our back, and reused the number. */
	int fd = is_open(k) ? k->fd : -1;
	if (current == k)
		current = NULL;
	free(k);
	return fd;
}
