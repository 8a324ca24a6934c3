/*
 * A preload that stands in for a kernel which we misunderstand: it wipes each path that rdmaresolve reads from
 * an id, and leaves the count. librdmacm calls write(2), which this does not touch.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_user_cm.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>

struct query {
	struct rdma_ucm_cmd_hdr header;
	struct rdma_ucm_query body;
};

long syscall(long number, ...)
{
	static long (*real)(long, ...);
	const struct query *query;
	long arguments[6], result;
	va_list list;

	va_start(list, number);
	for (int i = 0; i < 6; i++)
		arguments[i] = va_arg(list, long);
	va_end(list);
	if (!real)
		real = dlsym(RTLD_NEXT, "syscall");
	result = real(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);

	query = (const void *)arguments[1];
	if (number == SYS_write && result == sizeof(*query) && query->header.cmd == RDMA_USER_CM_CMD_QUERY &&
	    query->body.option == RDMA_USER_CM_QUERY_PATH)
		memset(((struct rdma_ucm_query_path_resp *)(uintptr_t)query->body.response)->path_data, 0,
		       sizeof(struct ib_path_rec_data));
	return result;
}
