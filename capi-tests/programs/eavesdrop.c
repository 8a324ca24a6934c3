/* Joins the netlink group on which the kernel asks for paths, and answers nothing. */
#include "common.h"

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>

int main(void)
{
	struct sockaddr_nl group = { AF_NETLINK, .nl_groups = 1 << (RDMA_NL_GROUP_LS - 1) };

	CHECK(!bind(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA), (void *)&group, sizeof(group)));
	fputs("joined\n", stderr);
	return pause();
}
