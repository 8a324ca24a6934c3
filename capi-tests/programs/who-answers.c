/* Prints the file that has this program's rdma_resolve_route. With ONLY_RSOCKETS, the program calls nothing of ours. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rsocket.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	Dl_info found;

#ifdef ONLY_RSOCKETS
	if (argc > 1)
		return rsocket(AF_INET, SOCK_STREAM, 0);
#else
	if (argc > 1)
		return rdma_resolve_route(NULL, 0);
#endif
	return !argv || !dladdr(dlsym(RTLD_DEFAULT, "rdma_resolve_route"), &found) || puts(found.dli_fname) < 0;
}
