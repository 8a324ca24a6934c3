# What does not fit the time of `make test`: real stacks, the packages, and other kernels and rdma-cores.

RELEASED := 64555b4
UCX_EXAMPLES := /usr/share/doc/libucx-dev/examples
# The longest first, since they run two at a time.
EXTENDED := stacks largest large soak releases slurm
# The scenarios that depend on the kernel's and librdmacm's behaviour.
PORTABLE := adverse busy cold freshness guest kernel limits map probes programs qos service sites

PARTS := test-cross test-extended test-debian-12 test-oldest test-newest

.PHONY: test-all extended-programs $(PARTS)

# A part that fails does not stop the others.
test-all: test
	capi-tests/setup linux-headers-6.12-amd64 mmdebstrap qemu-user mpich libmpich-dev openmpi-bin libopenmpi-dev \
		libfabric-bin libucx-dev fio
	$(MAKE) dist extended-programs
	$(MAKE) -j1 --keep-going $(PARTS)

test-extended:
	LAB_TIMEOUT=3000 TEST_TIMEOUT=600 capi-tests/run $(EXTENDED:%=capi-tests/extended/%.sh)

test-debian-12:
	TEST_TIMEOUT=400 capi-tests/run $(foreach kernel,$(OLD_KERNEL) 6.12,$(PORTABLE:%=%@$(kernel)))

test-oldest:
	TEST_TIMEOUT=400 LAB_RDMA_CORE=33 capi-tests/run $(PORTABLE:%=%@5.10)

test-newest:
	TEST_TIMEOUT=400 LAB_RDMA_CORE=$(CURDIR)/target/rdma-core capi-tests/run $(PORTABLE:%=%@newest) capi-tests/newest/addrinfo.sh@newest

# qemu-user has neither netlink filters nor a C compiler for the tests that need them.
test-cross:
	packaging/cross aarch64 sh -c 'cargo test --locked --target-dir target/cross --target $$TRIPLE \
		$(addprefix -p rdmaresolve-,wire tables engine simulator resolver drivers command) -- --skip the_kernel_takes --skip netlink_filter'

extended-programs: $(addprefix $(TESTS)/,all-to-all.openmpi all-to-all.mpich all-to-all.ofi ucx-client-server probe-2.28 resolve-addrinfo) \
	target/released target/prometheus target/slurm target/rdma-core

$(TESTS)/all-to-all.%: capi-tests/programs/all-to-all.c
	mpicc.$* -O2 -Wall -Wextra -Werror -o $@ $<

# Debian builds MPICH for UCX only.
$(TESTS)/all-to-all.ofi: capi-tests/programs/all-to-all.c | target/mpich
	$(CC) -Itarget/mpich/include -o $@ $< -Ltarget/mpich/lib -Wl,-rpath,$(CURDIR)/target/mpich/lib -lmpi

$(TESTS)/ucx-client-server:
	$(CC) -o $@ $(UCX_EXAMPLES)/ucp_client_server.c -lucp -lucs

$(TESTS)/probe-2.28: capi-tests/programs/probe.c $(COMMON) | target/rdma-core
	packaging/cross x86_64 sh -c '$$CC -pthread -Iinclude -Itarget/rdma-core/include -o $@ $(filter %.c,$^) \
		-Ltarget/rdma-core/lib -Wl,-rpath-link,target/rdma-core/lib -lrdmacm -ldl'

$(TESTS)/resolve-addrinfo: capi-tests/programs/resolve-addrinfo.c $(COMMON) | target/rdma-core
	$(TEST_CC) -Itarget/rdma-core/include $(filter %.c,$^) -Ltarget/rdma-core/lib -Wl,-rpath-link,target/rdma-core/lib -lrdmacm -libumad

target/released:
	rm -rf $@.new && mkdir -p $@.new && git archive $(RELEASED) | tar -xC $@.new && $(MAKE) -C $@.new all && mv $@.new $@

# Unpacked, since installing them would start servers.
target/prometheus: PACKAGES := prometheus
target/slurm: PACKAGES := slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 libmunge2
target/prometheus target/slurm:
	rm -rf $@.debs && mkdir $@.debs && cd $@.debs && apt-get download -qq $(PACKAGES)
	for package in $@.debs/*.deb; do dpkg-deb -x $$package $@; done && rm -r $@.debs

target/rdma-core target/mpich:
	micromamba create -q -y -p $(CURDIR)/$@ --override-channels -c conda-forge $(@F) 'rdma-core>=60'
