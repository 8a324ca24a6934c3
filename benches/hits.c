/*
 * hits LIBRARY: times rdma_getaddrinfo and rdma_freeaddrinfo natively, through the C ABI.
 *
 * Stock, ours and the floor take turns within each round. Each line of output is "ROW CONTENDER VALUE"
 * for one round. Without LIBRARY it times stock alone, for a run in which no ibacm can be seen.
 * `benches/native` supplies the surroundings.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <infiniband/ib.h>
#include <infiniband/sa.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdmaresolve.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PEERS 10000
#define SLICE_NS 10e6

/* ---- All that the libraries need of a device: a list with one entry, and a context with no events. */

static struct ibv_device device = { .node_type = IBV_NODE_CA, .name = "bench0" };

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = calloc(2, sizeof(*list));

	list[0] = &device;
	if (count)
		*count = 1;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
__be64 ibv_get_device_guid(struct ibv_device *unused) { return !!unused; }
int ibv_get_device_index(struct ibv_device *unused) { return !unused; }

int ibv_close_device(struct ibv_context *unused) { return !unused; }
int(ibv_query_port)(struct ibv_context *unused, uint8_t port, struct _compat_ibv_port_attr *attributes) { return unused || port || attributes; }

struct ibv_context *ibv_open_device(struct ibv_device *opened)
{
	struct ibv_context *context = calloc(1, sizeof(*context));
	int ends[2];

	assert(!pipe(ends));
	*context = (struct ibv_context){ .device = opened, .async_fd = ends[0], .cmd_fd = ends[1] };
	return context;
}

/* ---- The contenders */

struct call {
	char node[16];
	struct sockaddr_in address;
};

struct contender {
	const char *name;
	typeof(&rdma_getaddrinfo) resolve;
	typeof(&rdma_freeaddrinfo) release;
	bool gives_route;
};

enum form { BY_NAME, BY_ADDRESS, BY_HINTS, BY_LONG_NAME, BY_IPV6, BY_GID, WITH_SOURCE, FORMS };
static const char *const rows[] = { "name", "address", "hints", "long", "ipv6", "gid", "source" };

/* The floor: the blocks of our result, allocated, filled and freed. */
static struct rdma_addrinfo *models[FORMS];

static void *copy(const void *bytes, size_t size)
{
	return memcpy(malloc(size), bytes, size);
}

static inline int copy_model(enum form form, size_t address_size, struct rdma_addrinfo **result)
{
	struct rdma_addrinfo *model = models[form], *info = copy(model, sizeof(*info));

	info->ai_dst_addr = copy(model->ai_dst_addr, address_size);
	if (form != BY_GID) {
		info->ai_src_addr = copy(model->ai_src_addr, address_size);
		info->ai_route = copy(model->ai_route, sizeof(struct ibv_path_data));
	}
	*result = info;
	return 0;
}

#define FLOOR(name, form, address) \
	static __attribute__((noipa)) int name(const char *node, const char *service, const struct rdma_addrinfo *hints, \
					       struct rdma_addrinfo **result) \
	{ \
		return (void)node, (void)service, (void)hints, copy_model(form, sizeof(address), result); \
	}
FLOOR(floor_resolve, BY_ADDRESS, struct sockaddr_in)
FLOOR(floor_resolve_ipv6, BY_IPV6, struct sockaddr_in6)
FLOOR(floor_resolve_gid, BY_GID, struct sockaddr_ib)

static __attribute__((noipa)) void floor_release(struct rdma_addrinfo *info)
{
	free(info->ai_route);
	free(info->ai_src_addr);
	free(info->ai_dst_addr);
	free(info);
}

static struct contender ours = { .name = "ours", .gives_route = true }, stock;
static const struct contender floor_of_all = { "floor", floor_resolve, floor_release, true },
			      floor_of_ipv6 = { "floor", floor_resolve_ipv6, floor_release, true },
			      floor_of_gid = { "floor", floor_resolve_gid, floor_release, true };
static typeof(&rdmaresolve_get_counters) get_counters;

/* ---- Timing */

static struct call peers[PEERS];

static double now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

static void pin(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	assert(!sched_setaffinity(0, sizeof(set), &set));
}

