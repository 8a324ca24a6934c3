// SPDX-License-Identifier: MIT OR GPL-2.0
/*
 * Memory regions. A key is an index above eight bits that its user may change.
 * A region is valid from its making to its end: invalidating it does nothing.
 */
#include <rdma/ib_umem.h>

#include "vib.h"

struct vib_mr {
	struct ib_mr ibmr;
	struct ib_umem *umem;	/* a program's memory, or */
	u64 *pages;		/* the kernel's pages. With neither, addresses are kernel pointers. */
	u32 page_count;
	u64 start;
};

static DEFINE_XARRAY_FLAGS(regions, XA_FLAGS_ALLOC1);

static struct ib_mr *new_mr(struct vib_mr like)
{
	struct vib_mr *mr = kmemdup(&like, sizeof(like), GFP_KERNEL | __GFP_NOFAIL);
	u32 index;

	BUG_ON(xa_alloc(&regions, &index, mr, XA_LIMIT(1, 0xffffff), GFP_KERNEL | __GFP_NOFAIL));
	mr->ibmr.lkey = mr->ibmr.rkey = index << 8;
	return &mr->ibmr;
}

static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	return new_mr((struct vib_mr){});
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
#if !VIB_BEFORE(6, 17)
				 struct ib_dmah *dmah,
#endif
				 struct ib_udata *udata)
{
	struct ib_umem *umem = ib_umem_get_va(pd->device, start, length, access);

	return IS_ERR(umem) ? ERR_CAST(umem) : new_mr((struct vib_mr){ .umem = umem, .start = iova });
}

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 most)
{
	if (type != IB_MR_TYPE_MEM_REG || most > VIB_FAST_PAGES)
		return ERR_PTR(-EINVAL);
	return new_mr((struct vib_mr){ .pages = kcalloc(VIB_FAST_PAGES, sizeof(u64), GFP_KERNEL | __GFP_NOFAIL) });
}

static int add_page(struct ib_mr *ibmr, u64 address)
{
	struct vib_mr *mr = vib_of(mr, ibmr);

	if (mr->page_count == VIB_FAST_PAGES)
		return -ENOMEM;
	mr->pages[mr->page_count++] = address;
	return 0;
}

static int map_mr_sg(struct ib_mr *ibmr, struct scatterlist *list, int count, unsigned int *offset)
{
	vib_of(mr, ibmr)->page_count = 0;
	return ib_sg_to_pages(ibmr, list, count, offset, add_page);
}

static int dereg_mr(struct ib_mr *ibmr, struct ib_udata *udata)
{
	struct vib_mr *mr = xa_erase(&regions, ibmr->lkey >> 8);

	spin_lock_irq(&vib_lock);	/* waits out a copy in progress */
	spin_unlock_irq(&vib_lock);
	ib_umem_release(mr->umem);
	kfree(mr->pages);
	kfree(mr);
	return 0;
}

const struct ib_device_ops vib_memory_ops = {
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
	.alloc_mr = alloc_mr,
	.map_mr_sg = map_mr_sg,
	.dereg_mr = dereg_mr,
};

static void copy(void *memory, void *data, u32 length, bool to_memory)
{
	memcpy(to_memory ? memory : data, to_memory ? data : memory, length);
}

static bool copy_pages(struct vib_mr *mr, u64 offset, u8 *data, u32 length, bool to_memory)
{
	u32 part;

	if (offset > mr->ibmr.length || length > mr->ibmr.length - offset)
		return false;
	for (offset += offset_in_page(mr->ibmr.iova); length; offset += part, data += part, length -= part) {
		part = min_t(u32, length, PAGE_SIZE - offset_in_page(offset));
		copy((void *)mr->pages[offset / PAGE_SIZE] + offset_in_page(offset), data, part, to_memory);
	}
	return true;
}

bool vib_copy_memory(struct ib_pd *pd, u32 key, u64 address, void *data, u32 length, bool to_memory)
{
	struct vib_mr *mr = xa_load(&regions, key >> 8);
	struct sg_table *pages;
	u64 offset;

	if (!mr || mr->ibmr.pd != pd || !length)
		return !length;
	if (mr->pages)
		return copy_pages(mr, address - mr->ibmr.iova, data, length, to_memory);
	if (!mr->umem) {
		copy((void *)address, data, length, to_memory);
		return true;
	}
	offset = address - mr->start;
	if (offset > mr->umem->length || length > mr->umem->length - offset)
		return false;
	pages = vib_umem_pages(mr->umem);
	return sg_copy_buffer(pages->sgl, pages->orig_nents, data, length,
			      offset + ib_umem_offset(mr->umem), !to_memory) == length;
}
