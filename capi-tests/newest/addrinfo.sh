# shellcheck shell=bash
# rdma_resolve_addrinfo and RAI_SA, which need Linux 6.18 and rdma-core 60.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

set_up() { SM_LID=$(($(</sys/class/infiniband/vib0/ports/1/sm_lid))) resolve-addrinfo advertise; }

routes_are_cached() {
    local way expected
    export RDMARESOLVE_TTL=600
    for way in by-name by-service by-getaddrinfo; do
        expected=$(stock resolve-addrinfo $way)
        same "$(ours resolve-addrinfo $way)" "$expected"
        reset_count
        same "$(ours resolve-addrinfo $way) $(count)" "$expected 0"
    done
}
test_the_route_that_follows_is_cached() { routes_are_cached; }
test_also_where_librdmacm_binds_its_calls() { VARIANT=(LD_LIBRARY_PATH="$T/symbolic"); routes_are_cached; }