static inline struct rdma_addrinfo *resolve(const struct contender *who, enum form form, struct call *peer)
{
	static const char *const nodes[] = { [BY_NAME] = "node1023", [BY_LONG_NAME] = "node1023.hsn.cluster.of.a.site.example.org",
		[BY_IPV6] = "fd00::400", [BY_GID] = "fe80::2:c903:0:400", [WITH_SOURCE] = "node1023" };
	static struct sockaddr_in source = { .sin_family = AF_INET, .sin_addr = { 0x010012c6 } };
	static const struct rdma_addrinfo plain = { .ai_port_space = RDMA_PS_TCP },
		by_gid = { .ai_flags = RAI_FAMILY | RAI_NUMERICHOST, .ai_family = AF_IB, .ai_port_space = RDMA_PS_TCP },
		from_source = { .ai_port_space = RDMA_PS_TCP, .ai_src_len = sizeof(source), .ai_src_addr = (void *)&source };
	struct rdma_addrinfo *info;

	if (form == BY_HINTS) {
		struct rdma_addrinfo hints = plain;

		hints.ai_dst_addr = (void *)&peer->address;
		hints.ai_dst_len = sizeof(peer->address);
		assert(!who->resolve(NULL, NULL, &hints, &info));
	} else {
		assert(!who->resolve(nodes[form] ?: peer->node, "7471", form == BY_GID ? &by_gid : form == WITH_SOURCE ? &from_source : &plain,
				     &info));
	}
	return info;
}

/* Returns whether the result had a route. Only the kernel can give a GID one, and there is none here. */
static inline bool call(const struct contender *who, enum form form, struct call *peer)
{
	struct rdma_addrinfo *info = resolve(who, form, peer);
	bool routed = info->ai_route_len || form == BY_GID;

	who->release(info);
	return routed;
}

/* Refills what has expired, so that a slice times hits. The floor has nothing to fill. */
static void warm(const struct contender *who, enum form form, int count)
{
	for (int peer = 0; peer < count; peer++)
		for (int tries = 0; call(who, form, &peers[peer]) != who->gives_route; usleep(1000))
			assert(++tries < 5000);
}

static unsigned long misses(void)
{
	struct rdmaresolve_counters now = { 0 };

	assert(!get_counters || !get_counters(&now, sizeof(now)));
	return now.addrinfo_misses;
}

/* Nanoseconds for each call, over the first `count` peers in turn. */
static double time_slice(const struct contender *who, enum form form, int count)
{
	int batch = who == &stock ? 20 : 2000, peer = 0;
	double began = now_ns(), ended;
	long calls = 0;

	for (; (ended = now_ns()) < began + SLICE_NS; calls += batch)
		for (int i = 0; i < batch; i++) {
			assert(call(who, form, &peers[peer]) == who->gives_route);
			peer = peer + 1 == count ? 0 : peer + 1;
		}
	return (ended - began) / calls;
}

/* A slice in which an entry reached its ttl timed a lookup, not hits, and is taken again. */
static double time_hits(const struct contender *who, enum form form, int count)
{
	for (;;) {
		unsigned long before;
		double each;

		warm(who, form, count);
		before = misses();
		each = time_slice(who, form, count);
		if (misses() == before)
			return each;
	}
}

/* ---- A second thread or process, on the other CPU */

static struct {
	const struct contender *who;
	atomic_bool ready, stop;
	bool writes;
} *companion;

static void *accompany(void *unused)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	struct rdma_addrinfo passive = { .ai_flags = RAI_PASSIVE, .ai_src_addr = (void *)&address, .ai_src_len = sizeof(address) }, *info;
	static unsigned novelty;

	pin(1);
	warm(companion->who, BY_ADDRESS, 1);
	companion->ready = true;
	while (!companion->stop) {
		if (!companion->writes) {
			call(companion->who, BY_ADDRESS, &peers[0]);
			continue;
		}
		/* A request that was never seen, and needs no lookup, is the fastest way to write an entry. */
		address.sin_addr.s_addr = ++novelty;
		assert(!ours.resolve(NULL, NULL, &passive, &info));
		ours.release(info);
	}
	return unused;
}

static double time_accompanied(const struct contender *who, bool by_process, bool writes)
{
	pthread_t thread;
	pid_t child = 0;
	double each;

	warm(who, BY_ADDRESS, 1);
	*companion = (typeof(*companion)){ .who = who, .writes = writes };
	if (!by_process)
		assert(!pthread_create(&thread, NULL, accompany, NULL));
	else if (!(child = fork()))
		_exit(!!accompany(NULL));
	while (!companion->ready)
		usleep(200);
	each = time_slice(who, BY_ADDRESS, 1);
	companion->stop = true;
	assert(by_process ? waitpid(child, NULL, 0) == child : !pthread_join(thread, NULL));
	return each;
}

