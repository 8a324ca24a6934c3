/*
 * routes CASE: microseconds from an asynchronous rdma_resolve_route to its event, in the lab.
 *
 *   warm     the median, for a peer that has been resolved before
 *   known    the same for setting a path that the program already has, which is the floor
 *   roce     the same over RoCE
 *   cold     the mean over 1,000 new peers, with all of the library's set-up
 *   memory   private kilobytes after resolving 1,000 peers by both calls
 */
#include "../capi-tests/programs/common.h"

#include <arpa/inet.h>

#define SAMPLES 1000

static struct rdma_event_channel *channel;

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_median(struct sockaddr_storage peer, bool known)
{
	struct ibv_path_data path = { .flags = 0x2b, .path = { .dlid = htons(2), .pkey = 0xffff, .mtu = 0x85 } };
	static double samples[SAMPLES];
	struct rdma_cm_event event;

	for (int i = 0; i < SAMPLES; i++) {
		struct rdma_cm_id *id = addressed_id(channel, NULL, &peer, RDMA_PS_TCP);
		double began = now_ms();

		CHECK(!(known ? rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof(path)) : rdma_resolve_route(id, 2000)));
		CHECK(next_event(channel, -1, &event) == RDMA_CM_EVENT_ROUTE_RESOLVED);
		samples[i] = 1000 * (now_ms() - began);
		rdma_destroy_id(id);
	}
	qsort(samples, SAMPLES, sizeof(*samples), by_value);
	printf("%.2f\n", samples[SAMPLES / 2]);
}

static void warm(void)
{
	print_median(node_address(5, 1), false);
}

static void known(void)
{
	print_median(node_address(5, 1), true);
}

static void roce(void)
{
	struct sockaddr_storage peer = node_address(0, 1);

	inet_aton("10.9.0.1", &((struct sockaddr_in *)&peer)->sin_addr);
	print_median(peer, false);
}

static void cold(void)
{
	static struct rdma_cm_id *ids[SAMPLES];
	double began;

	for (int i = 0; i < SAMPLES; i++)
		ids[i] = id_to_node(channel, 4 + i, 1);
	began = now_ms();
	for (int i = 0; i < SAMPLES; i++)
		CHECK(!route(ids[i], 20000));
	printf("%.2f\n", 1000 * (now_ms() - began) / SAMPLES);
}

static void memory(void)
{
	for (int i = 0; i < SAMPLES; i++) {
		struct rdma_addrinfo *info;
		char name[16];

		snprintf(name, sizeof(name), "node%d", 4 + i);
		CHECK(dlid_of_node(4 + i, 1) && !rdma_getaddrinfo(name, "1", NULL, &info));
		rdma_freeaddrinfo(info);
	}
	printf("%ld\n", status_field("RssAnon:"));
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "warm", warm }, { "known", known }, { "roce", roce }, { "cold", cold }, { "memory", memory } };

	CHECK((channel = rdma_create_event_channel()));
	return run_case(argc, argv, cases, COUNT(cases));
}
