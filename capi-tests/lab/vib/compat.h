/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What differs between the kernels that the lab boots, from 5.10 on. */
#pragma once

#include <linux/version.h>

#define VIB_BEFORE(major, minor) (LINUX_VERSION_CODE < KERNEL_VERSION(major, minor, 0))

#if VIB_BEFORE(5, 13)
typedef u8 vib_port_num;
#else
typedef u32 vib_port_num;
#endif

#if VIB_BEFORE(5, 15)
#define vib_umem_pages(umem) (&(umem)->sg_head)
#else
#define vib_umem_pages(umem) (&(umem)->sgt_append.sgt)
#endif

#if VIB_BEFORE(6, 11)
#define vib_cq_request ib_udata
#else
#define vib_cq_request uverbs_attr_bundle
#endif

#if VIB_BEFORE(6, 13)
#define hrtimer_setup(timer, callback, clock, mode) (hrtimer_init(timer, clock, mode), (timer)->function = callback)
#endif

#if VIB_BEFORE(7, 0)
#define ib_umem_get_va ib_umem_get
#endif
