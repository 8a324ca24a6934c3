/* Hosts that pull things from under a library: descriptors, credentials, namespaces and memory. */
#include "common.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/rsocket.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

static void expect_route_to(int node)
{
	char name[32], gid[64];
	struct rdma_addrinfo *info;

	snprintf(name, sizeof(name), "198.18.0.%d", node + 1);
	snprintf(gid, sizeof(gid), "dgid=fe80::2:c903:0:%x ", node + 1);
	info = info_with_route(name, "1", NULL);
	CHECK(strstr(describe_info(info).text, gid));
	rdma_freeaddrinfo(info);
}

static void expect_one_query_for_many_ids(int node)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	unsigned long before = counters().sa_queries;
	struct rdma_cm_id *ids[10];
	struct rdma_cm_event event;

	for (size_t i = 0; i < COUNT(ids); i++)
		ids[i] = id_to_node(channel, node, 2);
	for (size_t i = 0; i < COUNT(ids); i++)
		CHECK(!rdma_resolve_route(ids[i], 10000));
	for (size_t i = 0; i < COUNT(ids); i++)
		CHECK(next_event(channel, 10000, &event) == RDMA_CM_EVENT_ROUTE_RESOLVED);
	CHECK(counters().sa_queries - before <= 2);
}

/* Every number that we had now stands for something with data in it, which must stay as it is. */
static void reuse_descriptors(void)
{
	int fds[16];

	for (int round = 0; round < 2; round++) {
		unsigned long invalidations;
		uint64_t value = 7;

		expect_route_to(5 + 2 * round);
		invalidations = counters().invalidations;
		closefrom(3);
		for (size_t i = 0; i < COUNT(fds); i++) {
			fds[i] = round ? memfd_create("host", 0) : eventfd(0, EFD_NONBLOCK);
			CHECK(write(fds[i], &value, sizeof(value)) == sizeof(value));
			lseek(fds[i], 0, SEEK_SET);
		}
		EVENTUALLY(counters().invalidations > invalidations);
		expect_route_to(6 + 2 * round);
		for (size_t i = 0; i < COUNT(fds); i++)
			CHECK(read(fds[i], &value, sizeof(value)) == sizeof(value) && value == 7 && read(fds[i], &value, sizeof(value)) <= 0);
	}
}

/* Run with the log on. */
static void broken_stderr(void)
{
	int ends[2];

	CHECK(!pipe(ends) && dup2(ends[1], STDERR_FILENO) >= 0 && !close(ends[0]));
	expect_route_to(5);
	close(STDERR_FILENO);
	expect_route_to(6);
	CHECK(dlid_of_node(7, 1) == dlid_of_node(7, 1));
}

static bool maps(const char *part_of_name)
{
	FILE *list = fopen("/proc/self/maps", "r");
	bool found = false;
	char line[512];

	CHECK(list);
	while (fgets(line, sizeof(line), list))
		found |= !!strstr(line, part_of_name);
	fclose(list);
	return found;
}

static bool maps_roots_table(void)
{
	return maps("/rdmaresolve-0/");
}

static void drop_privileges(void)
{
	struct stat table;
	int status;

	expect_route_to(5);
	CHECK(maps_roots_table());
	if (!fork())
		_exit(maps_roots_table());
	CHECK(wait(&status) > 0 && status == 0);
	CHECK(!setgid(1000) && !setuid(1000));
	EVENTUALLY(!maps_roots_table());
	expect_route_to(6);
	expect_one_query_for_many_ids(7);
	CHECK(!stat("/dev/shm/rdmaresolve-1000", &table) && table.st_uid == 1000);
}

/* Both calls fail in a process with two threads. */
static void new_namespaces(void)
{
	int mounts = open("/proc/self/ns/mnt", O_RDONLY);

	expect_route_to(5);
	CHECK(threads() == 2 && !setns(mounts, CLONE_NEWNS));
	expect_route_to(6);
	CHECK(threads() == 2 && !unshare(CLONE_NEWUSER));
}

/* A checkpoint fails on a process that holds a device. */
static void only_looks_up(void)
{
	int descriptors = open_descriptors();

	for (int round = 0; round < 2; round++) {
		expect_route_to(5);
		EVENTUALLY(threads() == 1);
		CHECK(open_descriptors() == descriptors && !maps("/dev/"));
	}
	((void (*)(void))dlsym(RTLD_DEFAULT, "rdmaresolve_flush"))();
	CHECK(open_descriptors() == descriptors && !maps("/dev/"));
	expect_route_to(5);
	CHECK(!unshare(CLONE_NEWUSER) && open_descriptors() == descriptors && !maps("/dev/"));
}

