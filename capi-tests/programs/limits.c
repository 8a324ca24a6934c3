/* Hosts under a batch system's limits. Each case runs with stock too, and first makes routes to 20 peers. */
#include "common.h"

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define MB (1L << 20)

static void make_routes(void)
{
	struct rdma_addrinfo *info;

	for (int node = 4; node < 24; node++)
		CHECK(dlid_of_node(node, 1));
	CHECK(!rdma_getaddrinfo("198.18.0.5", "1", NULL, &info));
}

static void touch(volatile char *memory, long size)
{
	for (long at = 0; at < size; at += 1024)
		memory[at] = 1;
}

static long size_wanted(void)
{
	return atol(getenv("MB")) * MB;
}

static void locked(void)
{
	CHECK(!mlockall(MCL_CURRENT | MCL_FUTURE));
	make_routes();
	printf("resident=%ld mapped=%ld\n", status_field("VmRSS:"), status_field("VmSize:"));
}

static void locked_without_rdma(void)
{
	CHECK(!mlockall(MCL_CURRENT | MCL_FUTURE));
	printf("resident=%ld\n", status_field("VmRSS:"));
}

static void allocates(void)
{
	char *memory;

	make_routes();
	CHECK((memory = malloc(size_wanted())));
	touch(memory, size_wanted());
}

/* As an MPI's shared-memory transport does. A full file system raises SIGBUS. */
static void use_segment(void)
{
	int file = open("/dev/shm", O_TMPFILE | O_RDWR, 0600);
	char *memory;

	CHECK(!ftruncate(file, size_wanted()));
	CHECK((memory = mmap(NULL, size_wanted(), PROT_WRITE, MAP_SHARED, file, 0)) != MAP_FAILED);
	touch(memory, size_wanted());
	CHECK(!munmap(memory, size_wanted()) && !close(file));
}

static void one_segment(void)
{
	make_routes();
	use_segment();
}

static void segments(void)
{
	fputs("started\n", stderr);
	for (;; usleep(1000))
		use_segment();
}

static struct rdma_cm_id *ids[3];
static atomic_bool is_polling;

static void *ask_for_two(void *unused)
{
	EVENTUALLY(is_polling);
	CHECK(!rdma_resolve_route(ids[1], 5000) && !rdma_resolve_route(ids[2], 5000));
	return unused;
}

/* The first caller has a real-time class and one CPU, and then never gives that up. */
static void real_time(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *event;
	pthread_t ordinary;
	cpu_set_t one;
	int events = 0;

	for (size_t i = 0; i < COUNT(ids); i++)
		ids[i] = id_to_node(channel, i ? 9 : 8, 1);
	CHECK(!pthread_create(&ordinary, NULL, ask_for_two, NULL));
	CPU_ZERO(&one);
	CPU_SET(0, &one);
	CHECK(!sched_setaffinity(0, sizeof(one), &one) && !sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 10 }));
	CHECK(!route(ids[0], 5000) && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	is_polling = true;
	for (double give_up = now_ms() + 20000; events < 2; events += !rdma_get_cm_event(channel, &event))
		CHECK(now_ms() < give_up);
	CHECK(ids[1]->route.num_paths && ids[2]->route.num_paths);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "routes", make_routes }, { "locked", locked },
		{ "locked-without-rdma", locked_without_rdma }, { "allocates", allocates }, { "one-segment", one_segment },
		{ "segments", segments }, { "real-time", real_time } };

	return run_case(argc, argv, cases, COUNT(cases));
}
