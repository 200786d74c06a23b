/* relay writes a test's commands to a channel, so that they pass through the preload library.
 *
 * Each request on standard input is a length of 16 bits and a command. It is answered with
 * the errno (8 bits), and the length (16) and bytes of the response. Two lengths have no command. */
#include "commands.h"

#include <stddef.h>

/* Commands go to the channel that was opened last. Answers are written only at a FLUSH. */
enum { OPEN = 0, FLUSH = 0xffff };

static void answer(uint8_t error, const void *response, uint16_t size)
{
	CHECK(fwrite(&error, 1, 1, stdout) == 1 && fwrite(&size, sizeof size, 1, stdout) == 1);
	CHECK(fwrite(response, 1, size, stdout) == size);
}

static void run(int channel, uint16_t size)
{
	char written[512] = {0}, response[512] = {0};
	struct rdma_ucm_cmd_hdr header;
	CHECK(size <= sizeof written && fread(written, size, 1, stdin) == 1);
	memcpy(&header, written, sizeof header);
	CHECK(header.out <= sizeof response);
	if (header.out > 0) {
		uint64_t address = (uintptr_t)response;
		size_t at = header.cmd == RDMA_USER_CM_CMD_CREATE_ID ? offsetof(struct rdma_ucm_create_id, response) : 0;
		memcpy(written + sizeof header + at, &address, sizeof address);
	}
	answer(write(channel, written, size) == size ? 0 : errno, response, header.out);
}

int main(void)
{
	int channel = -1;
	for (uint16_t size; fread(&size, sizeof size, 1, stdin) == 1;) {
		if (size == FLUSH) {
			CHECK(fflush(stdout) == 0);
		} else if (size == OPEN) {
			channel = open_channel();
			answer(channel < 0 ? errno : 0, "", 0);
		} else {
			run(channel, size);
		}
	}
	return 0;
}
