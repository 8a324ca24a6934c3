/*
 * Ids that wait for a route. Cases that stop the SA read its pid from SA_PID, and the scenario lets
 * them signal it.
 */
#include "common.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>

#define TIMEOUT_MS 4000
/* Far less than any wait for the SA, and far more than a call takes on an emulated CPU. */
#define AT_ONCE_MS 500

static struct rdma_event_channel *channel;

static void signal_sa(int signal)
{
	CHECK(getenv("SA_PID") && !kill(atoi(getenv("SA_PID")), signal));
}

static void ask_without_blocking(struct rdma_cm_id *id)
{
	double began = now_ms();

	CHECK(!rdma_resolve_route(id, TIMEOUT_MS) && now_ms() - began < AT_ONCE_MS);
}

/* Each id gets this event, once, and nothing else comes. Returns when the last one came. */
static double expect_one_each(struct rdma_cm_id **ids, int count, int type, int status)
{
	struct rdma_cm_event event;
	double last;

	for (int i = 0; i < count; i++)
		ids[i]->context = ids[i];
	for (int i = 0; i < count; i++) {
		CHECK(next_event(ids[0]->channel, 10000, &event) == type && event.status == status && event.id->context);
		event.id->context = NULL;
	}
	last = now_ms();
	CHECK(next_event(ids[0]->channel, 300, &event) < 0);
	return last;
}

static void make_ids(struct rdma_cm_id **ids, int count, int node)
{
	for (int i = 0; i < count; i++)
		ids[i] = id_to_node(channel, node, LISTENER_PORT);
}

static void silent_sa(void)
{
	int cached = dlid_of_node(5, LISTENER_PORT);
	struct rdma_cm_id *ids[8];
	double asked;

	make_ids(ids, COUNT(ids), 6);
	signal_sa(SIGSTOP);
	for (size_t i = 0; i < COUNT(ids); i++)
		ask_without_blocking(ids[i]);
	asked = now_ms();
	CHECK(rdma_resolve_route(ids[0], TIMEOUT_MS) == -1 && errno == EINVAL);
	CHECK(rdma_resolve_route(ids[1], TIMEOUT_MS) == -1 && errno == EINVAL);
	CHECK(dlid_of_node(5, LISTENER_PORT) == cached);
	CHECK(expect_one_each(ids, COUNT(ids), RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT) - asked < 1.2 * TIMEOUT_MS);

	signal_sa(SIGCONT);
	for (size_t i = 0; i < COUNT(ids); i++)
		CHECK(!route(ids[i], 10000));
	CHECK(counters().route_hits >= COUNT(ids));
}

/* The scenario has unplugged node 9. */
static void no_path(void)
{
	struct rdma_cm_id *ids[20];
	double began = now_ms();

	make_ids(ids, COUNT(ids), 9);
	for (size_t i = 0; i < COUNT(ids); i++)
		ask_without_blocking(ids[i]);
	CHECK(expect_one_each(ids, COUNT(ids), RDMA_CM_EVENT_ROUTE_ERROR, -EINVAL) - began < TIMEOUT_MS);
	CHECK(counters().route_misses == COUNT(ids));
}

static void dead_addresses(void)
{
	struct rdma_addrinfo *info;
	double began;

	rdma_freeaddrinfo(info_with_route("198.18.0.9", "1", &(struct rdma_addrinfo){ .ai_flags = RAI_NOROUTE }));
	began = now_ms();
	for (int n = 1; n <= 100; n++) {
		char address[32];

		snprintf(address, sizeof(address), "198.19.200.%d", n);
		CHECK(!rdma_getaddrinfo(address, "1", NULL, &info) && !info->ai_route_len && !info->ai_src_len);
		rdma_freeaddrinfo(info);
		CHECK(n > 1 || now_ms() - began < 100 + AT_ONCE_MS);
	}
	printf("100 dead addresses: %.0f ms\n", now_ms() - began);
	CHECK(counters().waits_expired == 1);
	rdma_freeaddrinfo(info_with_route("node10", "1", NULL));
}

static void own_address(void)
{
	const char *own[] = { "198.18.0.1", "0.0.0.0", "127.0.0.1" };
	struct rdma_addrinfo *info;

	signal_sa(SIGSTOP);
	for (size_t i = 0; i < COUNT(own); i++) {
		CHECK(!rdma_getaddrinfo(own[i], "1", NULL, &info));
		rdma_freeaddrinfo(info);
	}
	signal_sa(SIGCONT);
	CHECK(counters().waits_expired == 0);
}

