/* make-symbolic LIBRARY COPY: the copy binds its own calls internally, as Ubuntu's librdmacm does. */
#include "dynamic.h"

int main(int argc, char **argv)
{
	assert(argc == 3);
	copy_with_flags(argv[1], open(argv[2], O_RDWR | O_CREAT | O_TRUNC, 0644), DT_FLAGS, DF_SYMBOLIC, 0);
	return 0;
}
