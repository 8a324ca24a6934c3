// SPDX-License-Identifier: MIT OR GPL-2.0
/*
 * The wire in front of the subnet administrator. It counts requests, and can
 * make the real SA behind it look busy or guarded.
 */
#include <linux/random.h>
#include <rdma/ib_sa.h>

#include "vib.h"

/* OpenSM drops a request that has been queued for this long. */
#define LONGEST_WAIT_MS 10000
/* About what the real OpenSM takes here. */
#define IDLE_REPLY_US 1000
#define IPOIB_TRIES 11
#define IPOIB_RESEND_MS 104
#define ATTR_SWITCH_INFO_REC 0x14
#define SCRIPTED_NODES 256
/* Where a path record has the low half of its destination's GUID. */
#define DGUID_LOW 20

enum kind { PATH, TABLE, TOPOLOGY, REPORT, OTHER, NO_REQUEST };
static const char *const kind_names[] = { "path", "table", "topology", "report", "other" };

/* Which of the next queries about a node are lost, from the lowest bit up. */
struct script {
	u32 lost, left;
};
enum direction { TO_NODE, FROM_NODE };

static struct {
	struct script scripts[SCRIPTED_NODES][2];
	uint latency_ms, per_second, lose_one_in, lose_percent, lose_next;
	uint stall_ms, before_stall;
	unsigned long dropped_kinds;
	ktime_t free_at;
} load;

static enum kind kind_of(const struct ib_sa_mad *mad)
{
	const struct ib_mad_hdr *hdr = &mad->mad_hdr;

	if (hdr->mgmt_class != IB_MGMT_CLASS_SUBN_ADM || (hdr->method & IB_MGMT_METHOD_RESP) ||
	    mad->rmpp_hdr.rmpp_type > IB_MGMT_RMPP_TYPE_DATA)
		return NO_REQUEST;
	if (hdr->method == IB_MGMT_METHOD_REPORT)
		return REPORT;
	switch (be16_to_cpu(hdr->attr_id)) {
	case IB_SA_ATTR_PATH_REC:
		return hdr->method == IB_MGMT_METHOD_GET ? PATH : TABLE;
	case IB_SA_ATTR_LINK_REC:
	case ATTR_SWITCH_INFO_REC:
		return TOPOLOGY;
	default:
		return OTHER;
	}
}

static void count(enum kind kind, const struct ib_sa_mad *mad)
{
	vib_counters.path_get += kind == PATH;
	/* Everyone else asks for a reversible path. */
	vib_counters.path_ipoib += kind == PATH && !(mad->sa_hdr.comp_mask & IB_SA_PATH_REC_REVERSIBLE);
	vib_counters.path_table += kind == TABLE;
	vib_counters.other += kind == TOPOLOGY || kind == OTHER;
	vib_counters.reports += kind == REPORT;
}

/* When the SA would be done with a request that came at `now`. KTIME_MAX if it would drop it. */
static ktime_t served_at(ktime_t now)
{
	ktime_t start = max(now, load.free_at);

	if (ktime_ms_delta(start, now) >= LONGEST_WAIT_MS)
		return KTIME_MAX;
	return ktime_add_ns(start, load.per_second ? NSEC_PER_SEC / load.per_second : 0);
}

static void enqueue(struct vib_node *to, const struct ib_wc *wc, const struct ib_grh *grh,
		    const struct ib_sa_mad *mad)
{
	ktime_t served = served_at(ktime_get());

	if (served == KTIME_MAX)
		return;
	load.free_at = served;
	vib_deliver_at(ktime_add_ms(served, load.latency_ms), to, 1, wc, grh, mad, sizeof(*mad));
}

/* The low half of a GUID is its node's number plus one. */
static bool is_unlucky(u32 guid_low, enum direction direction)
{
	struct script *script = guid_low - 1 < SCRIPTED_NODES ? &load.scripts[guid_low - 1][direction] : NULL;
	bool is_lost;

	if (!script || !script->left)
		return get_random_u32() % 100 < load.lose_percent;
	is_lost = script->lost & 1;
	*script = (struct script){ script->lost >> 1, script->left - 1 };
	return is_lost;
}

