/*
 * Ids that wait for a turn at ARP. The scenario has made the host cold, and the SA slow enough that they do.
 */
#include "common.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/fsuid.h>

#define TIMEOUT_MS 2000
/* Far more than a call takes on an emulated CPU. */
#define AT_ONCE_MS 500

static struct rdma_event_channel *channel;

static struct sockaddr *ip(const char *text, int port)
{
	static struct sockaddr_in6 addresses[16];
	static size_t used;
	struct sockaddr_in6 *address = memset(&addresses[used++ % COUNT(addresses)], 0, sizeof(*address));

	address->sin6_family = strchr(text, ':') ? AF_INET6 : AF_INET;
	address->sin6_port = htons(port);
	CHECK(inet_pton(address->sin6_family, text, strchr(text, ':') ? (void *)&address->sin6_addr : &address->sin6_flowinfo) == 1);
	return (void *)address;
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *on)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(on, &id, NULL, RDMA_PS_TCP));
	return id;
}

static struct rdma_cm_id *ask(int node)
{
	struct sockaddr_storage address = node_address(node, 1);
	struct rdma_cm_id *id = new_id(channel);
	double began = now_ms();

	CHECK(!rdma_resolve_addr(id, NULL, (void *)&address, TIMEOUT_MS) && now_ms() - began < AT_ONCE_MS);
	return id;
}

static void print_end(const struct sockaddr *address)
{
	const struct sockaddr_in *in = (void *)address;

	printf(" %s:%d", in->sin_family == AF_INET ? inet_ntoa(in->sin_addr) : "other", ntohs(in->sin_port) > 10000 ? -1 : ntohs(in->sin_port));
}

static void print_call(const char *name, struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *destination)
{
	printf("%s: %s", name, rdma_resolve_addr(id, source, destination, TIMEOUT_MS) ? strerror(errno) : "accepted");
	print_end(rdma_get_peer_addr(id));
	putchar('\n');
}

static void print_event(void)
{
	struct rdma_cm_event event;

	CHECK(next_event(channel, 10000, &event) >= 0);
	printf("%s %d", rdma_event_str(event.event), event.status);
	print_end(rdma_get_local_addr(event.id));
	print_end(rdma_get_peer_addr(event.id));
	printf(" %s\n", event.id->verbs ? "on a device" : "on none");
}