static int by_value(const void *a, const void *b)
{
	return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Each sample includes one reading of the clock. */
static double percentile_999(const struct contender *who)
{
	static float samples[200000];
	size_t count = sizeof(samples) / sizeof(*samples);

	warm(who, BY_ADDRESS, 1);
	for (size_t i = 0; i < count; i++) {
		double began = now_ns();

		call(who, BY_ADDRESS, &peers[0]);
		samples[i] = now_ns() - began;
	}
	qsort(samples, count, sizeof(*samples), by_value);
	return samples[count - count / 1000];
}

static void report(const char *row, const struct contender *who, double value)
{
	printf("%s %s %.3f\n", row, who->name, value);
	fflush(stdout);
}

static void one_round(void)
{
	const struct contender *all[] = { &floor_of_all, &ours, &stock };

	for (int turn = 0; turn < 15; turn++)
		for (int n = ours.resolve ? 0 : 2; n < 3; n++)
			report(rows[turn % 3], all[n], time_hits(all[n], turn % 3, 1));
	if (!ours.resolve)
		return;
	for (int turn = 0; turn < 5; turn++)
		for (enum form form = BY_LONG_NAME; form < FORMS; form++) {
			const struct contender *least = form == BY_IPV6 ? &floor_of_ipv6 : form == BY_GID ? &floor_of_gid : &floor_of_all;

			report(rows[form], least, time_hits(least, form, 1));
			report(rows[form], &ours, time_hits(&ours, form, 1));
		}
	for (int n = 0; n < 3; n++) {
		report("threads", all[n], time_hits(all[n], BY_ADDRESS, 1) / time_accompanied(all[n], false, false));
		/* A forked child would share stock's one connection to ibacm. */
		if (all[n] != &stock)
			report("processes", all[n], time_hits(all[n], BY_ADDRESS, 1) / time_accompanied(all[n], true, false));
	}
	printf("writer alone %.3f\n", time_hits(&ours, BY_ADDRESS, 1));
	report("writer", &ours, time_accompanied(&ours, false, true));
	report("spread", &ours, time_hits(&ours, BY_ADDRESS, PEERS));
	printf("spread alone %.3f\n", time_hits(&ours, BY_ADDRESS, 1));
	report("tail", &floor_of_all, percentile_999(&floor_of_all));
	report("tail", &ours, percentile_999(&ours));
}

static void *idle(void *unused)
{
	return unused;
}

int main(int argc, char **argv)
{
	void *librdmacm = dlopen("librdmacm.so.1", RTLD_NOW), *library = argc > 1 ? dlopen(argv[1], RTLD_NOW) : NULL;
	pthread_t thread;

	assert(librdmacm && (argc == 1 || library));
	stock = (struct contender){ library ? "ibacm" : "stock", dlsym(librdmacm, "rdma_getaddrinfo"),
		dlsym(librdmacm, "rdma_freeaddrinfo"), library };
	companion = mmap(NULL, sizeof(*companion), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (int peer = 0; peer < PEERS; peer++) {
		peers[peer].address = (struct sockaddr_in){ AF_INET, htons(7471), { htonl(0xc6120002 + peer) }, { 0 } };
		inet_ntop(AF_INET, &peers[peer].address.sin_addr, peers[peer].node, sizeof(peers[peer].node));
	}
	/* The C library skips some locking until a process has had a second thread. Ours has one. */
	assert(!pthread_create(&thread, NULL, idle, NULL) && !pthread_join(thread, NULL));
	pin(0);

	if (library) {
		ours.resolve = dlsym(library, "rdma_getaddrinfo");
		ours.release = dlsym(library, "rdma_freeaddrinfo");
		get_counters = dlsym(library, "rdmaresolve_get_counters");
		for (enum form form = 0; form < FORMS; form++) {
			warm(&ours, form, 1);
			models[form] = resolve(&ours, form, peers);
		}
	}
	for (int round = atoi(getenv("ROUNDS") ?: "5"); round--;)
		one_round();
	return 0;
}
