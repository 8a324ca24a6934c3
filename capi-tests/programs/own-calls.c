/* The calls in rdmaresolve.h, from a program that links the library. Prints its counters. */
#include <assert.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <rdmaresolve.h>
#include <stdio.h>

static struct rdmaresolve_counters counters(void)
{
	struct rdmaresolve_counters now;

	assert(rdmaresolve_get_counters(&now, sizeof(now)) == 0);
	return now;
}

int main(void)
{
	const char *peers[] = { "node5", "node6", "no-such-host", "node7" };
	struct rdma_addrinfo *info;

	assert(rdmaresolve_prefetch(NULL, 1, "1", 0) == -1 && errno == EINVAL);
	assert(rdmaresolve_prefetch(peers, 4, "7471", 10000) == 3 && counters().sa_queries == 3);
	assert(rdma_getaddrinfo("node6", "7471", NULL, &info) == 0 && info->ai_route_len && counters().addrinfo_hits == 1);
	rdma_freeaddrinfo(info);
	rdmaresolve_flush();
	assert(rdmaresolve_prefetch(peers, 1, "7471", 10000) == 1 && counters().sa_queries == 4);
	puts(rdmaresolve_version());
	return 0;
}
