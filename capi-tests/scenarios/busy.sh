# shellcheck shell=bash
# Jobs that start while the SA is busy, guarded or silent.
# Nodes: 256, CPUs: 2

source capi-tests/harness.sh
source capi-tests/job.sh

OURS=LD_PRELOAD=$LIBRARY
PATHS=$(stock rank 4 200 20000 | cut -d' ' -f1)

# starts MOST_QUERIES TIMEOUT [VARIABLE...]: 8 processes get stock's paths to 200 peers.
starts() {
    job "$PATHS resolved=200" 8 0 "${@:3}" rank 4 200 "$2"
    note "$(count) queries, $(slowest ms) ms"
    at_most "$(count)" "$1"
}
test_50_replies_a_second() { sa 'rate 50'; starts 260 2000 "$OURS"; }
test_a_short_timeout() { sa 'rate 120'; starts 300 500 "$OURS"; }
test_a_distant_sa() { sa 'latency 300'; starts 300 2000 "$OURS"; }
test_an_sa_that_loses_queries() { sa 'rate 200' 'latency 20' 'lose 9'; starts 300 2000 "$OURS"; }

test_with_the_service() {
    sa 'rate 50'
    start_service
    eventually logged service loaded
    starts 0 2000 "$OURS"
}

test_with_the_service_behind_a_guard() { start_service_behind_a_guard 'rate 50'; starts 260 2000 "$OURS"; }
test_the_service_alone_paces_stock_programs() { start_service_behind_a_guard 'rate 100'; starts 260 2000; }

two_users() {
    local other gate
    mkfifo -m 644 /run/other-gate
    exec {gate}<>/run/other-gate
    start other setpriv --reuid 1001 --regid 1001 --clear-groups env GATE=/run/other-gate "$OURS" rank 4 200 2000 {gate}>&-
    other=$!
    eventually logged other ready
    start_job 4 0 "$OURS" rank 4 200 2000 {gate}>&-
    exec {gate}>&-
    rm /run/other-gate
    finish_job "$PATHS resolved=200"
    wait $other
    logged other "$PATHS resolved=200"
    note "$(count) queries"
    at_most "$(count)" "$1"
}
# Users cannot trust each other's tables, so only the service lets them share.
test_two_users() { sa 'rate 100'; two_users 440; }
test_two_users_with_the_service() { start_service_behind_a_guard 'rate 100'; two_users 260; }

test_a_silent_sa_fails_each_id_once_for_few_queries() {
    sa 'drop path'
    job "resolved=0 timed_out=30" 8 0 "$OURS" rank 4 30 2000
    note "$(count) queries, the last error after $(slowest longest) ms"
    at_most "$(count)" 100
}

test_a_program_that_fetches_its_events_late_holds_nobody_up() {
    sa 'latency 300'
    reset_count
    start late "${AS_USER[@]}" "$OURS" rank 4 1 20000 gap=100000
    eventually logged late asking
    exits 0 ours rank 4 2 20000
    note "$output"
    has "$output" resolved=2
    same "$(count)" 2
}

all_stopped() { [[ $(ps -o state= "${RANKS[@]}" | xargs) == "T T" ]]; }
test_a_suspended_job_resolves_everything() {
    sa 'latency 400'
    start_job 2 0 "$OURS" rank 4 10 2000 stop
    eventually all_stopped
    # The suspension, which outlasts every timeout.
    sleep 3
    kill -CONT "${RANKS[@]}"
    finish_job "resolved=10"
    at_most "$(count)" 15
}

test_a_reply_that_comes_too_late_serves_the_retry() {
    sa 'latency 1500'
    RDMARESOLVE_TTL=600 start_probe
    says "route failed: ETIMEDOUT" route node9 1 timeout=200
    eventually is_cached
    sa 'drop path'
    has "$(ask route node9 1)" "dgid=$(gid 9) "
}
is_cached() { has "$(user rdmaresolve cache)" "$(gid 9)"; }

test_ids_go_before_lookups_that_no_id_waits_for() {
    sa 'rate 20'
    reset_count
    start warm "${AS_USER[@]}" rdmaresolve warm 'node[4-235]'
    eventually asked_at_least 5
    has "$(ours rank 240 10 2000)" resolved=10
    at_most "$(count)" 150
}

# On an emulated CPU a tenth of a second can pass before anything has run, so it may take another try.
test_threads_with_short_timeouts_share_one_query() { sa 'latency 10'; eventually threads_share; }
threads_share() {
    rm -rf /dev/shm/rdmaresolve-*
    reset_count
    ours waiting short-timeouts && same "$(count)" 1
}

test_an_error_reaches_an_id_that_is_destroyed_or_moved_meanwhile() { sa 'drop path'; ours $T/asan/waiting posted-errors; }
