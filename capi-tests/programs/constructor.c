/* A library whose constructor needs the helper thread to start, to open a device and to finish an id. */
#include "common.h"

__attribute__((constructor)) static void resolve(void)
{
	rdma_freeaddrinfo(info_with_route("node5", "1", NULL));
	CHECK(!rdma_resolve_route(id_to_node(rdma_create_event_channel(), 6, 1), 20000));
	CHECK(!route(id_to_node(NULL, 6, 1), 20000));
}
