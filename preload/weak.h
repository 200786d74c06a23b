/* The library is in programs that have no libc at all, such as Go's. Under LD_BIND_NOW the loader would refuse
 * to start those for a symbol that nothing defines, unless it is weak. They never call the library.
 * Before glibc 2.34, the pthread functions are likewise only in a program that has libpthread, as librdmacm does. */
#ifndef RDMA_CM_PRELOAD_WEAK_H
#define RDMA_CM_PRELOAD_WEAK_H

/* This is the assembler's, since the compiler makes up calls of memcpy and the like by itself. */
__asm__(".weak __errno_location, getenv, getpid, getrlimit, setrlimit, syscall\n"
	".weak memcmp, memcpy, memmove, memset, snprintf, strcmp\n"
	".weak bind, connect, recv, send, sendto, shutdown, socket\n"
	".weak clock_gettime, nanosleep, pause, poll\n"
	".weak ftruncate, mmap, munmap\n"
	".weak sigaction, sigaddset, sigdelset, sigemptyset, sigfillset, sigismember, sigpending, sigprocmask\n"
	".weak pthread_self, pthread_setcancelstate, pthread_testcancel\n"
	".weak pthread_mutex_consistent, pthread_mutex_init, pthread_mutex_lock, pthread_mutex_timedlock\n"
	".weak pthread_mutex_trylock, pthread_mutex_unlock\n"
	".weak pthread_mutexattr_init, pthread_mutexattr_setpshared, pthread_mutexattr_setrobust");

#endif
