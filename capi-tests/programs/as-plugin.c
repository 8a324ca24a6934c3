/*
 * as-plugin PROGRAM ARGUMENTS: runs a position-independent program as an RTLD_LOCAL plugin of this
 * one, which does not link librdmacm. That is how UCX brings librdmacm into a process.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

#include "dynamic.h"

typedef int main_function(int, char **, char **);
typedef int start_function(main_function *, int, char **, void *, void *, void *, void *);

static void *plugin;
static int plugin_argc;
static char **plugin_argv;

/* The plugin's entry point calls this with its main, as ours does first. */
int __libc_start_main(main_function *main, int argc, char **argv, void *init, void *fini, void *loader_fini, void *stack)
{
	if (plugin)
		exit(main(plugin_argc, plugin_argv, environ));
	return ((start_function *)dlsym(RTLD_NEXT, "__libc_start_main"))(main, argc, argv, init, fini, loader_fini, stack);
}

/* A program has its own copies of getopt's variables, which the C library no longer writes to. */
int getopt_long(int argc, char *const *argv, const char *letters, const struct option *options, int *index)
{
	int letter = ((typeof(&getopt_long))dlsym(RTLD_NEXT, "getopt_long"))(argc, argv, letters, options, index);

	*(char **)dlsym(plugin, "optarg") = optarg;
	*(int *)dlsym(plugin, "optind") = optind;
	return letter;
}

int getopt(int argc, char *const *argv, const char *letters)
{
	return getopt_long(argc, argv, letters, NULL, NULL);
}

int main(int argc, char **argv)
{
	int copy = memfd_create("plugin", 0);
	ElfW(Addr) entry = copy_with_flags(argv[1], copy, DT_FLAGS_1, 0, DF_1_PIE);
	char path[32];

	plugin_argc = argc - 1;
	plugin_argv = argv + 1;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", copy);
	plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	assert(plugin && !dlsym(RTLD_DEFAULT, "rdma_accept"));
	((void (*)(void))(((struct link_map *)plugin)->l_addr + entry))();
}
