# The C programs of the tests and the benchmark.

TESTS := target/capi-tests
TEST_CC = mkdir -p $(@D) && $(CC) -std=gnu11 -O2 -g -Wall -Wextra -Werror -pthread -Iinclude -o $@
COMMON := capi-tests/programs/common.c capi-tests/programs/common.h include/rdmaresolve.h
SANITIZED := probe matrix peers lists waiting addresses rank
WITH_COMMON := $(SANITIZED) listener threads host soak limits set-alias eavesdrop
ALONE := as-plugin make-symbolic by-dlopen fake-ibacm

.PHONY: test-programs bench-programs
test-programs: $(addprefix $(TESTS)/,$(WITH_COMMON) $(ALONE) $(SANITIZED:%=asan/%) constructor.so misread.so)

$(WITH_COMMON:%=$(TESTS)/%): $(TESTS)/%: capi-tests/programs/%.c $(COMMON)
	$(TEST_CC) $(filter %.c,$^) -lrdmacm -Wl,--as-needed -libumad

$(TESTS)/constructor.so: capi-tests/programs/constructor.c $(COMMON)
	$(TEST_CC) -fPIC -shared $(filter %.c,$^) -lrdmacm

$(TESTS)/misread.so: capi-tests/programs/misread.c
	$(TEST_CC) -fPIC -shared $<

$(TESTS)/asan/%: capi-tests/programs/%.c $(COMMON)
	$(TEST_CC) -fsanitize=address -static-libasan $(filter %.c,$^) -lrdmacm

$(ALONE:%=$(TESTS)/%): $(TESTS)/%: capi-tests/programs/%.c capi-tests/programs/dynamic.h
	$(TEST_CC) -rdynamic $<

bench-programs: $(addprefix target/bench/,hits load routes shapes libempty.so)

target/bench/hits target/bench/load: target/bench/%: benches/%.c
	$(TEST_CC) -rdynamic $<

target/bench/routes target/bench/shapes: target/bench/%: benches/%.c $(COMMON)
	$(TEST_CC) $(filter %.c,$^) -lrdmacm

target/bench/libempty.so:
	mkdir -p $(@D) && rustc --crate-type cdylib -O -C lto -C strip=debuginfo -o $@ - </dev/null
