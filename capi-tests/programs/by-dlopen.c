/* by-dlopen ADDRESS COUNT: resolves routes as MVAPICH2 does, with librdmacm taken by dlopen and dlsym. */
#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

#define CALL(name) ((typeof(&name))dlsym(library, #name))

int main(int argc, char **argv)
{
	void *library = dlopen("librdmacm.so", RTLD_NOW | (getenv("GLOBAL") ? RTLD_GLOBAL : 0));
	struct sockaddr_in peer = { .sin_family = AF_INET, .sin_port = htons(7471) };

	assert(argc == 3 && library && inet_aton(argv[1], &peer.sin_addr));
	for (int left = atoi(argv[2]); left--;) {
		struct rdma_cm_id *id;

		assert(!CALL(rdma_create_id)(NULL, &id, NULL, RDMA_PS_TCP));
		assert(!CALL(rdma_resolve_addr)(id, NULL, (struct sockaddr *)&peer, 2000) && !CALL(rdma_resolve_route)(id, 2000));
		if (!left)
			printf("dlid=%d\n", ntohs(id->route.path_rec->dlid));
		CALL(rdma_destroy_id)(id);
	}
	return 0;
}
