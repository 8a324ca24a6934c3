/*
 * Resolves what it is told to, and prints one line for each order. The order is its arguments, or
 * else each line of its input, so that a scenario can keep one process running across a change.
 *
 *   route HOST PORT     rdma_resolve_route on a fresh id
 *   connect HOST PORT   the same, then connects
 *   hold HOST PORT      the same as route, and keeps the id
 *   use                 connects with that id
 *   info HOST PORT      rdma_getaddrinfo: the first entry's route
 *   shape HOST PORT     the same: each entry's family, source and parts
 *   keep HOST PORT      the same, once it has a route, and keeps the result
 *   reconnect           connects with the kept result through rdma_create_ep
 *   inject HOST PORT    gives a fresh id the kept result's route
 *   inject-and-connect  the same, and connects without waiting for the event
 *   setns NAME          enters a network namespace
 *   counters
 *
 * Options follow as words: src=ADDRESS pkey=N tos=N timeout=MS family=N flags=N gid udp sync.
 */
#include "common.h"

#include <fcntl.h>
#include <sched.h>

struct order {
	const char *verb, *host, *port, *source;
	int pkey, tos, timeout_ms, family, flags;
	bool gid, udp, sync;
};

static struct rdma_addrinfo *kept;
static struct rdma_cm_id *held;

static struct order parse(char **words, int count)
{
	struct order order = { words[0], count > 1 ? words[1] : NULL, count > 2 ? words[2] : NULL, .timeout_ms = 2000 };

	for (int i = 3; i < count; i++) {
		order.gid |= !strcmp(words[i], "gid");
		order.udp |= !strcmp(words[i], "udp");
		order.sync |= !strcmp(words[i], "sync");
		if (!strncmp(words[i], "src=", 4))
			order.source = words[i] + 4;
		sscanf(words[i], "pkey=%i", &order.pkey);
		sscanf(words[i], "tos=%d", &order.tos);
		sscanf(words[i], "timeout=%d", &order.timeout_ms);
		sscanf(words[i], "family=%d", &order.family);
		sscanf(words[i], "flags=%d", &order.flags);
	}
	return order;
}

static struct rdma_addrinfo hints_for(const struct order *order)
{
	return (struct rdma_addrinfo){
		.ai_flags = order->flags | (order->gid ? RAI_FAMILY | RAI_NUMERICHOST : 0),
		.ai_family = order->gid ? AF_IB : order->family,
		.ai_port_space = order->udp ? RDMA_PS_UDP : RDMA_PS_TCP,
	};
}

/* A passive request parses an address and looks up no route. */
static struct sockaddr *address(const struct order *order, const char *host, const char *port, struct sockaddr_storage *room)
{
	struct rdma_addrinfo hints = hints_for(order), *info;

	if (!host)
		return NULL;
	hints.ai_flags |= RAI_PASSIVE;
	CHECK(!rdma_getaddrinfo(host, port, &hints, &info));
	memcpy(room, info->ai_src_addr, info->ai_src_len);
	rdma_freeaddrinfo(info);
	if (order->pkey)
		((struct sockaddr_ib *)room)->sib_pkey = htobe16(order->pkey);
	return (struct sockaddr *)room;
}

/* glibc 2.28 has no strerrorname_np. */
static const char *error_name(int error)
{
#if __GLIBC_PREREQ(2, 32)
	return strerrorname_np(error);
#else
	return strerror(error);
#endif
}

static void report(const char *step, int error, const struct rdma_cm_id *id)
{
	if (error)
		printf("%s failed: %s\n", step, error_name(error));
	else
		puts(describe_id(id).text);
}

static int inject(struct rdma_cm_id *id, bool connects)
{
	struct rdma_cm_event event, extra;

	if (rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, kept->ai_route, kept->ai_route_len))
		return errno;
	if (connects && rdma_connect(id, &(struct rdma_conn_param){ .qp_num = getpid() }))
		return errno;
	next_event(id->channel, -1, &event);
	if (connects)
		CHECK(next_event(id->channel, -1, &extra) == RDMA_CM_EVENT_CONNECT_RESPONSE);
	else
		CHECK(next_event(id->channel, 100, &extra) < 0);
	return -event.status;
}