/* Prints all that a program can see of many kinds of call, for comparison with stock. */
static void transcript(void)
{
	struct rdma_cm_id *id = new_id(channel), *other = new_id(channel);
	struct rdma_cm_event event;

	print_call("no route", new_id(channel), NULL, ip("203.0.113.1", 1));
	print_call("foreign source", new_id(channel), ip("198.18.3.3", 0), ip("198.18.0.21", 1));
	print_call("two families", new_id(channel), ip("::", 0), ip("198.18.0.21", 1));
	print_call("unknown family", new_id(channel), &(struct sockaddr){ .sa_family = AF_UNIX }, ip("198.18.0.21", 1));
	print_call("no family", new_id(channel), &(struct sockaddr){ 0 }, ip("198.18.0.21", 1));
	print_call("IPv6 with no route", id, NULL, ip("2001:db8::1", 1));
	print_call("then IPv4", id, NULL, ip("198.18.0.21", 1));
	print_call("no source", id = new_id(channel), NULL, ip("198.18.0.26", 1));
	printf("bind meanwhile: %d\n", rdma_bind_addr(id, ip("::", 0)));
	print_event();
	id = new_id(channel);
	print_call("privileged port", new_id(channel), ip("198.18.0.1", 80), ip("198.18.0.21", 1));

	print_call("source and port", id, ip("198.18.0.1", 9001), ip("198.18.0.21", 1));
	print_call("again at once", id, NULL, ip("198.18.0.22", 1));
	print_call("port in use", other, ip("198.18.0.1", 9001), ip("198.18.0.22", 1));
	printf("listen meanwhile: %d\n", rdma_listen(id, 1));
	print_event();
	print_call("again afterwards", id, NULL, ip("198.18.0.22", 1));

	CHECK(!rdma_bind_addr(other, ip("0.0.0.0", 9002)));
	print_call("bound before", other, ip("198.18.3.3", 9003), ip("198.18.0.22", 1));
	print_event();

	CHECK(!rdma_bind_addr(id = new_id(channel), ip("198.18.0.1", 9004)) && !rdma_listen(id, 1));
	print_call("listening", id, NULL, ip("198.18.0.23", 1));

	print_call("dead peer", id = new_id(channel), NULL, ip("198.19.200.1", 1));
	print_event();
	print_call("retry", id, NULL, ip("198.18.0.23", 1));
	print_event();

	print_call("synchronous", id = new_id(NULL), NULL, ip("198.18.0.24", 1));
	CHECK(id->event && id->verbs && !fcntl((id = new_id(NULL))->channel->fd, F_SETFL, O_NONBLOCK));
	print_call("non-blocking", id, NULL, ip("198.18.0.25", 1));
	print_call("again while pending", id, NULL, ip("198.18.0.25", 1));
	CHECK(next_event(id->channel, 10000, &event) == RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(next_event(channel, 300, &event) < 0);
}

static void expect(struct rdma_event_channel *on, int count, int type, int status)
{
	struct rdma_cm_event event;

	while (count--) {
		CHECK(next_event(on, 10000, &event) == type && event.status == status && !event.id->context);
		event.id->context = on;
	}
	CHECK(next_event(on, 300, &event) < 0);
}

static void destroy_and_migrate(void)
{
	struct rdma_event_channel *other = rdma_create_event_channel(), *doomed = rdma_create_event_channel();
	struct rdma_cm_id *ids[12];

	for (size_t i = 0; i < COUNT(ids); i++)
		ids[i] = ask(20 + i % 6);
	CHECK(!rdma_destroy_id(ids[0]) && !rdma_destroy_id(ids[3]) && !rdma_destroy_id(ids[9]));
	CHECK(!rdma_migrate_id(ids[1], other) && !rdma_migrate_id(ids[6], other) && !rdma_migrate_id(ids[2], NULL));
	CHECK(!rdma_migrate_id(ids[4], doomed));
	rdma_destroy_event_channel(doomed);
	expect(channel, 5, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	expect(other, 2, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	expect(ids[2]->channel, 1, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	CHECK(counters().neighbour_misses == COUNT(ids) && !route(ids[1], 10000));
}

/* It runs as root. */
static void route_goes(void)
{
	for (int node = 32; node < 36; node++)
		ask(node);
	CHECK(!system("ip route add unreachable 198.18.0.32/28"));
	expect(channel, 4, RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
}

static void handle_is_reused(void)
{
	struct rdma_cm_event event;
	struct rdma_cm_id *id;

	ask(20);
	close(channel->fd);
	CHECK((channel = rdma_create_event_channel()));
	id = new_id(channel);
	CHECK(next_event(channel, 1500, &event) < 0 && !rdma_bind_addr(id, ip("0.0.0.0", 0)));
	CHECK(counters().neighbour_misses == 1);
}

static void *leave_with_other_credentials(void *unused)
{
	setfsuid(1234);
	CHECK(!unshare(CLONE_NEWUTS));
	return unused;
}

/* It runs as root. */
static void another_thread_unshares(void)
{
	pthread_t thread;

	ask(20);
	ask(21);
	CHECK(!pthread_create(&thread, NULL, leave_with_other_credentials, NULL) && !pthread_join(thread, NULL));
	expect(channel, 2, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

static void nothing_is_left_open(void)
{
	int before;

	dlid_of_node(0, 1);
	before = open_descriptors();
	ask(20);
	expect(channel, 1, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	EVENTUALLY(open_descriptors() <= before);
	CHECK(counters().neighbour_misses == 1);
}

/* While a burst waits, the scenario's odd addresses in the same subnet must fare as they do with stock. */
static void odd_ones_in_a_burst(void)
{
	static const char *const refused[] = { "198.18.0.64", "198.18.0.79", "198.18.0.80", "198.18.0.95" };

	for (int node = 20; node < 30; node++)
		ask(node);
	for (size_t i = 0; i < COUNT(refused); i++)
		print_call(refused[i], new_id(channel), NULL, ip(refused[i], 1));
	print_call("known", new_id(channel), NULL, ip("198.18.0.41", 1));
	print_event();
	print_call("own", new_id(channel), NULL, ip("198.18.0.1", 1));
	print_event();
	ask(62);
	ask(95);
	expect(channel, 12, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

/* Live peers go on answering, one at a time, while a dead one is awaited. */
static void dead_peer_in_a_trickle(void)
{
	struct rdma_cm_event event;
	int node = 20, type;
	double began;

	/* The window opens first, so that nobody waits for a turn. */
	while (node < 28) {
		ask(node++);
		CHECK(next_event(channel, 10000, &event) == RDMA_CM_EVENT_ADDR_RESOLVED);
	}
	began = now_ms();
	CHECK(!rdma_resolve_addr(new_id(channel), NULL, ip("198.19.200.1", 1), TIMEOUT_MS));
	while ((type = next_event(channel, 300, &event)) != RDMA_CM_EVENT_ADDR_ERROR) {
		CHECK(now_ms() - began < 2 * TIMEOUT_MS);
		if (type < 0)
			ask(node++);
	}
	CHECK(counters().neighbour_misses > 1);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "transcript", transcript }, { "destroy-and-migrate", destroy_and_migrate },
		{ "handle-is-reused", handle_is_reused }, { "another-thread-unshares", another_thread_unshares },
		{ "route-goes", route_goes }, { "nothing-is-left-open", nothing_is_left_open },
		{ "odd-ones-in-a-burst", odd_ones_in_a_burst }, { "dead-peer-in-a-trickle", dead_peer_in_a_trickle } };

	CHECK((channel = rdma_create_event_channel()));
	return run_case(argc, argv, cases, COUNT(cases));
}
