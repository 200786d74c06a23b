/* Runs under ibsim-run, which a Go program would bypass, and copies umad packets
 * between descriptor 3 and the simulated port. */
#include <infiniband/umad.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
	int port = umad_init() < 0 ? -1 : umad_open_port(NULL, 0);
	int agent = umad_register(port, 3, 2, 0, NULL);
	if (agent < 0)
		return 1;
	setlinebuf(stdout);
	puts("ready");
	for (char buf[64 + 256];;) {
		int length = 256;
		if (poll(&(struct pollfd){3, POLLIN, 0}, 1, 2) > 0) {
			if (read(3, buf, sizeof buf) <= 0)
				return 0;
			puts("query");
			umad_send(port, agent, buf, length, 1000, 0);
		}
		if (umad_recv(port, buf, &length, 2) >= 0 && write(3, buf, sizeof buf) < 0)
			return 0;
	}
}
