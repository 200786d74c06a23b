/* plain CASE does something that programs do which never touch RDMA, and prints what it sees.
 * Built as a shared object, it is the plugin that the case "plugin" loads. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void say(const char *text)
{
	if (write(STDOUT_FILENO, text, strlen(text)) < 0)
		_exit(1);
}

#if defined(PLUGIN)

static void *work(void *unused)
{
	say("the plugin's thread has run");
	return unused;
}

/* The loader holds its lock while this waits for the thread. */
__attribute__((constructor)) static void start(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, work, NULL);
	pthread_join(thread, NULL);
}

#else

int main(int argc, char **argv)
{
	if (argc < 2)
		return 2;
	if (strcmp(argv[1], "dlerror") == 0) {
		dlopen("libabsent.so", RTLD_NOW);
		close(STDIN_FILENO);
		say(dlerror());
	} else if (strcmp(argv[1], "plugin") == 0) {
		return !dlopen(argv[2], RTLD_NOW);
	} else {
		errno = EDOM;
		int first = open("/dev/null", O_RDONLY);
		printf("descriptors %d and %d, errno %d", first, dup(first), errno);
	}
	return 0;
}

#endif
