/*
 * shapes SHAPE COUNT: milliseconds to resolve the address and route of COUNT peers, and then to do so again.
 * Past 1,000, the peers come round again with other port numbers.
 *
 *   single    one at a time, from an event loop
 *   burst     16 at a time
 *   all       all at once
 *   sync      one at a time, on synchronous ids
 *   threads   the same, shared among 16 threads
 *   endpoint  by rdma_getaddrinfo and rdma_create_ep
 *   rsocket   by rconnect to closed ports of `server`, which refuses
 */
#include "../capi-tests/programs/common.h"

#include <rdma/rsocket.h>
#include <stdatomic.h>

enum { FIRST_PEER = 4, PEERS = 1000, SERVER = 1, FIRST_PORT = 20000, BURST = 16, THREADS = 16, TIMEOUT_MS = 20000 };

static int count;
static struct rdma_cm_id **ids;
static atomic_int next_peer;

static struct sockaddr_storage peer(int nth)
{
	return node_address(FIRST_PEER + nth % PEERS, FIRST_PORT + nth / PEERS);
}

static void in_bursts_of(int size)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event event;

	for (int first = 0; first < count; first += size) {
		int end = first + size < count ? first + size : count;

		for (int nth = first; nth < end; nth++) {
			struct sockaddr_storage address = peer(nth);

			CHECK(!rdma_create_id(channel, &ids[nth], NULL, RDMA_PS_TCP));
			CHECK(!rdma_resolve_addr(ids[nth], NULL, (void *)&address, TIMEOUT_MS));
		}
		for (int routes = first; routes < end; routes += event.event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
			if (next_event(channel, -1, &event) == RDMA_CM_EVENT_ADDR_RESOLVED)
				CHECK(!rdma_resolve_route(event.id, TIMEOUT_MS));
			else
				CHECK(event.event == RDMA_CM_EVENT_ROUTE_RESOLVED);
		}
		for (int nth = first; nth < end; nth++)
			CHECK(!rdma_destroy_id(ids[nth]));
	}
	rdma_destroy_event_channel(channel);
}

static void single(void)
{
	in_bursts_of(1);
}

static void burst(void)
{
	in_bursts_of(BURST);
}

static void all(void)
{
	in_bursts_of(count);
}

static void *take_peers(void *unused)
{
	for (int nth; (nth = next_peer++) < count;) {
		struct sockaddr_storage address = peer(nth);
		struct rdma_cm_id *id = addressed_id(NULL, NULL, &address, RDMA_PS_TCP);

		CHECK(id && !route(id, TIMEOUT_MS) && !rdma_destroy_id(id));
	}
	return unused;
}

static void synchronous(void)
{
	take_peers(NULL);
}

static void many_threads(void)
{
	pthread_t takers[THREADS];

	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&takers[i], NULL, take_peers, NULL));
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(takers[i], NULL));
}

static void endpoints(void)
{
	for (int nth = 0; nth < count; nth++) {
		struct sockaddr_storage address = peer(nth);
		struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP, .ai_qp_type = IBV_QPT_RC }, *info;
		char host[NI_MAXHOST], service[NI_MAXSERV];
		struct rdma_cm_id *id;

		CHECK(!getnameinfo((void *)&address, sizeof(address), host, sizeof(host), service, sizeof(service),
				   NI_NUMERICHOST | NI_NUMERICSERV));
		CHECK(!rdma_getaddrinfo(host, service, &hints, &info) && !rdma_create_ep(&id, info, NULL, NULL));
		rdma_destroy_ep(id);
		rdma_freeaddrinfo(info);
	}
}

static void rsockets(void)
{
	for (int nth = 0; nth < count; nth++) {
		struct sockaddr_storage address = node_address(SERVER, FIRST_PORT + nth);
		int socket = rsocket(AF_INET, SOCK_STREAM, 0);

		CHECK(socket >= 0 && rconnect(socket, (void *)&address, sizeof(struct sockaddr_in)) && errno == ECONNREFUSED);
		CHECK(!rclose(socket));
	}
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "single", single }, { "burst", burst }, { "all", all }, { "sync", synchronous },
		{ "threads", many_threads }, { "endpoint", endpoints }, { "rsocket", rsockets } };

	CHECK(argc == 3 && (count = atoi(argv[2])) > 0 && (ids = calloc(count, sizeof(*ids))));
	/* librdmacm's own start is the same for both contenders, and would hide the difference for few peers. */
	rdma_free_devices(rdma_get_devices(NULL));
	for (int pass = 0; pass < 2; pass++) {
		double began = now_ms();

		next_peer = 0;
		CHECK(!run_case(2, argv, cases, COUNT(cases)));
		printf("%.2f\n", now_ms() - began);
	}
	return 0;
}
