# shellcheck shell=bash
# The service on a large fabric.
# Nodes: 10000, CPUs: 1

source capi-tests/harness.sh

export RDMARESOLVE_SERVICE_TTL=15

# costs MOST_QUERIES FIRST COUNT: a job to these peers gets stock's paths.
costs() {
    reset_count
    exits 0 ours rank "$2" "$3" 20000
    has "$output" "$(<"/run/out/paths-$2") "
    note "$3 peers: $(count) queries and $(count path_table) for a table"
    at_most $(($(count) + $(count path_table))) "$1"
}

test_demand_fills_a_table_that_lasts() {
    local job
    for job in '4 4000' '5000 1000' '7000 1000'; do
        # shellcheck disable=SC2086
        stock rank $job 60000 | cut -d' ' -f1,2 >"/run/out/paths-${job% *}"
    done
    start_service
    eventually logged service 'will fetch all paths'
    costs 1500 4 4000
    logged service 'loaded 10158 paths'
    note "the service took at most $(service_memory) kB, its table included"

    within 60000 is_older_than $((2 * RDMARESOLVE_SERVICE_TTL))
    costs 20 5000 1000
    kill "$SERVICE"
    wait "$SERVICE"
    start_service
    eventually logged service 'a sample agrees'
    costs 20 7000 1000

    reset_count
    replug 9
    eventually has_path 9
    same "$(count reports)" 0
}
is_older_than() { sleep 1 && at_most "$1" "$(rdmaresolve stats --json | jq '.system.table_age_seconds | floor')"; }
