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