/* When a node's IPoIB would have a path that it asked for now, or KTIME_MAX. This takes none of the SA's time. */
ktime_t vib_sa_would_answer_ipoib_at(const struct vib_node *node)
{
	ktime_t now = ktime_get(), at;
	int tries;

	if (test_bit(PATH, &load.dropped_kinds))
		return KTIME_MAX;
	for (tries = 0; tries < IPOIB_TRIES; tries++)
		if (!is_unlucky(node->guid, FROM_NODE) && !(load.lose_one_in && get_random_u32() % load.lose_one_in == 0))
			break;
	at = served_at(ktime_add_ms(now, tries * IPOIB_RESEND_MS));
	if (at == KTIME_MAX || ktime_ms_delta(at, now) + load.latency_ms >= IPOIB_TRIES * IPOIB_RESEND_MS)
		return KTIME_MAX;
	return ktime_add_us(at, load.latency_ms * USEC_PER_MSEC + IDLE_REPLY_US);
}

/* IPoIB's own queries come at any moment, so they do not use up "lose-next". */
static bool loses_path_query(const struct ib_sa_mad *mad)
{
	if (load.lose_next && (mad->sa_hdr.comp_mask & IB_SA_PATH_REC_REVERSIBLE)) {
		load.lose_next--;
		return true;
	}
	return (load.lose_one_in && vib_counters.path_get % load.lose_one_in == 0) ||
	       is_unlucky(be32_to_cpup((const __be32 *)&mad->data[DGUID_LOW]), TO_NODE);
}

/* True if the packet has been queued or dropped, and so must not be delivered now. */
bool vib_sa_takes(struct vib_node *to, const struct ib_wc *wc, const struct ib_grh *grh, const void *mad)
{
	enum kind kind = kind_of(mad);

	count(kind, mad);
	if (test_bit(kind, &load.dropped_kinds) || (kind == PATH && loses_path_query(mad)))
		return true;
	if (kind == PATH && load.before_stall && !--load.before_stall)
		load.free_at = ktime_add_ms(max(ktime_get(), load.free_at), load.stall_ms);
	if ((kind != PATH && kind != TABLE) || !(load.latency_ms || load.per_second || load.free_at > ktime_get()))
		return false;
	enqueue(to, wc, grh, mad);
	return true;
}

/* "idle", "latency MS", "rate PER_SECOND", "lose ONE_IN", "lose-percent CHANCE", "lose-next COUNT",
 * "stall MS,QUERIES", "losses NODE,TO,FROM" or "drop KIND". */
int vib_sa_command(const char *line)
{
	uint node, to, from;
	int kind;

	if (sysfs_streq(line, "idle")) {
		memset(&load, 0, sizeof(load));
		vib_drop_delayed_mads();
		return 0;
	}
	if (sscanf(line, "losses %u,%x,%x", &node, &to, &from) == 3 && node < SCRIPTED_NODES) {
		load.scripts[node][TO_NODE] = (struct script){ to, BITS_PER_TYPE(to) };
		load.scripts[node][FROM_NODE] = (struct script){ from, BITS_PER_TYPE(from) };
		return 0;
	}
	if (sscanf(line, "stall %u,%u", &load.stall_ms, &load.before_stall) == 2)
		return 0;
	if (str_has_prefix(line, "drop ")) {
		kind = sysfs_match_string(kind_names, line + strlen("drop "));
		if (kind >= 0)
			__set_bit(kind, &load.dropped_kinds);
		return min(kind, 0);
	}
	return sscanf(line, "latency %u", &load.latency_ms) || sscanf(line, "rate %u", &load.per_second) ||
	       sscanf(line, "lose-percent %u", &load.lose_percent) || sscanf(line, "lose-next %u", &load.lose_next) ||
	       sscanf(line, "lose %u", &load.lose_one_in) ? 0 : -EINVAL;
}
