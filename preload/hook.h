/* How the library stands in for a function of libc's. Where no other definition follows, a hook makes the system call itself. */
#ifndef RDMA_CM_PRELOAD_HOOK_H
#define RDMA_CM_PRELOAD_HOOK_H

#include "channel.h"

#include <sys/syscall.h>
#include <unistd.h>

/* The cache is NULL before the search, and points at itself after one that has found nothing. */
static inline void *next(void *_Atomic *cache, const char *name)
{
	if (!*cache) {
		void *found = next_definition(name);
		*cache = found ? found : (void *)cache;
	}
	return *cache == (void *)cache ? NULL : *cache;
}

/* HOOK defines a function under libc's name, whatever the headers call it. */
#define HOOK(type, name, ...)                                                                 \
	__attribute__((unused)) static void *_Atomic next_##name;                             \
	__attribute__((visibility("default"))) type hook_##name(__VA_ARGS__) __asm__(#name); \
	type hook_##name(__VA_ARGS__)
#define NEXT(name) ((__typeof__(&hook_##name))next(&next_##name, #name))

#endif
