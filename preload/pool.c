/* The library's memory. A signal handler that has interrupted malloc may use a channel, so none comes from there.
 * Blocks have sizes that are powers of two, and a freed one is kept for the next of its size. */
#include "channel.h"

#include <sys/mman.h>

enum { SMALLEST = 32, SIZES = 9, LARGEST = SMALLEST << (SIZES - 1), CHUNK = 32 << 10 };

struct free_block {
	struct free_block *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct free_block *free_blocks[SIZES];
/* What is left of the last chunk. */
static uint8_t *unused;
static size_t unused_size;

void pool_lock(void) { pthread_mutex_lock(&lock); }
void pool_unlock(void) { pthread_mutex_unlock(&lock); }

static void *map(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return memory == MAP_FAILED ? NULL : memory;
}

static size_t class_of(size_t size)
{
	size_t class = 0;
	while ((size_t)SMALLEST << class < size)
		class++;
	return class;
}

static void *cut(size_t size)
{
	if (unused_size < size) {
		unused = map(CHUNK);
		unused_size = unused ? CHUNK : 0;
	}
	if (!unused)
		return NULL;
	unused_size -= size;
	return unused + unused_size;
}

void *pool_take(size_t size)
{
	if (size > LARGEST)
		return map(size);
	size_t class = class_of(size);
	pool_lock();
	struct free_block *block = free_blocks[class];
	if (block)
		free_blocks[class] = block->next;
	else
		block = cut((size_t)SMALLEST << class);
	pool_unlock();
	return block ? memset(block, 0, size) : NULL;
}

void pool_give(void *memory, size_t size)
{
	if (!memory)
		return;
	if (size > LARGEST) {
		munmap(memory, size);
		return;
	}
	struct free_block *block = memory;
	pool_lock();
	block->next = free_blocks[class_of(size)];
	free_blocks[class_of(size)] = block;
	pool_unlock();
}
