/* The kernel runs a command of its device whole: no signal handler and no cancellation comes in between.
 * A guard gives the library's commands the same, so a handler may use a channel, exit or jump away at any moment. */
#include "channel.h"

#include <errno.h>

static void block_signals(sigset_t *before)
{
	/* The kernel ends a process that causes one of these while it is blocked. */
	static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS};
	sigset_t all;
	sigfillset(&all);
	for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
		sigdelset(&all, faults[i]);
	sigprocmask(SIG_BLOCK, &all, before);
}

void guard_enter(struct guard *g)
{
	block_signals(&g->signals);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &g->cancellation);
}

void guard_leave(const struct guard *g)
{
	int error = errno;
	pthread_setcancelstate(g->cancellation, NULL);
	sigprocmask(SIG_SETMASK, &g->signals, NULL);
	errno = error;
}

void guard_sleep(const struct guard *g, struct timespec time)
{
	sigprocmask(SIG_SETMASK, &g->signals, NULL);
	nanosleep(&time, NULL);
	block_signals(NULL);
}

void guard_take_default_signals(const struct guard *g)
{
	sigset_t pending, unhandled;
	sigpending(&pending);
	sigemptyset(&unhandled);
	for (int signal = 1; signal < NSIG; signal++) {
		struct sigaction action;
		bool is_held_by_us = sigismember(&pending, signal) == 1 && sigismember(&g->signals, signal) == 0;
		if (is_held_by_us && sigaction(signal, NULL, &action) == 0 && action.sa_handler == SIG_DFL)
			sigaddset(&unhandled, signal);
	}
	sigprocmask(SIG_UNBLOCK, &unhandled, NULL);
	block_signals(NULL);
}
