/*
 * Calls rdma_getaddrinfo in many forms, cold and then warm, and prints each result without the
 * route and the source that rdmaresolve adds. Stock must print the same. The last line counts routes.
 */
#include "common.h"

#include <arpa/inet.h>

static int routes;

static void print_bytes(const char *name, const void *bytes, size_t length)
{
	CHECK(!bytes == !length);
	printf(" %s=", name);
	for (size_t i = 0; i < length; i++)
		printf("%02x", ((const unsigned char *)bytes)[i]);
}

static void call(const char *node, const char *service, const struct rdma_addrinfo *hints)
{
	struct rdma_addrinfo untouched, *info = &untouched;
	int code = rdma_getaddrinfo(node, service, hints, &info), error = errno;

	printf("%.40s %s -> %d", node ?: "-", service ?: "-", code);
	if (code) {
		CHECK(info == &untouched);
		printf(" %s\n", code == -1 ? strerrorname_np(error) : "");
		return;
	}
	printf(" flags=%#x family=%d qp=%d space=%#x", info->ai_flags, info->ai_family, info->ai_qp_type, info->ai_port_space);
	print_bytes("destination", info->ai_dst_addr, info->ai_dst_len);
	if (info->ai_route_len && !(hints && hints->ai_src_len))
		print_bytes("source", NULL, 0);
	else
		print_bytes("source", info->ai_src_addr, info->ai_src_len);
	print_bytes("connect", info->ai_connect, info->ai_connect_len);
	printf(" names=%p,%p next=%p\n", (void *)info->ai_src_canonname, (void *)info->ai_dst_canonname, (void *)info->ai_next);
	CHECK(!hints || !info->ai_src_addr || info->ai_src_addr != hints->ai_src_addr);
	routes += !!info->ai_route_len;
	rdma_freeaddrinfo(info);
}

/* Calls that follow at once are hits, and must add the same as the one that made the answer. */
static void call_warm(const char *node, const char *service, const struct rdma_addrinfo *hints)
{
	struct rdma_addrinfo *first = NULL, *second = NULL;

	if (!rdma_getaddrinfo(node, service, hints, &first)) {
		CHECK(!rdma_getaddrinfo(node, service, hints, &second));
		if (first->ai_route_len && second->ai_route_len) {
			CHECK(first->ai_src_len == second->ai_src_len && !memcmp(first->ai_route, second->ai_route, first->ai_route_len));
			CHECK(!first->ai_src_len || !memcmp(first->ai_src_addr, second->ai_src_addr, first->ai_src_len));
		}
	}
	call(node, service, hints);
	rdma_freeaddrinfo(first);
	rdma_freeaddrinfo(second);
}

static struct sockaddr_storage client, server;
static struct sockaddr_in6 client6 = { .sin6_family = AF_INET6 }, server6 = { .sin6_family = AF_INET6 };
static struct sockaddr_ib client_ib = { .sib_family = AF_IB, .sib_pkey = 0xffff }, server_ib;
static struct ibv_path_data route_hint;

#define SOURCE(address, length) .ai_src_addr = (void *)&address, .ai_src_len = length
#define DESTINATION(address, length) .ai_dst_addr = (void *)&address, .ai_dst_len = length
#define AS_GID .ai_family = AF_IB, .ai_flags = RAI_FAMILY | RAI_NUMERICHOST

