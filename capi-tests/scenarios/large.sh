# shellcheck shell=bash
# The service on a large fabric.
# Nodes: 10000, CPUs: 1

source capi-tests/harness.sh

test_it_waits_its_turn_and_serves_on_demand() {
    reset_count
    start_service
    eventually logged service 'will fetch all paths'
    note "$(grep -o 'will fetch.*' /run/out/service.log)"
    same "$(stock probe route node9000 1)" "$(stock probe route node9000 2)"
    same "$(rdmaresolve stats --json | jq -c '.system | [.route_misses <= 1, .route_hits >= 1]')" "[true,true]"
}

test_told_to_fetch_at_once_it_loads_every_path() {
    local memory
    start_service --fetch-now
    within 120000 logged service 'loaded 10158 paths'
    memory=$(awk '/^(VmHWM|RssShmem)/ { m[$1] = $2 } END { print m["VmHWM:"] - m["RssShmem:"] }' "/proc/$SERVICE/status")
    memory=$((memory + $(du -k /run/rdmaresolve/paths.v2 | cut -f1)))
    note "$memory kB, with the whole table"
    at_most $memory 31250
    reset_count
    same "$(ours probe route node9999 1)" "$(truth 9999)"
    same "$(count)" 0
}
