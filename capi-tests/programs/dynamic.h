/* Copying an ELF file with one of its dynamic entries changed. */
#pragma once

#include <assert.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

/* Writes the copy to `out`, and returns its entry point. */
static ElfW(Addr) copy_with_flags(const char *path, int out, ElfW(Sxword) tag, ElfW(Xword) set, ElfW(Xword) clear)
{
	int in = open(path, O_RDONLY);
	ssize_t size = sendfile(out, in, NULL, 1 << 30);
	char *image = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, out, 0);
	ElfW(Ehdr) *header = (void *)image;
	ElfW(Phdr) *segment;
	ElfW(Dyn) *entry;

	assert(image != MAP_FAILED);
	for (segment = (void *)(image + header->e_phoff); segment->p_type != PT_DYNAMIC; segment++)
		;
	for (entry = (void *)(image + segment->p_offset);; entry++) {
		/* Older linkers write DT_BIND_NOW in place of DT_FLAGS. */
		if (entry->d_tag == DT_BIND_NOW && tag == DT_FLAGS)
			*entry = (ElfW(Dyn)){ DT_FLAGS, { DF_BIND_NOW } };
		if (entry->d_tag == tag)
			break;
		assert(entry->d_tag != DT_NULL);
	}
	entry->d_un.d_val = (entry->d_un.d_val | set) & ~clear;
	close(in);
	return header->e_entry;
}
