/*
 * The ways to an address that came with rdma-core 60 and Linux 6.18. Each case prints the route that follows.
 */
#include "common.h"

#include <arpa/inet.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_types.h>

#define SERVICE "storage"

struct service_record {
	__be64 id;
	uint8_t gid[16];
	__be16 pkey, reserved;
	__be32 lease;
	uint8_t key[16];
	char name[64];
};

/* Tells the SA that node 5 has the service. It runs as root, with the SM's LID in SM_LID. */
static void advertise(void)
{
	enum { ID = 1 << 0, GID = 1 << 1, PKEY = 1 << 2, LEASE = 1 << 4, NAME = 1 << 6 };
	struct service_record record = { htobe64(0x13f0001), .pkey = 0xffff, .lease = ~0u, .name = SERVICE };
	void *packet = calloc(1, sizeof(struct ib_user_mad) + sizeof(struct umad_sa_packet));
	int port = umad_open_port(NULL, 0), agent = umad_register(port, UMAD_CLASS_SUBN_ADM, 2, 0, NULL);
	int length = sizeof(struct umad_sa_packet);
	struct umad_sa_packet *mad = umad_get_mad(packet);

	CHECK(agent >= 0 && inet_pton(AF_INET6, "fe80::2:c903:0:6", record.gid) == 1);
	*mad = (struct umad_sa_packet){
		.mad_hdr = { 1, UMAD_CLASS_SUBN_ADM, 2, UMAD_METHOD_SET, .tid = 1, .attr_id = htobe16(UMAD_SA_ATTR_SERVICE_REC) },
		.comp_mask = htobe64(ID | GID | PKEY | LEASE | NAME),
	};
	memcpy(mad->data, &record, sizeof(record));
	umad_set_addr(packet, atoi(getenv("SM_LID")), 1, 0, UMAD_QKEY);
	CHECK(!umad_send(port, agent, packet, length, 5000, 0) && umad_recv(port, packet, &length, -1) >= 0);
	CHECK(!umad_status(packet) && !mad->mad_hdr.status);
}

static void print_route(struct rdma_cm_id *id, struct rdma_addrinfo *info)
{
	struct rdma_cm_event event;

	CHECK(!rdma_resolve_addr(id, info->ai_src_addr, info->ai_dst_addr, 2000));
	CHECK(next_event(id->channel, 10000, &event) == RDMA_CM_EVENT_ADDR_RESOLVED && !route(id, 2000));
	puts(describe_id(id).text);
	rdma_freeaddrinfo(info);
}

static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(rdma_create_event_channel(), &id, NULL, space));
	return id;
}

static struct rdma_addrinfo *info_from(struct rdma_cm_id *id, const char *node, const char *service, int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = id->ps }, *info;
	struct rdma_cm_event event;

	CHECK(!rdma_resolve_addrinfo(id, node, service, &hints));
	CHECK(next_event(id->channel, 10000, &event) == RDMA_CM_EVENT_ADDRINFO_RESOLVED && !rdma_query_addrinfo(id, &info));
	return info;
}

static void by_name(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	print_route(id, info_from(id, "node5", "1", RAI_DNS));
}

static void by_service(void)
{
	struct sockaddr_ib own = { .sib_family = AF_IB, .sib_pkey = 0xffff };
	struct rdma_cm_id *id = new_id(RDMA_PS_IB);

	CHECK(inet_pton(AF_INET6, "fe80::2:c903:0:1", &own.sib_addr) == 1 && !rdma_bind_addr(id, (void *)&own));
	/* The kernel resolves no address on an id that has asked for a service. */
	print_route(new_id(RDMA_PS_IB), info_from(id, NULL, SERVICE, RAI_SA));
}

static void by_getaddrinfo(void)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_SA }, *info;

	CHECK(!rdma_getaddrinfo(NULL, SERVICE, &hints, &info));
	print_route(new_id(RDMA_PS_IB), info);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = { { "advertise", advertise }, { "by-name", by_name }, { "by-service", by_service },
		{ "by-getaddrinfo", by_getaddrinfo } };

	return run_case(argc, argv, cases, COUNT(cases));
}
