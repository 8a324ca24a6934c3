/* Forks, threads, cancellation, signals and exit. */
#include "common.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>
#include <sys/wait.h>

static atomic_bool stopping;
static atomic_int next_port = 10000;

/* New ports keep the helper and the tables busy, and old ones keep hits going. */
static void *resolve_names(void *unused)
{
	while (!stopping) {
		struct rdma_addrinfo *info;
		char port[16];

		snprintf(port, sizeof(port), "%d", next_port++ / 8);
		CHECK(!rdma_getaddrinfo("198.18.0.7", port, &(struct rdma_addrinfo){ 0 }, &info));
		CHECK(!info->ai_route_len || strstr(describe_info(info).text, "dgid=fe80::2:c903:0:7 "));
		rdma_freeaddrinfo(info);
		usleep(500);
		pthread_testcancel();
	}
	return unused;
}

static void connect_to_node(int node)
{
	struct rdma_cm_id *id = id_to_node(NULL, node, LISTENER_PORT);

	CHECK(!route(id, 10000) && !connect_id(id));
	rdma_destroy_id(id);
}

/* The child connects to a peer that is cached, then to one that is not, and resolves a name. */
static void fork_a_client(void)
{
	pid_t child = fork();
	int status;

	if (!child) {
		struct sockaddr_storage address = node_address(3, LISTENER_PORT);
		struct rdma_addrinfo hints = { .ai_dst_addr = (void *)&address, .ai_dst_len = 16 };
		struct rdma_cm_id *id = id_to_node(NULL, 3, LISTENER_PORT);
		uint8_t tos = 1 + getpid() % 255;

		alarm(30);
		connect_to_node(1);
		CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1) && !route(id, 10000) && !connect_id(id));
		info_with_route(NULL, NULL, &hints);
		CHECK(counters().route_hits + counters().route_misses == 2);
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void fork_beside_threads(void)
{
	pthread_t workers[2];

	connect_to_node(1);
	for (size_t i = 0; i < COUNT(workers); i++)
		CHECK(!pthread_create(&workers[i], NULL, resolve_names, NULL));
	for (int n = 0; n < 200; n++)
		fork_a_client();
	stopping = true;
	for (size_t i = 0; i < COUNT(workers); i++)
		pthread_join(workers[i], NULL);
}

/* Each round forks while a brand-new helper opens its devices. */
static void fork_after_first_call(void)
{
	for (int round = 0; round < 30; round++) {
		struct rdma_addrinfo *info;
		pid_t parent = fork();
		int status;

		if (!parent) {
			CHECK(!rdma_getaddrinfo("198.18.0.8", "1", &(struct rdma_addrinfo){ .ai_flags = RAI_NOROUTE }, &info));
			usleep(round * 300);
			fork_a_client();
			_exit(0);
		}
		CHECK(waitpid(parent, &status, 0) == parent && status == 0);
	}
}

static void main_exits(void)
{
	rdma_freeaddrinfo(info_with_route("server", "1", NULL));
	CHECK(threads() == 2);
	pthread_exit(NULL);
}

static void exit_with_lookups(void)
{
	for (int n = 1; n < 50; n++) {
		struct rdma_addrinfo *info;
		char address[32];

		snprintf(address, sizeof(address), "198.18.0.%d", n);
		CHECK(!rdma_getaddrinfo(address, "1", &(struct rdma_addrinfo){ .ai_flags = RAI_NOROUTE }, &info));
		rdma_freeaddrinfo(info);
	}
	CHECK(threads() == 2);
}

static void *wait_for_event(void *channel)
{
	struct rdma_cm_event *event;

	rdma_get_cm_event(channel, &event);
	return NULL;
}

/* The cancellation is already pending, so it acts at the first point that the call passes. */
static void *resolve_cancelled(void *host)
{
	struct rdma_addrinfo *info;

	pthread_cancel(pthread_self());
	if (!rdma_getaddrinfo(host, "1", NULL, &info))
		rdma_freeaddrinfo(info);
	pthread_testcancel();
	return NULL;
}

static void *route_cancelled(void *id)
{
	pthread_cancel(pthread_self());
	rdma_resolve_route(id, 2000);
	pthread_testcancel();
	return NULL;
}

static void cancel_after(void *(*body)(void *), void *argument, int microseconds)
{
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, body, argument));
	usleep(microseconds);
	pthread_cancel(thread);
	CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

static void cancel(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();

	cancel_after(resolve_cancelled, "198.19.1.1", 0);
	for (int round = 0; round < 20; round++) {
		cancel_after(wait_for_event, channel, 500 * round);
		cancel_after(resolve_names, NULL, 500 * round);
		cancel_after(resolve_cancelled, "node9", 0);
		cancel_after(route_cancelled, id_to_node(NULL, 6, 100 + round), 0);
	}
	rdma_freeaddrinfo(info_with_route("node11", "1", NULL));
	connect_to_node(1);
}

static pid_t main_thread;

static void expect_main_thread(int signal)
{
	if (gettid() != main_thread)
		_exit(signal);
}

static void signals(void)
{
	struct itimerval often = { { 0, 2000 }, { 0, 2000 } };
	sigset_t usr1, mask;
	int taken;

	main_thread = gettid();
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = expect_main_thread }, NULL) && !setitimer(ITIMER_REAL, &often, NULL));
	for (int node = 5; node < 15; node++) {
		char name[16];

		snprintf(name, sizeof(name), "node%d", node);
		rdma_freeaddrinfo(info_with_route(name, "1", NULL));
	}
	CHECK(!sigprocmask(SIG_SETMASK, NULL, &mask) && sigisemptyset(&mask));

	/* Blocked after the helper started. Were the helper to take it, it would end the process. */
	sigemptyset(&usr1);
	sigaddset(&usr1, SIGUSR1);
	CHECK(!sigprocmask(SIG_BLOCK, &usr1, NULL) && threads() == 2 && !kill(getpid(), SIGUSR1) && !sigwait(&usr1, &taken));
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "fork-beside-threads", fork_beside_threads },
		{ "fork-after-first-call", fork_after_first_call }, { "main-exits", main_exits },
		{ "exit-with-lookups", exit_with_lookups }, { "cancel", cancel }, { "signals", signals } };

	return run_case(argc, argv, cases, COUNT(cases));
}
