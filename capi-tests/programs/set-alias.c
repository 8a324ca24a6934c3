/* set-alias LID SM_LID GUID: has the SM give the first port an alias GUID, as a hypervisor does for a guest. */
#include "common.h"

#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_types.h>

struct guid_record {
	__be16 lid;
	uint8_t block, reserved[5];
	__be64 guids[8];
};

int main(int argc, char **argv)
{
	enum { LID = 1 << 0, BLOCK = 1 << 1, SECOND_GUID = 1 << 5 };
	void *packet = calloc(1, sizeof(struct ib_user_mad) + sizeof(struct umad_sa_packet));
	int port = umad_open_port(NULL, 0), agent = umad_register(port, UMAD_CLASS_SUBN_ADM, 2, 0, NULL);
	int length = sizeof(struct umad_sa_packet);
	struct umad_sa_packet *mad = umad_get_mad(packet);

	CHECK(argc == 4 && agent >= 0);
	*mad = (struct umad_sa_packet){
		.mad_hdr = { 1, UMAD_CLASS_SUBN_ADM, 2, UMAD_METHOD_SET, .tid = 1, .attr_id = htobe16(UMAD_SA_ATTR_GUID_INFO_REC) },
		.sm_key[7] = 1,
		.comp_mask = htobe64(LID | BLOCK | SECOND_GUID),
	};
	memcpy(mad->data, &(struct guid_record){ htobe16(strtol(argv[1], NULL, 0)), .guids[1] = htobe64(strtoull(argv[3], NULL, 0)) },
	       sizeof(struct guid_record));
	umad_set_addr(packet, strtol(argv[2], NULL, 0), 1, 0, UMAD_QKEY);
	CHECK(!umad_send(port, agent, packet, length, 5000, 0) && umad_recv(port, packet, &length, -1) >= 0);
	CHECK(!umad_status(packet) && !mad->mad_hdr.status);
	return 0;
}
