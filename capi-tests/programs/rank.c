/*
 * rank FIRST COUNT TIMEOUT_MS [OPTION...]: one process of a job. From an event loop, it resolves the
 * address and then the route of COUNT nodes, all at once. If GATE names a pipe, it first waits for its end.
 *
 *   N            connects to this port
 *   ports=N      takes COUNT / N nodes, each with N port numbers
 *   gap=MS       asks for the routes this far apart, and fetches none until it has asked for all
 *   stop         the same, and stops itself before it fetches any
 *   routes-only  with a gap, leaves the addresses out of the whole time
 *   burst=N      has at most N peers in progress, and begins the next N when those have ended
 *   sync         takes one peer at a time, on synchronous ids
 *   hurried      gives addresses a timeout under 2 s too
 *   known        sets a made-up path in place of each route, which is the least that any cache could do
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

static int first_node, timeout_ms, address_timeout_ms, port = 7000, ports = 1, gap_ms = -1, resolved, timed_out, failed;
static bool knows_paths, stops;
static double longest, first_asked;

static void begin(struct peer *peer, struct rdma_event_channel *channel, int nth)
{
	struct sockaddr_storage address = node_address(first_node + nth / ports, port + nth % ports);

	CHECK(!rdma_create_id(channel, &peer->id, peer, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(peer->id, NULL, (void *)&address, address_timeout_ms) || !channel);
}

static void ask(struct peer *peer)
{
	CHECK(!(knows_paths ? set_known_path : rdma_resolve_route)(peer->id, timeout_ms) || peer->id->event);
	peer->asked = now_ms();
}

static void end(const struct rdma_cm_event *event)
{
	struct peer *peer = event->id->context;

	CHECK(!peer->events++);
	resolved += event->event == RDMA_CM_EVENT_ROUTE_RESOLVED;
	timed_out += event->event == RDMA_CM_EVENT_ROUTE_ERROR && event->status == -ETIMEDOUT;
	failed += event->event == RDMA_CM_EVENT_ADDR_ERROR || (event->status && event->status != -ETIMEDOUT);
	if (peer->asked && now_ms() - peer->asked > longest)
		longest = now_ms() - peer->asked;
}

static void resolve_one(struct peer *peer, int nth)
{
	begin(peer, NULL, nth);
	CHECK(peer->id->event);
	if (peer->id->event->event == RDMA_CM_EVENT_ADDR_RESOLVED)
		ask(peer);
	end(peer->id->event);
}

static void resolve_all(struct peer *peers, int count, struct rdma_event_channel *channel, int first)
{
	int addressed = 0, goal = resolved + timed_out + failed + count;
	struct rdma_cm_event event;

	for (int i = 0; i < count; i++)
		begin(&peers[i], channel, first + i);
	while (resolved + timed_out + failed < goal) {
		CHECK(next_event(channel, 60000, &event) >= 0);
		if (event.event != RDMA_CM_EVENT_ADDR_RESOLVED) {
			end(&event);
		} else if (gap_ms < 0 && !stops) {
			ask(event.id->context);
		} else if (++addressed == count) {
			first_asked = now_ms();
			for (int i = 0; i < count; i++) {
				ask(&peers[i]);
				if (!i)
					fputs("asking\n", stderr);
				if (gap_ms > 0)
					usleep(gap_ms * 1000);
			}
			CHECK(!stops || !raise(SIGSTOP));
		}
	}
}

int main(int argc, char **argv)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	bool is_synchronous = has_word(argv, "sync");
	unsigned long digest = 0;
	struct rdma_cm_event event;
	int count, burst;
	struct peer *peers;
	double began;

	CHECK(argc > 3 && channel);
	first_node = atoi(argv[1]);
	burst = count = atoi(argv[2]);
	timeout_ms = atoi(argv[3]);
	address_timeout_ms = timeout_ms > 2000 || has_word(argv, "hurried") ? timeout_ms : 2000;
	knows_paths = has_word(argv, "known");
	stops = has_word(argv, "stop");
	for (int i = 4; i < argc; i++) {
		sscanf(argv[i], "%d", &port);
		sscanf(argv[i], "gap=%d", &gap_ms);
		sscanf(argv[i], "ports=%d", &ports);
		sscanf(argv[i], "burst=%d", &burst);
	}
	CHECK((peers = calloc(count, sizeof(*peers))));
	wait_at_gate();

	began = now_ms();
	for (int i = 0; i < count; i += is_synchronous ? 1 : burst) {
		if (is_synchronous)
			resolve_one(&peers[i], i);
		else
			resolve_all(peers + i, count - i < burst ? count - i : burst, channel, i);
	}
	began = now_ms() - (has_word(argv, "routes-only") ? first_asked : began);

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
