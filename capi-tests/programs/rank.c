/*
 * rank FIRST COUNT TIMEOUT_MS [OPTION...]: one process of a job. From an event loop, it resolves the
 * address and then the route of COUNT nodes, all at once. If GATE names a pipe, it first waits for its end.
 *
 *   N        connects to this port
 *   gap=MS   asks for the routes this far apart, and fetches none until it has asked for all
 *   stop     the same, and stops itself before it fetches any
 *   known    sets a made-up path in place of each route, which is the least that any cache could do
 *
 * Prints the digest that `peers` would, the counts, the whole time, and the longest wait for one route.
 */
#include "common.h"

#include <signal.h>

struct peer {
	struct rdma_cm_id *id;
	double asked;
	int events;
};

static int timeout_ms;
static bool knows_paths;

static void ask(struct peer *peer)
{
	CHECK(!(knows_paths ? set_known_path : rdma_resolve_route)(peer->id, timeout_ms));
	peer->asked = now_ms();
}

int main(int argc, char **argv)
{
	int count, port = 7000, gap_ms = -1, addressed = 0, resolved = 0, timed_out = 0, failed = 0;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	bool stops = has_word(argv, "stop");
	unsigned long digest = 0;
	struct rdma_cm_event event;
	double began, longest = 0;
	struct peer *peers;

	CHECK(argc > 3 && channel);
	count = atoi(argv[2]);
	timeout_ms = atoi(argv[3]);
	knows_paths = has_word(argv, "known");
	for (int i = 4; i < argc; i++) {
		sscanf(argv[i], "%d", &port);
		sscanf(argv[i], "gap=%d", &gap_ms);
	}
	CHECK((peers = calloc(count, sizeof(*peers))));
	wait_at_gate();

	began = now_ms();
	for (int i = 0; i < count; i++) {
		struct sockaddr_storage address = node_address(atoi(argv[1]) + i, port);

		CHECK(!rdma_create_id(channel, &peers[i].id, &peers[i], RDMA_PS_TCP));
		CHECK(!rdma_resolve_addr(peers[i].id, NULL, (void *)&address, timeout_ms < 2000 ? 2000 : timeout_ms));
	}
	while (resolved + timed_out + failed < count) {
		struct peer *peer;

		CHECK(next_event(channel, 60000, &event) >= 0);
		peer = event.id->context;
		if (event.event != RDMA_CM_EVENT_ADDR_RESOLVED) {
			CHECK(!peer->events++);
			resolved += event.event == RDMA_CM_EVENT_ROUTE_RESOLVED;
			timed_out += event.event == RDMA_CM_EVENT_ROUTE_ERROR && event.status == -ETIMEDOUT;
			failed += event.event == RDMA_CM_EVENT_ADDR_ERROR || (event.status && event.status != -ETIMEDOUT);
			if (peer->asked && now_ms() - peer->asked > longest)
				longest = now_ms() - peer->asked;
		} else if (gap_ms < 0 && !stops) {
			ask(peer);
		} else if (++addressed == count) {
			for (int i = 0; i < count; i++) {
				ask(&peers[i]);
				if (!i)
					fputs("asking\n", stderr);
				usleep(stops ? 0 : gap_ms * 1000);
			}
			CHECK(!stops || !raise(SIGSTOP));
		}
	}
	began = now_ms() - began;

	CHECK(next_event(channel, 0, &event) < 0);
	for (int i = 0; i < count; i++)
		if (peers[i].id->route.num_paths)
			digest = add_to_digest(digest, peers[i].id);
	printf("%016lx resolved=%d timed_out=%d failed=%d ms=%.0f longest=%.0f\n", digest, resolved, timed_out, failed, began, longest);
	for (int i = 0; i < count; i++)
		CHECK(!rdma_destroy_id(peers[i].id));
	free(peers);
	return 0;
}
