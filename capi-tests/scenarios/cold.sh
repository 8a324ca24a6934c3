# shellcheck shell=bash
# A host that knows no neighbour, under a busy SA. Every path query counts, IPoIB's too.
# Nodes: 1024 --cold, CPUs: 2

source capi-tests/harness.sh
source capi-tests/job.sh

OURS=LD_PRELOAD=$LIBRARY

test_the_default_neighbour_table_is_too_small() {
    exits 0 rdmaresolve doctor
    has "$output" "too small for a fabric of 10"
    sysctl -qp packaging/examples/sysctl.conf
    exits 0 rdmaresolve doctor
    lacks warning
}

test_the_preload_alone_cannot_save_ipoibs_queries() {
    sysctl -qp packaging/examples/sysctl.conf
    sa 'rate 200'
    job resolved=100 4 0 "$OURS" rank 4 100 2000
    eventually ipoib_has_asked 100
    note "$(count) queries of ours and $(count path_ipoib) of IPoIB's"
    at_most "$(count)" 150
}
ipoib_has_asked() { at_most "$1" "$(count path_ipoib)"; }

test_after_roots_warm_another_users_job_asks_nothing() {
    forget_neighbours
    sa 'rate 50'
    start_service
    eventually logged service 'QoS is off'
    reset_count
    exits 0 rdmaresolve warm 'node[4-1003]'
    note "$output; the SA saw $(count path_get) queries and $(count path_table) for a table"
    at_most 1000 "$(ip -4 neighbour show dev ib0 | grep -c lladdr)"
    job resolved=1000 4 1 "$OURS" rank 4 1000 2000 PORT
    same "$(count path_get) $(count path_table)" "0 0"
}

test_with_the_service_arp_costs_the_sa_nothing() {
    start_service --fetch-now
    eventually logged service loaded
    forget_neighbours
    sa 'rate 50'
    job resolved=200 4 1 "$OURS" rank 4 200 2000 PORT
    same "$(count path_get) $(count path_table)" "0 0"
    at_most 200 "$(rdmaresolve stats --json | jq .system.route_hits)"
}
