// SPDX-License-Identifier: MIT OR GPL-2.0
/*
 * Datagrams that arrive later than they were sent.
 */
#include <linux/hrtimer.h>

#include "vib.h"

struct delayed_packet {
	struct list_head link;
	ktime_t due;
	struct vib_node *to;
	u32 qpn, length;
	struct ib_wc wc;
	struct ib_grh grh;
	u8 data[];
};

/* The earliest comes first. */
static LIST_HEAD(queue);
static struct hrtimer timer;

static enum hrtimer_restart deliver_due(struct hrtimer *unused)
{
	struct delayed_packet *packet, *next;
	unsigned long irq;

	spin_lock_irqsave(&vib_lock, irq);
	list_for_each_entry_safe(packet, next, &queue, link) {
		if (ktime_after(packet->due, ktime_get())) {
			hrtimer_start(&timer, packet->due, HRTIMER_MODE_ABS);
			break;
		}
		vib_deliver(packet->to, packet->qpn, packet->wc, &packet->grh, packet->data, packet->length);
		list_del(&packet->link);
		kfree(packet);
	}
	spin_unlock_irqrestore(&vib_lock, irq);
	return HRTIMER_NORESTART;
}

void vib_deliver_at(ktime_t due, struct vib_node *to, u32 qpn, const struct ib_wc *wc, const struct ib_grh *grh,
		    const void *data, u32 length)
{
	struct delayed_packet *packet = kmalloc(sizeof(*packet) + length, GFP_ATOMIC), *earlier;

	if (!packet)
		return;
	*packet = (struct delayed_packet){ .due = due, .to = to, .qpn = qpn, .length = length, .wc = *wc, .grh = *grh };
	memcpy(packet->data, data, length);
	list_for_each_entry_reverse(earlier, &queue, link)
		if (!ktime_after(earlier->due, due))
			break;
	list_add(&packet->link, &earlier->link);
	if (list_is_first(&packet->link, &queue))
		hrtimer_start(&timer, due, HRTIMER_MODE_ABS);
}

void vib_drop_delayed_mads(void)
{
	struct delayed_packet *packet, *next;

	list_for_each_entry_safe(packet, next, &queue, link) {
		if (packet->qpn == 1) {
			list_del(&packet->link);
			kfree(packet);
		}
	}
}

void vib_delay_init(void)
{
	hrtimer_setup(&timer, deliver_due, CLOCK_MONOTONIC, HRTIMER_MODE_ABS);
}