static const struct rdma_addrinfo all_hints[] = {
	{ 0 },
	{ .ai_flags = RAI_PASSIVE },
	{ .ai_flags = RAI_PASSIVE, .ai_family = AF_INET6, SOURCE(client, 16) },
	{ .ai_flags = RAI_NUMERICHOST },
	{ .ai_flags = RAI_NOROUTE },
	{ .ai_flags = 0x20 | 0x4000 },
	{ .ai_flags = 0x10 },
	{ .ai_flags = 0x01000000, DESTINATION(server, 16) },
	{ .ai_flags = RAI_FAMILY, .ai_family = AF_INET },
	{ .ai_family = AF_INET6 },
	{ .ai_family = AF_IB },
	{ .ai_family = 999 },
	{ .ai_qp_type = IBV_QPT_UD },
	{ .ai_qp_type = IBV_QPT_UD, .ai_port_space = RDMA_PS_TCP },
	{ .ai_qp_type = IBV_QPT_RC, .ai_port_space = RDMA_PS_UDP },
	{ .ai_qp_type = IBV_QPT_XRC_SEND, .ai_port_space = RDMA_PS_IB },
	{ .ai_qp_type = IBV_QPT_UD, .ai_port_space = RDMA_PS_IB },
	{ .ai_qp_type = IBV_QPT_UC },
	{ .ai_port_space = RDMA_PS_IB },
	{ .ai_port_space = RDMA_PS_IPOIB },
	{ .ai_port_space = RDMA_PS_UDP },
	{ .ai_port_space = 7, .ai_qp_type = 99 },
	{ DESTINATION(server, 16) },
	{ DESTINATION(server, sizeof(server)), .ai_flags = RAI_NOROUTE, .ai_family = AF_INET6 },
	{ SOURCE(client, 16), DESTINATION(server, 16) },
	{ SOURCE(client, sizeof(client)), DESTINATION(server, sizeof(server)), .ai_port_space = RDMA_PS_TCP },
	{ SOURCE(client, 3), DESTINATION(server, 5) },
	{ SOURCE(client6, 28), DESTINATION(server6, 28) },
	{ .ai_route = &route_hint, .ai_route_len = sizeof(route_hint) },
	{ .ai_route = &route_hint.path, .ai_route_len = sizeof(route_hint.path) },
	{ .ai_route = &route_hint, .ai_route_len = 9 },
	{ AS_GID },
	{ AS_GID, .ai_port_space = RDMA_PS_IB, SOURCE(client_ib, 48), DESTINATION(server_ib, 48) },
	{ AS_GID | RAI_PASSIVE, .ai_port_space = RDMA_PS_IB, .ai_qp_type = IBV_QPT_RC },
};

/* With these flags, stock reads past the end of an IPv4 address. lists.c covers our answer. */
static bool is_undefined(const char *node, const char *service, const struct rdma_addrinfo *hints)
{
	struct in_addr ipv4;

	return hints->ai_family == AF_IB && hints->ai_flags && (node ? inet_aton(node, &ipv4) : !!service);
}

int main(void)
{
	char long_name[400] = "";
	const char *nodes[] = { NULL, "server", "SERVER", "198.18.0.2", "node7", "client", "localhost", "0.0.0.0", "::", "fd00::2",
				"fe80::202:c903:0:2%ib0", "fe80::2:c903:0:2", "192.0.2.1", "no-such-host", "", long_name };
	const char *services[] = { NULL, "7471", "ssh", "70000", "no-such-service" };

	memset(long_name, 'n', 200);
	client = node_address(0, 0);
	server = node_address(1, 7471);
	server_ib = client_ib;
	inet_pton(AF_INET6, "fd00::1", &client6.sin6_addr);
	inet_pton(AF_INET6, "fd00::2", &server6.sin6_addr);
	inet_pton(AF_INET6, "fe80::2:c903:0:1", &client_ib.sib_addr);
	inet_pton(AF_INET6, "fe80::2:c903:0:2", &server_ib.sib_addr);
	inet_pton(AF_INET6, "fe80::2:c903:0:2", &route_hint.path.dgid);

	for (int pass = 0; pass < 2; pass++)
		for (size_t n = 0; n < COUNT(nodes); n++)
			/* The services are tried with the first few nodes only, to keep the emulated run short. */
			for (size_t s = n < 4 ? 0 : 1; s < (n < 4 ? COUNT(services) : 2); s++) {
				(pass ? call_warm : call)(nodes[n], services[s], NULL);
				for (size_t h = 0; h < COUNT(all_hints); h++)
					if (!is_undefined(nodes[n], services[s], &all_hints[h]))
						(pass ? call_warm : call)(nodes[n], services[s], &all_hints[h]);
			}
	printf("routes %d\n", routes);
	return 0;
}
