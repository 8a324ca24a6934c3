/*
 * peers COUNT PORT [batch | same] [verbose]: resolves routes to COUNT peers, as one rank of a job would.
 *
 * Prints the time and a digest of the paths. "batch" asks for all routes before it fetches any event,
 * and "same" asks for the server's each time. If GATE names a pipe, it first waits for its end.
 */
#include "common.h"

#define FIRST_PEER 4
#define TIMEOUT_MS 20000

int main(int argc, char **argv)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	bool batch = has_word(argv, "batch"), same = has_word(argv, "same");
	int count = argc > 2 ? atoi(argv[1]) : 0;
	struct rdma_cm_id **ids = calloc(count, sizeof(*ids));
	unsigned long digest = 0;
	struct rdma_cm_event event;
	double began, took;

	CHECK(count > 0 && channel && ids);
	for (int i = 0; i < count; i++)
		ids[i] = id_to_node(channel, same ? 1 : FIRST_PEER + i, atoi(argv[2]));
	wait_at_gate();

	began = now_ms();
	for (int i = 0; i < count; i++)
		CHECK(!(batch ? rdma_resolve_route(ids[i], TIMEOUT_MS) : route(ids[i], TIMEOUT_MS)));
	for (int i = 0; batch && i < count; i++)
		CHECK(next_event(channel, -1, &event) == RDMA_CM_EVENT_ROUTE_RESOLVED);
	took = now_ms() - began;

	CHECK(next_event(channel, 0, &event) < 0);
	for (int i = 0; i < count; i++) {
		digest = add_to_digest(digest, ids[i]);
		rdma_destroy_id(ids[i]);
	}
	printf("%016lx %.1f\n", digest, took);
	rdma_destroy_event_channel(channel);
	free(ids);
	return 0;
}
