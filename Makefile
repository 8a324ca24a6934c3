# make            build into target/release
# make demo       compare stock librdmacm with ours in the lab
# make test       run the tests, the lab's included
# make test-all   also real MPI and storage, the packages, and other kernels and rdma-cores
# make bench      measure, natively and in the lab
# make mutants    see how many of the faults that cargo-mutants plants in the engine its tests catch
# make lint       rustfmt, clippy and shellcheck
# make install    also uninstall, deb and rpm; takes PREFIX, LIBDIR and DESTDIR
# make dist       archives and packages for x86_64 and aarch64, in target/dist

CARGO ?= cargo
# packaging/cross sets TRIPLE.
BUILD := target$(TRIPLE:%=/cross)
OUT := $(BUILD)$(TRIPLE:%=/%)/release
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# Where librdmacm is on the host that will run the library.
STOCK ?= $(abspath $(shell $(CC) -print-file-name=librdmacm.so.1))
# From before the kernel's fix to reading a path. The lab's default is Debian 12's current one.
OLD_KERNEL := 6.1.0-47

.PHONY: all header setup demo test lab-tests rust-test-programs bench mutants lint clean
.DELETE_ON_ERROR:

all: $(OUT)/rdmaresolve $(OUT)/rdmaresolve-dlopen/librdmacm.so.1

# Cargo runs only if a source is newer, so `sudo make install` works where root has no Rust.
$(OUT)/rdmaresolve: Cargo.toml Cargo.lock build.rs $(shell find src -name '*.rs' -o -name Cargo.toml)
	$(CARGO) build --release --locked --target-dir $(BUILD) $(TRIPLE:%=--target %)
	ln -sf librdmaresolve.so $(OUT)/librdmaresolve.so.0
	touch $@

# A librdmacm with no code that needs ours and then the real one, so that dlsym finds ours first.
# An empty library stands in for the real one at link time, to give it another name.
$(OUT)/rdmaresolve-dlopen/librdmacm.so.1: packaging/stand-in.map | $(OUT)/rdmaresolve
	rm -rf $(@D) && mkdir $(@D)
	ln -sf librdmaresolve.so $(OUT)/librdmaresolve.so.0
	$(CC) -shared -nostdlib -x c /dev/null -Wl,-soname,librdmacm-stock.so.1 -o $(@D)/librdmacm-stock.so.1
	$(CC) -shared -nostdlib -x c /dev/null -x none -Wl,-soname,librdmacm.so.1,--version-script,$<,--no-as-needed \
		$(OUT)/librdmaresolve.so $(@D)/librdmacm-stock.so.1 -Wl,-rpath,'$$ORIGIN:$$ORIGIN/..' -o $@
	ln -sf $(STOCK) $(@D)/librdmacm-stock.so.1
	ln -s librdmacm.so.1 $(@D)/librdmacm.so

header:
	WRITE_HEADER=1 $(CARGO) test --locked --test header

setup:
	capi-tests/setup linux-headers-$(OLD_KERNEL)-amd64

demo: setup
	$(MAKE) all test-programs
	capi-tests/lab/lab --nodes 256 --cold capi-tests/demo

test: setup
	$(MAKE) -j2 all test-programs bench-programs
	$(MAKE) deb rpm
	$(MAKE) -j2 lab-tests rust-test-programs
	capi-tests/build-systems
	$(CARGO) test --locked --workspace

lab-tests:
	capi-tests/run capi-tests/scenarios/*.sh kernel@$(OLD_KERNEL)

# They are built in the time that the lab leaves over.
rust-test-programs:
	MAKEFLAGS= nice -n 19 $(CARGO) test --locked --workspace --no-run

bench: setup
	$(MAKE) all test-programs bench-programs
	$(CARGO) build --release --locked --target-dir target -p rdmaresolve-simulator --bins -p rdmaresolve-drivers --examples
	benches/run $(OLD_KERNEL) newest

# Every seventh fault, or with MUTANTS=1 all of them. A fault counts as caught if a test of the engine
# fails or hangs.
MUTANTS ?= 7
mutants:
	$(CARGO) mutants --version || $(CARGO) install --locked cargo-mutants
	-$(CARGO) mutants --package rdmaresolve-engine --profile mutants --exclude fixtures.rs --exclude rig.rs --output target \
		--shard 0/$(MUTANTS) --sharding round-robin --timeout 8
	cd target/mutants.out && caught=$$(cat caught.txt timeout.txt | wc -l) && all=$$((caught + $$(wc -l <missed.txt))) && \
		echo "$$caught of $$all caught" && [ $$all -ge 100 ] && [ $$((10 * caught)) -ge $$((9 * all)) ]

lint: setup
	$(CARGO) fmt --all --check
	$(CARGO) check --locked --workspace
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	shellcheck -x $$(git grep -lE '^(#!/bin/bash|# shellcheck shell=)')

clean:
	rm -rf target

include capi-tests/programs.mk capi-tests/extended.mk packaging/install.mk
