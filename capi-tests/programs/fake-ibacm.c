/*
 * fake-ibacm MODE: listens where ibacm would, for what the real one cannot be made to do.
 *
 *   answer   gives every address a path at once
 *   hang     accepts and never answers
 *   cut      closes in the middle of each reply
 */
#include <arpa/inet.h>
#include <assert.h>
#include <infiniband/sa.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { SOURCE = 1, IPV4 = 2, IPV6 = 3, PATH = 0x10, MOST_CLIENTS = 256 };

struct entry {
	uint32_t flags;
	uint16_t type, reserved;
	union {
		struct ibv_path_record path;
		uint32_t address, words[4];
	};
};

struct message {
	uint8_t version, opcode, status, data[3];
	uint16_t length;
	uint64_t transaction;
	struct entry entries[8];
};

/* A peer's GUID and LID are the low half of its address. */
static void answer(struct message *message)
{
	struct entry asked = message->entries[message->entries[0].flags & SOURCE];
	uint16_t peer = asked.type == PATH ? be64toh(asked.path.dgid.global.interface_id) : ntohl(asked.words[asked.type == IPV6 ? 3 : 0]);
	struct ibv_path_record path = { .slid = htons(1), .dlid = htons(peer), .pkey = 0xffff, .reversible_numpath = 0x80,
		.mtu = 0x85, .rate = 0x87, .packetlifetime = 0x92 };

	inet_pton(AF_INET6, "fe80::2:c903:0:1", &path.sgid);
	path.dgid = path.sgid;
	path.dgid.global.interface_id = htobe64(0x0002c90300000000 | peer);
	message->entries[0] = (struct entry){ .flags = 0x2b, .type = PATH, .path = path };
	message->entries[1] = (struct entry){ .flags = SOURCE, .type = IPV4, .address = inet_addr("198.18.0.1") };
	if (asked.type == IPV6)
		message->entries[1] = (struct entry){ .flags = SOURCE, .type = IPV6, .words = { htonl(0xfd000000), 0, 0, htonl(1) } };
	message->length = 16 + 2 * sizeof(struct entry);
}

int main(int argc, char **argv)
{
	struct sockaddr_un address = { AF_UNIX, "/run/ibacm.new" };
	struct pollfd fds[MOST_CLIENTS] = { { socket(AF_UNIX, SOCK_STREAM, 0), POLLIN, 0 } };
	int count = 1;

	umask(0);
	assert(argc == 2 && !bind(fds[0].fd, (void *)&address, sizeof(address)) && !listen(fds[0].fd, MOST_CLIENTS));
	assert(!rename(address.sun_path, "/run/ibacm.sock"));
	while (poll(fds, count, -1) > 0) {
		for (int i = count - 1; i > 0; i--) {
			struct message message;

			if (!fds[i].revents)
				continue;
			if (read(fds[i].fd, &message, sizeof(message)) > 0) {
				if (!strcmp(argv[1], "hang"))
					continue;
				answer(&message);
				if (send(fds[i].fd, &message, strcmp(argv[1], "cut") ? message.length : 40, MSG_NOSIGNAL) == message.length)
					continue;
			}
			close(fds[i].fd);
			fds[i] = fds[--count];
		}
		if (fds[0].revents && count < MOST_CLIENTS)
			fds[count++] = (struct pollfd){ accept(fds[0].fd, NULL, NULL), POLLIN, 0 };
	}
}