static void destroy_and_migrate(void)
{
	struct rdma_event_channel *other = rdma_create_event_channel();
	struct rdma_cm_id *ids[6];

	make_ids(ids, COUNT(ids), 6);
	signal_sa(SIGSTOP);
	for (size_t i = 0; i < COUNT(ids); i++)
		CHECK(!rdma_resolve_route(ids[i], 20000));
	CHECK(!rdma_destroy_id(ids[0]) && !rdma_destroy_id(ids[1]) && !rdma_migrate_id(ids[2], other));
	signal_sa(SIGCONT);
	expect_one_each(ids + 3, 3, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	expect_one_each(ids + 2, 1, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	CHECK(!strcmp(describe_id(ids[2]).text, describe_id(ids[3]).text) && counters().coalesced == 3);
}

/* Another process asks first, then comes to this end before it fetches its event. */
static void take_over_from(int signal)
{
	struct rdma_cm_id *ids[4];
	int status;
	pid_t asker = fork();

	if (!asker) {
		CHECK(!rdma_resolve_route(id_to_node(rdma_create_event_channel(), 6, LISTENER_PORT), TIMEOUT_MS));
		raise(signal);
		_exit(0);
	}
	make_ids(ids, COUNT(ids), 6);
	CHECK(waitpid(asker, &status, WUNTRACED) == asker && !WIFEXITED(status));
	for (size_t i = 0; i < COUNT(ids); i++)
		CHECK(!rdma_resolve_route(ids[i], 60000));
	expect_one_each(ids, COUNT(ids), RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	CHECK(counters().sa_queries == 1);
	kill(asker, SIGKILL);
}

static void killed_asker(void)
{
	take_over_from(SIGKILL);
}

static void stopped_asker(void)
{
	take_over_from(SIGSTOP);
}

static void idle_asker(void)
{
	struct rdma_cm_id *asker = id_to_node(channel, 6, LISTENER_PORT), *waiter = id_to_node(NULL, 6, LISTENER_PORT);

	CHECK(!rdma_resolve_route(asker, TIMEOUT_MS) && !route(waiter, 60000));
	expect_one_each(&asker, 1, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	CHECK(!strcmp(describe_id(asker).text, describe_id(waiter).text) && counters().sa_queries <= 2);
}

/* What rsockets do: a synchronous id on a non-blocking channel. */
static void pending(void)
{
	struct rdma_cm_id *ids[2] = { id_to_node(NULL, 6, 1), id_to_node(NULL, 6, 1) };

	signal_sa(SIGSTOP);
	for (size_t i = 0; i < COUNT(ids); i++) {
		CHECK(!fcntl(ids[i]->channel->fd, F_SETFL, O_NONBLOCK));
		CHECK(rdma_resolve_route(ids[i], 20000) == -1 && errno == EAGAIN && !ids[i]->event);
	}
	signal_sa(SIGCONT);
	for (size_t i = 0; i < COUNT(ids); i++)
		expect_one_each(ids + i, 1, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	CHECK(counters().coalesced == 1);
}

static void own_path_is_not_learned(void)
{
	struct rdma_cm_id *id = id_to_node(channel, 6, 1);
	struct ibv_path_data path = { .flags = 0x2b, .path = { .dgid = id->route.addr.addr.ibaddr.dgid, .dlid = htobe16(999) } };

	CHECK(!rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof(path)));
	expect_one_each(&id, 1, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	CHECK(be16toh(id->route.path_rec->dlid) == 999 && dlid_of_node(6, 1) != 999 && counters().sa_queries == 1);
	CHECK(rdma_resolve_route(id, TIMEOUT_MS) == -1 && errno == EINVAL);
}

static void no_timeout(void)
{
	dlid_of_node(6, 1);
	CHECK(rdma_resolve_route(id_to_node(channel, 6, 1), 0) == -1 && errno == EINVAL && counters().sa_queries == 1);
}

static pthread_barrier_t together;

static void *route_in_a_hurry(void *id)
{
	pthread_barrier_wait(&together);
	CHECK(!route(id, 100));
	return NULL;
}

static void short_timeouts(void)
{
	pthread_t askers[8];

	pthread_barrier_init(&together, NULL, COUNT(askers));
	for (size_t i = 0; i < COUNT(askers); i++)
		CHECK(!pthread_create(&askers[i], NULL, route_in_a_hurry, id_to_node(NULL, 6, LISTENER_PORT)));
	for (size_t i = 0; i < COUNT(askers); i++)
		pthread_join(askers[i], NULL);
}

/* The scenario has silenced the SA. Each id's error is already queued when something happens to the id. */
static void posted_errors(void)
{
	struct rdma_event_channel *other = rdma_create_event_channel();
	struct rdma_cm_id *ids[4], *last = id_to_node(NULL, 6, LISTENER_PORT);

	make_ids(ids, COUNT(ids), 6);
	for (size_t i = 0; i < COUNT(ids); i++)
		CHECK(!rdma_resolve_route(ids[i], 200));
	CHECK(route(last, 600) == ETIMEDOUT && !rdma_destroy_id(last));
	CHECK(!rdma_destroy_id(ids[0]) && !rdma_migrate_id(ids[1], other));
	expect_one_each(ids + 2, 2, RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT);
	expect_one_each(ids + 1, 1, RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT);
	CHECK(route(ids[2], 200) == ETIMEDOUT && counters().route_misses == 6);
	for (size_t i = 1; i < COUNT(ids); i++)
		CHECK(!rdma_destroy_id(ids[i]));
	rdma_destroy_event_channel(other);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "silent-sa", silent_sa }, { "no-path", no_path },
		{ "dead-addresses", dead_addresses }, { "own-address", own_address }, { "destroy-and-migrate", destroy_and_migrate },
		{ "killed-asker", killed_asker }, { "stopped-asker", stopped_asker }, { "idle-asker", idle_asker },
		{ "short-timeouts", short_timeouts }, { "posted-errors", posted_errors },
		{ "pending", pending }, { "own-path", own_path_is_not_learned }, { "no-timeout", no_timeout } };

	CHECK((channel = rdma_create_event_channel()));
	return run_case(argc, argv, cases, COUNT(cases));
}