/* For a limit of one verbs context, which we have taken by then. */
static void looks_up_first(void)
{
	pid_t child;

	expect_route_to(5);
	/* It must not keep the context alive. */
	CHECK((child = fork()) >= 0);
	if (!child)
		_exit(raise(SIGSTOP));
	CHECK(waitpid(child, NULL, WUNTRACED) == child);
	if (getenv("BY_RSOCKET")) {
		struct sockaddr_storage server = node_address(1, 1);

		CHECK(rconnect(rsocket(AF_INET, SOCK_STREAM, 0), (void *)&server, sizeof(struct sockaddr_in)) && errno == ECONNREFUSED);
	} else {
		CHECK(rdma_get_devices(NULL)[0]);
	}
	expect_route_to(6);
	CHECK(!kill(child, SIGKILL));
}

static void no_descriptors_left(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id = id_to_node(channel, 5, 1);
	struct rdma_addrinfo *info;

	CHECK(counters().route_misses == 0 && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, 0 }));
	CHECK(!route(id, 5000) && !rdma_getaddrinfo("198.18.0.7", "1", &(struct rdma_addrinfo){ 0 }, &info));
}

/* The program's own malloc, which can be told to fail on one thread. */
extern void *__libc_malloc(size_t size);
static __thread int mallocs_left = -1;

void *malloc(size_t size)
{
	if (mallocs_left == 0)
		return errno = ENOMEM, NULL;
	mallocs_left -= mallocs_left > 0;
	return __libc_malloc(size);
}

static void out_of_memory(void)
{
	struct rdma_addrinfo untouched, *info = &untouched;
	struct rdma_cm_id *id = id_to_node(rdma_create_event_channel(), 9, 1);
	struct rdma_cm_event event;

	for (int call = 0; call < 3; call++)
		expect_route_to(5);
	for (int allowed = 0; allowed < 3; allowed++) {
		mallocs_left = allowed;
		CHECK(rdma_getaddrinfo("198.18.0.6", "1", NULL, &info) == -1 && errno == ENOMEM && info == &untouched);
	}
	mallocs_left = 0;
	CHECK(!rdma_resolve_route(id, 5000));
	mallocs_left = -1;
	CHECK(next_event(id->channel, 10000, &event) == RDMA_CM_EVENT_ROUTE_RESOLVED && dlid_of_node(10, 1));
}

/* The SA is silent. No more can be mapped while thousands of ids wait, and then all fail at once. */
static void out_of_address_space(void)
{
	enum { IDS = 3000 };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	static struct rdma_cm_id *ids[IDS];
	struct rdma_cm_event event;

	for (int i = 0; i < IDS; i++)
		CHECK((ids[i] = id_to_node(channel, 5, i % 2 ? i : 1)));
	for (int i = 0; i < IDS; i++)
		CHECK(!rdma_resolve_route(ids[i], 2000));
	CHECK(counters().route_misses == IDS && !setrlimit(RLIMIT_AS, &(struct rlimit){ 0, 0 }));
	for (int i = 0; i < IDS; i++)
		CHECK(next_event(channel, 20000, &event) == RDMA_CM_EVENT_ROUTE_ERROR);
}

/* Not preloaded: LIBRARY names the file. */
static void unload(void)
{
	void *library = dlopen(getenv("LIBRARY"), RTLD_NOW);
	typeof(&rdma_getaddrinfo) resolve = dlsym(library, "rdma_getaddrinfo");
	struct rdma_addrinfo *info;

	CHECK(library && !resolve("server", "1", NULL, &info) && threads() == 2 && !dlclose(library));
	if (!fork())
		_exit(0);
	EVENTUALLY(threads() == 1);
}

/* PLUGIN's constructor resolves while the dynamic loader's lock is held. */
static void from_constructor(void)
{
	CHECK(dlopen(getenv("PLUGIN"), RTLD_NOW) && counters().coalesced == 1);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "reuse-descriptors", reuse_descriptors }, { "broken-stderr", broken_stderr },
		{ "drop-privileges", drop_privileges }, { "new-namespaces", new_namespaces },
		{ "no-descriptors-left", no_descriptors_left }, { "out-of-memory", out_of_memory },
		{ "out-of-address-space", out_of_address_space }, { "unload", unload },
		{ "only-looks-up", only_looks_up }, { "looks-up-first", looks_up_first },
		{ "from-constructor", from_constructor } };

	return run_case(argc, argv, cases, COUNT(cases));
}