static void use_id(const struct order *order)
{
	struct rdma_event_channel *channel = order->sync ? NULL : rdma_create_event_channel();
	struct sockaddr_storage source, destination;
	uint8_t tos = order->tos;
	struct rdma_cm_id *id = addressed_id(channel, address(order, order->source, "0", &source),
					     address(order, order->host, order->port, &destination), hints_for(order).ai_port_space);
	int error = id ? 0 : errno;

	if (!id) {
		report("address", error, NULL);
	} else {
		CHECK(!tos || !rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos)));
		error = strstr(order->verb, "inject") ? inject(id, strstr(order->verb, "connect")) : route(id, order->timeout_ms);
		if (!error && !strcmp(order->verb, "connect"))
			report("connect", connect_id(id), id);
		else
			report("route", error, id);
		if (!strcmp(order->verb, "hold")) {
			held = id;
			return;
		}
		rdma_destroy_id(id);
	}
	if (channel)
		rdma_destroy_event_channel(channel);
}

static void print_shape(const struct rdma_addrinfo *info)
{
	for (; info; info = info->ai_next) {
		char source[NI_MAXHOST] = "none";

		if (info->ai_src_len && getnameinfo(info->ai_src_addr, info->ai_src_len, source, sizeof(source), NULL, 0, NI_NUMERICHOST))
			strcpy(source, "gid");
		printf("family=%d source=%s route=%zu connect=%zu%c", info->ai_family, source, info->ai_route_len,
		       info->ai_connect_len, info->ai_next ? ' ' : '\n');
	}
}

static void use_info(const struct order *order)
{
	struct rdma_addrinfo hints = hints_for(order), *info;
	struct sockaddr_storage source;
	int code;

	if ((hints.ai_src_addr = address(order, order->source, "0", &source)))
		hints.ai_src_len = order->gid ? sizeof(struct sockaddr_ib) : source.ss_family == AF_INET ? 16 : 28;
	if (!strcmp(order->verb, "keep")) {
		rdma_freeaddrinfo(kept);
		puts(describe_info(kept = info_with_route(order->host, order->port, &hints)).text);
	} else if ((code = rdma_getaddrinfo(order->host, order->port, &hints, &info))) {
		printf("getaddrinfo failed: %d\n", code);
	} else {
		if (!strcmp(order->verb, "shape"))
			print_shape(info);
		else
			puts(describe_info(info).text);
		rdma_freeaddrinfo(info);
	}
}

static void reconnect(void)
{
	struct rdma_cm_id *id;

	if (rdma_create_ep(&id, kept, NULL, NULL)) {
		report("endpoint", errno, NULL);
	} else {
		report("connect", connect_id(id), id);
		rdma_destroy_ep(id);
	}
}

static void enter_namespace(const char *name)
{
	int directory = open("/run/netns", O_RDONLY), fd = openat(directory, name, O_RDONLY);

	CHECK(!setns(fd, CLONE_NEWNET));
	close(fd);
	close(directory);
	puts("entered");
}

static void obey(char **words, int count)
{
	struct order order = parse(words, count);

	if (!strcmp(order.verb, "reconnect"))
		reconnect();
	else if (!strcmp(order.verb, "use"))
		report("connect", connect_id(held), held);
	else if (!strcmp(order.verb, "setns"))
		enter_namespace(order.host);
	else if (!strcmp(order.verb, "counters"))
		printf("route_hits=%lu sa_queries=%lu\n", counters().route_hits, counters().sa_queries);
	else if (strstr("info shape keep", order.verb))
		use_info(&order);
	else
		use_id(&order);
	fflush(stdout);
}

int main(int argc, char **argv)
{
	char line[1024], *words[16];

	if (argc > 1)
		obey(argv + 1, argc - 1);
	while (argc == 1 && fgets(line, sizeof(line), stdin)) {
		size_t count = 0;

		for (char *word = strtok(line, " \n"); word && count < COUNT(words); word = strtok(NULL, " \n"))
			words[count++] = word;
		obey(words, count);
	}
	return 0;
}
