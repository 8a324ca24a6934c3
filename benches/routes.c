/*
 * routes CASE: microseconds from an asynchronous rdma_resolve_route to its event, in the lab.
 *
 * The emulated CPU's speed drifts, so the contenders take turns of 25 routes within one process:
 * ours is opened from LIBRARY, not preloaded. STOCK names the other, by default "stock".
 *
 *   warm     the median for a peer that has been resolved before; the floor sets a path that it has
 *   roce     the same over RoCE
 *   cold     the mean over 1,000 new peers, with all of the library's set-up
 *   probed   the median for peers that are in the table, and were last seen over a second ago
 *   address  the mean for rdma_resolve_addr and its event, over 1,000 known neighbours; roce-address is for one over RoCE
 *   first    from exec to exit, for a process with one route that is its user's first
 *   memory   private kilobytes after resolving 1,000 peers by both calls; preload ours for this one
 */
#include "../capi-tests/programs/common.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>

#define SAMPLES 1000
#define TURN 25

struct contender {
	const char *name;
	typeof(&rdma_create_id) create_id;
	typeof(&rdma_resolve_addr) resolve_addr;
	typeof(&rdma_resolve_route) resolve_route;
	typeof(&rdma_get_cm_event) get_event;
	typeof(&rdma_destroy_id) destroy_id;
	double samples[SAMPLES];
};

enum { STOCK, OURS, FLOOR };

static struct contender contenders[] = {
	[STOCK] = { "stock", rdma_create_id, rdma_resolve_addr, rdma_resolve_route, rdma_get_cm_event, rdma_destroy_id, { 0 } },
	[OURS] = { .name = "ours" },
	[FLOOR] = { "floor", rdma_create_id, rdma_resolve_addr, set_known_path, rdma_get_cm_event, rdma_destroy_id, { 0 } },
};

static bool times_addresses;

/* Returns the microseconds since `began`. */
static double await(const struct contender *who, struct rdma_event_channel *channel, enum rdma_cm_event_type type, double began)
{
	struct rdma_cm_event *event;
	double took;

	CHECK(!who->get_event(channel, &event));
	took = now_ms() - began;
	CHECK(event->event == type && !rdma_ack_cm_event(event));
	return 1000 * took;
}

static double time_route(const struct contender *who, struct rdma_event_channel *channel, struct sockaddr_storage peer)
{
	struct rdma_cm_id *id;
	double began, took;

	CHECK(!who->create_id(channel, &id, NULL, RDMA_PS_TCP));
	began = now_ms();
	CHECK(!who->resolve_addr(id, NULL, (void *)&peer, 2000));
	took = await(who, channel, RDMA_CM_EVENT_ADDR_RESOLVED, began);
	if (!times_addresses) {
		began = now_ms();
		CHECK(!who->resolve_route(id, 20000));
		took = await(who, channel, RDMA_CM_EVENT_ROUTE_RESOLVED, began);
	}
	CHECK(!who->destroy_id(id));
	return took;
}

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *samples)
{
	qsort(samples, SAMPLES, sizeof(*samples), by_value);
	return samples[SAMPLES / 2];
}

static double mean(double *samples)
{
	double sum = 0;

	for (int i = 0; i < SAMPLES; i++)
		sum += samples[i];
	return sum / SAMPLES;
}

static void race(int last, struct sockaddr_storage (*peer)(int sample), double (*summary)(double *samples))
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	void *library = dlopen(getenv("LIBRARY"), RTLD_NOW);

	CHECK(channel && library);
	contenders[STOCK].name = getenv("STOCK") ?: "stock";
	contenders[OURS].create_id = dlsym(library, "rdma_create_id");
	contenders[OURS].resolve_addr = dlsym(library, "rdma_resolve_addr");
	contenders[OURS].resolve_route = dlsym(library, "rdma_resolve_route");
	contenders[OURS].get_event = dlsym(library, "rdma_get_cm_event");
	contenders[OURS].destroy_id = dlsym(library, "rdma_destroy_id");
	for (int first = 0; first < SAMPLES; first += TURN)
		for (int who = 0; who <= last; who++)
			for (int i = first; i < first + TURN; i++)
				contenders[who].samples[i] = time_route(&contenders[who], channel, peer(i));
	for (int who = 0; summary && who <= last; who++)
		printf("%s %.2f\n", contenders[who].name, summary(contenders[who].samples));
}

static struct sockaddr_storage one_peer(int sample)
{
	(void)sample;
	return node_address(5, 1);
}

static struct sockaddr_storage new_peer(int sample)
{
	return node_address(4 + sample, 1);
}

static struct sockaddr_storage roce_peer(int sample)
{
	struct sockaddr_storage peer = one_peer(sample);

	inet_aton("10.9.0.1", &((struct sockaddr_in *)&peer)->sin_addr);
	return peer;
}

static void warm(void)
{
	race(FLOOR, one_peer, median);
}

static void roce(void)
{
	race(OURS, roce_peer, median);
}

static void cold(void)
{
	race(OURS, new_peer, mean);
}

static void probed(void)
{
	race(OURS, new_peer, NULL);
	usleep(1100000);
	race(OURS, new_peer, median);
}

static void address(void)
{
	times_addresses = true;
	race(OURS, new_peer, mean);
}

static void roce_address(void)
{
	times_addresses = true;
	race(OURS, roce_peer, mean);
}

static void one_route(void)
{
	CHECK(dlid_of_node(5, 1));
}

static double time_process(const char *preload)
{
	char *arguments[] = { "/proc/self/exe", "one-route", NULL }, *variable;
	double began;
	int status;
	pid_t child;

	CHECK(asprintf(&variable, "LD_PRELOAD=%s", preload) > 0 && !system("rm -rf /dev/shm/rdmaresolve-1000"));
	began = now_ms();
	CHECK(!posix_spawn(&child, arguments[0], NULL, NULL, arguments, (char *[]){ variable, NULL }));
	CHECK(waitpid(child, &status, 0) == child && !status);
	free(variable);
	return now_ms() - began;
}

static void first(void)
{
	for (int run = 0; run < 5; run++) {
		printf("stock %.2f\n", time_process(""));
		printf("ours %.2f\n", time_process(getenv("LIBRARY")));
	}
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
	static const struct test_case cases[] = { { "warm", warm }, { "roce", roce }, { "cold", cold }, { "probed", probed },
		{ "address", address }, { "roce-address", roce_address }, { "first", first }, { "one-route", one_route }, { "memory", memory } };

	return run_case(argc, argv, cases, COUNT(cases));
}
