/* listener ADDRESS [ib]: accepts every connection on LISTENER_PORT. With "ib" the address is a GID. */
#include "common.h"

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE | RAI_NUMERICHOST | RAI_FAMILY, .ai_family = argc > 2 ? AF_IB : 0 };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_conn_param parameters = { .qp_num = (getpid() << 14) & 0xffffff };
	struct rdma_addrinfo *info;
	struct rdma_cm_event event;
	struct rdma_cm_id *id;

	CHECK(argc > 1 && channel && !rdma_getaddrinfo(argv[1], "7471", &hints, &info));
	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, info->ai_src_addr) && !rdma_listen(id, 1024));
	fputs("listening\n", stderr);
	for (;;) {
		if (next_event(channel, -1, &event) == RDMA_CM_EVENT_CONNECT_REQUEST) {
			parameters.qp_num++;
			rdma_accept(event.id, &parameters);
		} else if (event.event != RDMA_CM_EVENT_ESTABLISHED && event.id != id) {
			rdma_disconnect(event.id);
			rdma_destroy_id(event.id);
		}
	}
}
