/*
 * soak TRUTH: resolves from several threads until TRUTH disappears, and checks every path.
 *
 * TRUTH has a line "MILLISECONDS LID..." for each time that the scenario began to move LIDs, with
 * those of nodes 4 and up, and a line "MILLISECONDS" for each time that the SA had the new ones.
 * Times are on CLOCK_MONOTONIC. An older LID is wrong once a second has passed since then.
 */
#include "common.h"

#include <stdatomic.h>

#define FIRST_PEER 4
#define PEERS 12
#define BOUND_MS 1000

static const char *truth;
static atomic_long checked;
static atomic_bool stopping;

static void check_lid(int peer, int lid, double asked)
{
	FILE *file = fopen(truth, "r");
	bool allowed = false, newest_matches = false;
	char line[256];

	if (!file) {
		stopping = true;
		return;
	}
	while (fgets(line, sizeof(line), file)) {
		char *rest;
		double time = strtod(line, &rest);

		if (*rest == '\n') {
			allowed = time + BOUND_MS < asked ? newest_matches : allowed;
			continue;
		}
		for (int n = 0; n <= peer; n++)
			newest_matches = strtol(rest, &rest, 10) == lid;
		allowed |= newest_matches;
	}
	fclose(file);
	if (!allowed)
		printf("node %d had LID %d at %.0f\n", FIRST_PEER + peer, lid, asked);
	CHECK(allowed);
	checked++;
}

/* Failures are expected while the SM is away. */
static void *resolve(void *seed_value)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	unsigned seed = (size_t)seed_value;

	while (!stopping) {
		int peer = rand_r(&seed) % PEERS;
		struct sockaddr_storage address = node_address(FIRST_PEER + peer, 1 + rand_r(&seed) % 4);
		struct rdma_addrinfo hints = { .ai_dst_addr = (void *)&address, .ai_dst_len = 16 }, *info;
		struct rdma_cm_id *id = addressed_id(rand_r(&seed) % 2 ? channel : NULL, NULL, &address, RDMA_PS_TCP);
		double asked = now_ms();

		if (id && !route(id, 1000))
			check_lid(peer, be16toh(id->route.path_rec->dlid), asked);
		if (id)
			rdma_destroy_id(id);
		asked = now_ms();
		CHECK(!rdma_getaddrinfo(NULL, NULL, &hints, &info));
		if (info->ai_route_len)
			check_lid(peer, be16toh(((struct ibv_path_data *)info->ai_route)->path.dlid), asked);
		rdma_freeaddrinfo(info);
		usleep(10000);
	}
	rdma_destroy_event_channel(channel);
	return NULL;
}

struct usage {
	int descriptors;
	long memory;
};

static struct usage sample(void)
{
	return (struct usage){ open_descriptors(), status_field("RssAnon:") };
}

int main(int argc, char **argv)
{
	pthread_t workers[3];
	struct usage first, last;

	if (argc != 2) {
		printf("%.0f\n", now_ms());
		return 0;
	}
	truth = argv[1];
	for (size_t i = 0; i < COUNT(workers); i++)
		CHECK(!pthread_create(&workers[i], NULL, resolve, (void *)(i + getpid())));
	EVENTUALLY(checked > 100);
	first = last = sample();
	for (struct usage now = first; !stopping; now = sample()) {
		last = now;
		sleep(1);
	}
	for (size_t i = 0; i < COUNT(workers); i++)
		pthread_join(workers[i], NULL);

	printf("%ld paths, %lu invalidations, descriptors %d -> %d, memory %ld -> %ld kB\n", checked, counters().invalidations,
	       first.descriptors, last.descriptors, first.memory, last.memory);
	CHECK(counters().route_hits > 500 && counters().invalidations > 1);
	/* At any moment each worker may have a synchronous id, a file and a sysfs entry open. */
	CHECK(last.descriptors <= first.descriptors + 3 * (int)COUNT(workers) && last.memory < first.memory + 400);
	return 0;
}
