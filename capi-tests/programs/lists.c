/* Result lists: who may free what, and the answers that only we define. */
#include "common.h"

#include <arpa/inet.h>

static struct rdma_addrinfo *own_node(struct rdma_addrinfo *next)
{
	struct rdma_addrinfo *node = calloc(1, sizeof(*node));

	*node = (struct rdma_addrinfo){ .ai_src_addr = malloc(16), .ai_dst_addr = malloc(16), .ai_route = malloc(72),
		.ai_connect = malloc(36), .ai_src_canonname = strdup("a"), .ai_dst_canonname = strdup("b"), .ai_next = next };
	return node;
}

/* What libfabric does. */
static void ownership(void)
{
	struct rdma_addrinfo *list = info_with_route("server", "7471", NULL), *next;

	for (; list; list = next) {
		next = list->ai_next;
		list->ai_next = NULL;
		rdma_freeaddrinfo(list);
	}
	for (list = info_with_route("server", "7471", NULL); list; list = next) {
		next = list->ai_next;
		free(list->ai_src_addr);
		free(list->ai_dst_addr);
		free(list->ai_route);
		free(list->ai_connect);
		free(list);
	}
	rdma_freeaddrinfo(own_node(own_node(info_with_route("server", "7471", NULL))));
	rdma_freeaddrinfo(NULL);

	/* Writing to one result, as MPI libraries do, changes no other. */
	list = info_with_route("server", "7471", NULL);
	memset(list->ai_route, 0xee, list->ai_route_len);
	next = info_with_route("server", "7471", NULL);
	CHECK(strstr(describe_info(next).text, "dgid=fe80::2:c903:0:2 "));
	rdma_freeaddrinfo(list);
	rdma_freeaddrinfo(next);
}

static void expect_gid(const char *node, int flags, const char *gid)
{
	struct rdma_addrinfo hints = { .ai_flags = flags | RAI_FAMILY | RAI_NUMERICHOST, .ai_family = AF_IB }, *info;
	struct sockaddr_ib *address, expected = { .sib_family = AF_IB, .sib_pkey = 0xffff, .sib_sid = htobe64(0x01060009), .sib_sid_mask = ~0ull };

	CHECK(!rdma_getaddrinfo(node, "9", &hints, &info) && inet_pton(AF_INET6, gid, &expected.sib_addr));
	address = (void *)(flags ? info->ai_src_addr : info->ai_dst_addr);
	CHECK(!memcmp(address, &expected, sizeof(expected)));
	rdma_freeaddrinfo(info);
}

static void defined(void)
{
	struct rdma_addrinfo untouched, *info = &untouched, dangling = { .ai_dst_len = 16 };

	expect_gid(NULL, RAI_PASSIVE, "::");
	expect_gid("198.18.0.2", 0, "::ffff:198.18.0.2");
	errno = 0;
	CHECK(rdma_getaddrinfo("no-such-host", NULL, NULL, &info) == EAI_NONAME && errno == ENOENT && info == &untouched);
	CHECK(rdma_getaddrinfo(NULL, NULL, &dangling, &info) == -1 && errno == EINVAL && info == &untouched);
}

static void no_device(void)
{
	struct rdma_addrinfo *info;

	for (int attempt = 0; attempt < 2; attempt++)
		CHECK(rdma_getaddrinfo("127.0.0.1", "1", NULL, &info) == -1 && errno == ENODEV);
	CHECK(counters().addrinfo_hits == 0 && threads() == 1);
}

/* A scenario looks for system calls between the two marks. */
static void warm_calls(void)
{
	struct rdma_addrinfo *info;
	unsigned long hits;

	for (int call = 0; call < 3; call++)
		rdma_freeaddrinfo(info_with_route("server", "7471", NULL));
	hits = counters().addrinfo_hits;
	CHECK(access("begin-mark", F_OK));
	for (int call = 0; call < 1000; call++) {
		CHECK(!rdma_getaddrinfo("server", "7471", NULL, &info) && info->ai_route_len);
		rdma_freeaddrinfo(info);
	}
	CHECK(access("end-mark", F_OK));
	CHECK(counters().addrinfo_hits == hits + 1000);
}

/* Far more requests than the tables hold, many of them too long to cache. */
static void fixed_memory(void)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE | RAI_NUMERICHOST }, *info;
	char service[2000];
	long full = 0;

	for (int n = 0; n < 60000; n++) {
		snprintf(service, sizeof(service), "%0*d", n % 16 ? 1 : 1500, n);
		CHECK(!rdma_getaddrinfo("198.18.0.1", service, &hints, &info));
		CHECK(ntohs(((struct sockaddr_in *)info->ai_src_addr)->sin_port) == n);
		rdma_freeaddrinfo(info);
		if (n == 20000)
			full = status_field("RssAnon:");
	}
	CHECK(status_field("RssAnon:") < full + 200 && counters().addrinfo_misses == 60000);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "ownership", ownership }, { "defined", defined }, { "no-device", no_device },
		{ "warm-calls", warm_calls }, { "fixed-memory", fixed_memory } };

	return run_case(argc, argv, cases, COUNT(cases));
}
