/* load EMPTY LIBRARY: microseconds that preloading each adds to a process that never calls it. */
#define _GNU_SOURCE
#include <assert.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>

#define RUNS 100

static double run_us(const char *preload)
{
	char *variable, *arguments[] = { "/bin/true", NULL };
	struct timespec began, ended;
	pid_t child;

	assert(asprintf(&variable, "LD_PRELOAD=%s", preload) > 0);
	clock_gettime(CLOCK_MONOTONIC, &began);
	assert(!posix_spawn(&child, arguments[0], NULL, NULL, arguments, (char *[]){ variable, NULL }) && waitpid(child, NULL, 0) == child);
	clock_gettime(CLOCK_MONOTONIC, &ended);
	free(variable);
	return (ended.tv_sec - began.tv_sec) * 1e6 + (ended.tv_nsec - began.tv_nsec) / 1e3;
}

int main(int argc, char **argv)
{
	assert(argc == 3);
	for (int round = 0; round < 15; round++) {
		double none = 0, empty = 0, ours = 0;

		for (int run = 0; run < RUNS; run++) {
			none += run_us("");
			empty += run_us(argv[1]);
			ours += run_us(argv[2]);
		}
		printf("load floor %.1f\nload ours %.1f\n", (empty - none) / RUNS, (ours - none) / RUNS);
	}
	return 0;
}
