// SPDX-License-Identifier: MIT OR GPL-2.0
/*
 * What a node with no adapter in this kernel answers, as its own kernel would.
 */
#include <linux/if_arp.h>
#include <rdma/ib_cm.h>

#include "vib.h"

#define SIDR_REQ 0x17
#define SIDR_REP 0x18
/* Port 0 of RDMA_PS_UDP, where nothing can listen. */
#define PROBED_SERVICE 0x01110000

/* Node 0's address. */
#define FIRST_ADDRESS 0xc6120001
#define IPOIB_QPN 2

struct sidr_request {
	struct ib_mad_hdr hdr;
	__be32 request_id;
	__be16 pkey, reserved;
	__be64 service_id;
};

struct sidr_reply {
	struct ib_mad_hdr hdr;
	__be32 request_id;
	u8 status, reserved[7];
	__be64 service_id;
	u8 rest[212];
} __packed;

struct arp_party {
	__be32 flags_qpn;
	u8 gid[16];
	__be32 address;
} __packed;

struct ipoib_arp {
	__be16 protocol, reserved;
	struct arphdr hdr;
	struct arp_party sender, target;
} __packed;

static bool is_sidr_request(const struct ib_mad_hdr *hdr)
{
	return hdr->mgmt_class == IB_MGMT_CLASS_CM && hdr->attr_id == cpu_to_be16(SIDR_REQ);
}

bool vib_is_probe(const void *mad)
{
	const struct sidr_request *request = mad;

	return is_sidr_request(&request->hdr) && request->service_id == cpu_to_be64(PROBED_SERVICE);
}

/* Refuses a datagram connection request, since nothing listens. `sent` is how the request arrived. */
void vib_peer_answer_mad(struct vib_node *peer, struct vib_node *asker, u16 asker_pkey_index,
			 const struct ib_wc *sent, const struct ib_grh *grh, const void *mad)
{
	const struct sidr_request *request = mad;
	struct ib_grh back = *grh;
	struct sidr_reply reply = {
		.hdr = request->hdr,
		.request_id = request->request_id,
		.status = IB_SIDR_UNSUPPORTED,
		.service_id = request->service_id,
	};
	struct ib_wc wc = {
		.opcode = IB_WC_RECV,
		.wc_flags = sent->wc_flags & IB_WC_GRH,
		.src_qp = 1,
		.slid = vib_lid(peer) | sent->dlid_path_bits,
		.dlid_path_bits = sent->slid - vib_lid(asker),
		.sl = sent->sl,
		.pkey_index = asker_pkey_index,
	};

	if (!is_sidr_request(&request->hdr) || (wc.wc_flags && !vib_has_gid(peer, &grh->dgid)))
		return;
	reply.hdr.attr_id = cpu_to_be16(SIDR_REP);
	swap(back.sgid, back.dgid);
	vib_deliver(asker, 1, wc, &back, &reply, sizeof(reply));
}

bool vib_is_arp_request(const void *packet, u32 length)
{
	const struct ipoib_arp *arp = packet;

	return length >= sizeof(*arp) && arp->protocol == htons(ETH_P_ARP) && arp->hdr.ar_op == htons(ARPOP_REQUEST);
}

/*
 * The node that has the address replies, once it would have had a path to the asker from the SA.
 *
 * In a job, as many peers ask for this host's address as it asks for theirs. So a broadcast in `group` is also met
 * at once by a request, which the asker's IPoIB needs a path to answer. That has no sender's address, or the asker
 * would learn it before the reply.
 */
void vib_peer_answer_arp(struct vib_node *asker, u32 qpn, u16 pkey_index, const union ib_gid *group,
			 const void *packet, u32 length)
{
	const struct ipoib_arp *request = packet;
	struct ib_wc wc = { .opcode = IB_WC_RECV, .src_qp = IPOIB_QPN, .pkey_index = pkey_index };
	struct ib_grh grh = {};
	struct ipoib_arp reply;
	struct vib_node *peer;
	ktime_t due;

	if (!vib_is_arp_request(packet, length))
		return;
	peer = vib_end_node(ntohl(request->target.address) - FIRST_ADDRESS);
	if (!peer || peer->hca || vib_state(vib_lid_port(peer)) != IB_PORT_ACTIVE)
		return;
	wc.slid = vib_lid(peer);
	vib_hca_gid(peer, 0, &grh.sgid);
	reply = *request;
	swap(reply.sender, reply.target);
	reply.hdr.ar_op = htons(ARPOP_REPLY);
	reply.sender.flags_qpn = htonl(IPOIB_QPN);
	memcpy(reply.sender.gid, &grh.sgid, sizeof(grh.sgid));
	due = vib_sa_would_answer_ipoib_at(peer);
	if (due != KTIME_MAX)
		vib_deliver_at(due, asker, qpn, &wc, &grh, &reply, sizeof(reply));
	if (!group)
		return;
	reply.sender.address = 0;
	reply.hdr.ar_op = htons(ARPOP_REQUEST);
	wc.wc_flags = IB_WC_GRH;
	grh.dgid = *group;
	vib_deliver(asker, qpn, wc, &grh, &reply, sizeof(reply));
}
