#include "common.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <time.h>

void check_failed(const char *file, int line, const char *condition)
{
	printf("%s:%d: failed: %s (errno: %m)\n", file, line, condition);
	fflush(stdout);
	_exit(1);
}

int run_case(int argc, char **argv, const struct test_case *cases, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (argc == 2 && !strcmp(argv[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	fprintf(stderr, "usage: %s CASE\n", argv[0]);
	return 2;
}

bool has_word(char **words, const char *word)
{
	while (*words && strcmp(*words, word))
		words++;
	return *words;
}

void wait_at_gate(void)
{
	char byte;
	int gate;

	if (!getenv("GATE"))
		return;
	gate = open(getenv("GATE"), O_RDONLY);
	fputs("ready\n", stderr);
	CHECK(read(gate, &byte, 1) == 0);
}

double now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int open_descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	int count = 0;

	CHECK(directory);
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static long field_in(const char *path, const char *name)
{
	FILE *file = fopen(path, "r");
	char line[256];
	long value = -1;

	CHECK(file);
	while (fgets(line, sizeof(line), file))
		if (!strncmp(line, name, strlen(name)))
			value = atol(line + strlen(name));
	fclose(file);
	CHECK(value >= 0);
	return value;
}

long status_field(const char *name)
{
	return field_in("/proc/self/status", name);
}

int threads(void)
{
	return status_field("Threads:");
}

long sa_queries(void)
{
	return field_in("/proc/vib", "sa_path_get");
}

struct rdmaresolve_counters counters(void)
{
	typeof(&rdmaresolve_get_counters) get = dlsym(RTLD_DEFAULT, "rdmaresolve_get_counters");
	struct rdmaresolve_counters now;

	CHECK(get && !get(&now, sizeof(now)));
	return now;
}

struct sockaddr_storage node_address(int node, int port)
{
	struct sockaddr_in address = { AF_INET, htons(port), { htonl((198 << 24 | 18 << 16) + node + 1) }, { 0 } };
	struct sockaddr_storage storage = { 0 };

	memcpy(&storage, &address, sizeof(address));
	return storage;
}

int next_event(struct rdma_event_channel *channel, int timeout_ms, struct rdma_cm_event *copy)
{
	struct pollfd readable = { .fd = channel->fd, .events = POLLIN };
	struct rdma_cm_event *event;

	if (timeout_ms >= 0 && TEMP_FAILURE_RETRY(poll(&readable, 1, timeout_ms)) != 1)
		return -1;
	CHECK(!TEMP_FAILURE_RETRY(rdma_get_cm_event(channel, &event)));
	*copy = *event;
	rdma_ack_cm_event(event);
	return copy->event;
}

/* Only a synchronous id keeps an event. */
static int outcome(struct rdma_cm_id *id, int result)
{
	struct rdma_cm_event event;

	if (result || id->event)
		return result ? errno : 0;
	next_event(id->channel, -1, &event);
	CHECK(event.id == id);
	return event.event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : abs(event.status);
}

struct rdma_cm_id *addressed_id(struct rdma_event_channel *channel, const void *source, const void *destination,
				enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	int error;

	CHECK(!rdma_create_id(channel, &id, NULL, space));
	error = outcome(id, rdma_resolve_addr(id, (void *)source, (void *)destination, 2000));
	if (!error)
		return id;
	rdma_destroy_id(id);
	errno = error;
	return NULL;
}

struct rdma_cm_id *id_to_node(struct rdma_event_channel *channel, int node, int port)
{
	struct sockaddr_storage address = node_address(node, port);
	struct rdma_cm_id *id = addressed_id(channel, NULL, &address, RDMA_PS_TCP);

	CHECK(id);
	return id;
}

int route(struct rdma_cm_id *id, int timeout_ms)
{
	return outcome(id, rdma_resolve_route(id, timeout_ms));
}

/* The handshake alone shows that a path works, so no queue pair stands behind the number. */
int connect_id(struct rdma_cm_id *id)
{
	static atomic_uint made;
	struct rdma_conn_param parameters = { .qp_num = (getpid() << 8 | (made++ & 0xff)) & 0xffffff };

	return outcome(id, rdma_connect(id, &parameters)) ?: rdma_establish(id) ? errno : 0;
}

int set_known_path(struct rdma_cm_id *id, int timeout_ms)
{
	static struct ibv_path_data path = { .flags = 0x2b, .path = { .dlid = 0x202, .pkey = 0xffff, .mtu = 0x85 } };

	(void)timeout_ms;
	return rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof(path));
}

int dlid_of_node(int node, int port)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;
	int dlid;

	CHECK(channel);
	id = id_to_node(channel, node, port);
	CHECK(!route(id, 5000));
	dlid = ntohs(id->route.path_rec->dlid);
	rdma_destroy_id(id);
	rdma_destroy_event_channel(channel);
	return dlid;
}

struct rdma_addrinfo *info_with_route(const char *host, const char *service, const struct rdma_addrinfo *hints)
{
	struct rdma_addrinfo *info = NULL;

	EVENTUALLY((rdma_freeaddrinfo(info), CHECK(!rdma_getaddrinfo(host, service, hints, &info)), info->ai_route_len));
	return info;
}

static struct path_text describe(const struct ibv_sa_path_rec *path)
{
	char sgid[INET6_ADDRSTRLEN], dgid[INET6_ADDRSTRLEN];
	struct path_text line;

	snprintf(line.text, sizeof(line.text),
		 "sgid=%s dgid=%s slid=%d dlid=%d pkey=%#x sl=%d mtu=%d rate=%d life=%d tclass=%d flow=%d hops=%d reversible=%d",
		 inet_ntop(AF_INET6, &path->sgid, sgid, sizeof(sgid)), inet_ntop(AF_INET6, &path->dgid, dgid, sizeof(dgid)),
		 ntohs(path->slid), ntohs(path->dlid), ntohs(path->pkey), path->sl, path->mtu, path->rate,
		 path->packet_life_time, path->traffic_class, ntohl(path->flow_label), path->hop_limit, path->reversible);
	return line;
}

struct path_text describe_id(const struct rdma_cm_id *id)
{
	CHECK(id->route.num_paths == 1);
	return describe(id->route.path_rec);
}

unsigned long add_to_digest(unsigned long digest, const struct rdma_cm_id *id)
{
	struct path_text path = describe_id(id);

	for (const char *c = path.text; *c; c++)
		digest = digest * 131 + *c;
	return digest;
}

struct path_text describe_info(const struct rdma_addrinfo *info)
{
	const struct ibv_path_data *data = info->ai_route;
	const struct ibv_path_record *path;

	if (!info->ai_route_len)
		return (struct path_text){ "no route" };
	CHECK(info->ai_route_len == sizeof(*data) && data->flags == 0x2b);
	path = &data->path;
	return describe(&(struct ibv_sa_path_rec){
		.sgid = path->sgid,
		.dgid = path->dgid,
		.slid = path->slid,
		.dlid = path->dlid,
		.pkey = path->pkey,
		.sl = ntohs(path->qosclass_sl) & 0xf,
		.mtu = path->mtu & 0x3f,
		.rate = path->rate & 0x3f,
		.packet_life_time = path->packetlifetime & 0x3f,
		.traffic_class = path->tclass,
		.flow_label = htonl(ntohl(path->flowlabel_hoplimit) >> 8),
		.hop_limit = ntohl(path->flowlabel_hoplimit),
		.reversible = path->reversible_numpath >> 7,
	});
}
