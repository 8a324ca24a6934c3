/* What the test programs share. */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/ib.h>
#include <netdb.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdmaresolve.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Waits for a condition. Only a fault makes that take ten seconds. */
#define EVENTUALLY(condition) \
	for (double give_up = now_ms() + 10000; !(condition); usleep(2000)) \
	((now_ms() < give_up) ? (void)0 : check_failed(__FILE__, __LINE__, "in time: " #condition))

/* The port on which the scenarios run `listener`. */
#define LISTENER_PORT 7471

struct test_case {
	const char *name;
	void (*run)(void);
};

/* A path as one line: the fields that a connection uses. */
struct path_text {
	char text[200];
};

_Noreturn void check_failed(const char *file, int line, const char *condition);
int run_case(int argc, char **argv, const struct test_case *cases, size_t count);
bool has_word(char **words, const char *word);
/* If GATE names a pipe, says "ready" and waits for its end. */
void wait_at_gate(void);
double now_ms(void);
int open_descriptors(void);
int threads(void);
long status_field(const char *name);

/* Path queries that have reached the lab's SA. */
long sa_queries(void);
/* The library's counters. Fails if it is not loaded. */
struct rdmaresolve_counters counters(void);

struct sockaddr_storage node_address(int node, int port);
/* An id with its address resolved. Synchronous without a channel. NULL, with errno, on failure. */
struct rdma_cm_id *addressed_id(struct rdma_event_channel *channel, const void *source, const void *destination,
				enum rdma_port_space space);
struct rdma_cm_id *id_to_node(struct rdma_event_channel *channel, int node, int port);
/* Takes one event. Returns its type, or -1 if none comes in time. */
int next_event(struct rdma_event_channel *channel, int timeout_ms, struct rdma_cm_event *copy);
/* These return 0 or an error number, for either kind of id. */
int route(struct rdma_cm_id *id, int timeout_ms);
int connect_id(struct rdma_cm_id *id);
/* Has the form of rdma_resolve_route, and sets a made-up path. */
int set_known_path(struct rdma_cm_id *id, int timeout_ms);
/* The DLID of the path to a node, by a fresh id. */
int dlid_of_node(int node, int port);
/* rdma_getaddrinfo, repeated until the result has a route. */
struct rdma_addrinfo *info_with_route(const char *host, const char *service, const struct rdma_addrinfo *hints);

struct path_text describe_id(const struct rdma_cm_id *id);
struct path_text describe_info(const struct rdma_addrinfo *info);
unsigned long add_to_digest(unsigned long digest, const struct rdma_cm_id *id);
