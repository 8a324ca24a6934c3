# shellcheck shell=bash
# The service on the largest fabric that it is meant for.
# Nodes: 40000, CPUs: 1

source capi-tests/harness.sh

test_a_job_asks_nothing_of_a_busy_sa() {
    local paths memory
    paths=$(stock rank 39000 1000 60000 | cut -d' ' -f1,2)
    start_service --fetch-now
    within 120000 logged service 'loaded 40... paths'
    sa 'rate 1'
    reset_count
    has "$(ours rank 39000 1000 2000)" "$paths "
    same "$(count) $(count path_table)" "0 0"
    memory=$(service_memory)
    note "the service took at most $memory kB, its table included"
    at_most "$memory" 16000
}

# starts_from PORTS: from a map of the first so many, under an SA that gives no tables.
starts_from() {
    local paths memory
    paths=$(stock rank 3000 200 60000 | cut -d' ' -f1,2)
    awk -v most="$1" '!/^fe80/ || ($4 && ++ports <= most)' /run/made.map >/run/fabric.map
    sa 'drop table'
    RDMARESOLVE_MAP=/run/fabric.map start_service
    eventually logged service 'read a map'
    reset_count
    has "$(ours rank 3000 200 20000)" "$paths "
    logged service 'samples agree with the map'
    at_most "$(count path_get)" 10
    memory=$(service_memory)
    note "$(grep -o 'read a map.*' /run/out/service.log); the service took at most $memory kB, its table included"
    at_most "$memory" 20000
}
test_a_map_of_them_all() {
    # Asking them all by ARP would take the emulated CPU many minutes. A node's address follows from its GUID.
    rdmaresolve map node5 | awk '/^fe80::2:c903:0:/ {
        node = 0
        for (i = 16; i <= length($1); i++) node = 16 * node + index("123456789abcdef", substr($1, i, 1))
        if (NF == 3) $0 = sprintf("%s 198.18.%d.%d 0x2", $0, node / 256, node % 256)
    } { print }' >/run/made.map
    starts_from 40000
}
test_a_map_of_a_tenth() { starts_from 4000; }
