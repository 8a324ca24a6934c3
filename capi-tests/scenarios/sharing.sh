# shellcheck shell=bash
# One query for each peer without the service, and none with it.
# Nodes: 1024, CPUs: 2

source capi-tests/harness.sh
source capi-tests/job.sh

PATHS=$(stock peers 1000 1 | cut -d' ' -f1)
TABLE=/dev/shm/rdmaresolve-1000/$TABLE_FILE
OURS=LD_PRELOAD=$LIBRARY

test_cmtime_asks_once() {
    start server ip netns exec server cmtime -c 200
    eventually listening server $!
    reset_count
    ours cmtime -s server -c 200
    note "$(count path_get) queries"
    at_most "$(count path_get)" 3
}

shares_queries() {
    job "$PATHS" 16 "$@"
    note "$(count) queries"
    at_most "$(count)" 1100
}
test_16_processes_share_1000_queries() { shares_queries 0 "$OURS" peers 1000 PORT; }
test_so_do_those_that_ask_for_all_at_once() { shares_queries 0 "$OURS" peers 1000 PORT batch; }
test_and_with_qos_off_on_ports_of_their_own() { shares_queries 1 "$OURS" RDMARESOLVE_QOS=off peers 1000 PORT; }

# one_probe_a_peer_and_second SINCE_MS
one_probe_a_peer_and_second() {
    local took=$(($(now_ms) - $1))
    note "$(probes) probes in $took ms"
    at_most "$(probes)" $((1000 * (1 + took / 1000)))
}

test_a_full_user_table_costs_probes_and_no_query() {
    local opened
    ours RDMARESOLVE_TTL=600 rank 4 1000 20000
    start_job 16 0 "$OURS" RDMARESOLVE_TTL=600 peers 1000 PORT
    opened=$(now_ms)
    finish_job "$PATHS"
    one_probe_a_peer_and_second "$opened"
    at_most 1 "$(probes)"
    same "$(count)" 0
}

test_killed_and_stopped_processes_hold_nobody_up() {
    local victim signals=(KILL STOP)
    RANDOM=1
    start_job 16 0 "$OURS" peers 1000 PORT
    for victim in {0..9}; do
        until asked_at_least $((victim * 80 + RANDOM % 80)); do :; done
        kill "-${signals[victim % 2]}" "${RANKS[victim]}" || true
    done
    finish_job "$PATHS" {10..15}
    kill -CONT "${RANKS[1]}" || true
    finish_job "$PATHS" 1
}

# The answers are right and come from our cache, whatever became of the file.
still_right() {
    local path
    path=$(truth 5)
    exits 0 ours RDMARESOLVE_LOG=/run/out/calls.log probe <<<$'route node5 1\nroute node5 1\nkeep node5 1\ncounters'
    same "$output" "$path"$'\n'"$path"$'\n'"$path"$'\nroute_hits=1 sa_queries=1'
    [[ $# == 0 ]] || logged calls "$1"
}

test_a_table_of_garbage() {
    ours peers 100 1
    head -c $(($(stat -c %s $TABLE) - 8)) /dev/urandom | dd of=$TABLE bs=64k seek=8 oflag=seek_bytes conv=notrunc
    same "$(ours peers 1000 1 | cut -d' ' -f1)" "$PATHS"
    same "$(ours peers 1000 1 | cut -d' ' -f1)" "$PATHS"
}
test_a_truncated_table() {
    ours peers 100 1
    truncate -s 4096 $TABLE
    still_right "wrong size"
    truncate -s 0 $TABLE
    still_right
}
test_a_table_of_another_version() {
    ours peers 100 1
    printf '\377' | dd of=$TABLE bs=1 seek=7 conv=notrunc
    still_right "another version"
}
test_a_table_that_is_a_symlink() {
    ours peers 100 1
    mv $TABLE /run/out/elsewhere
    user ln -s /run/out/elsewhere $TABLE
    still_right "symbolic link"
}
test_a_table_that_another_user_planted() {
    ours peers 100 1
    chown -R 1001 "${TABLE%/*}"
    chmod -R a+rwX "${TABLE%/*}"
    still_right "belongs to user 1001"
}
test_a_table_that_others_can_write() {
    ours peers 100 1
    same "$(stat -c %a "${TABLE%/*}" $TABLE | xargs)" "700 600"
    chmod 660 $TABLE
    still_right "permissions are unsafe"
}
test_a_full_dev_shm() {
    mount -t tmpfs -o size=1m small /dev/shm
    trap 'umount /dev/shm' EXIT
    still_right "short of space"
}
test_a_file_size_limit() {
    ulimit -f 100
    still_right "File too large"
}

test_the_service_leaves_the_sa_nothing_to_do() {
    local began opened
    reset_count
    began=$(now_ms)
    RDMARESOLVE_TTL=2 start_service
    within 15000 logged service 'loaded 10.. paths'
    note "ready after $(($(now_ms) - began)) ms"
    same "$(count path_table) $(count)" "1 0"

    # Starting the job takes longer than this ttl.
    start_job 16 1 "$OURS" RDMARESOLVE_TTL=2 peers 1000 PORT
    opened=$(now_ms)
    finish_job "$PATHS"
    (($(now_ms) - began > 2000))
    at_most 15000 "$(user rdmaresolve stats --json | jq .user.route_hits)"
    one_probe_a_peer_and_second "$opened"
    same "$(stock peers 1000 9 | cut -d' ' -f1)" "$PATHS"
    same "$(count path_table) $(count)" "0 0"
}

test_warm_takes_a_host_list() {
    export RDMARESOLVE_TTL=600
    reset_count
    has "$(user rdmaresolve warm 'node[4-1003]' --port 1)" "1000 of 1000 hosts resolved"
    same "$(ours peers 1000 1 | cut -d' ' -f1)" "$PATHS"
    at_most "$(count)" 1010
}
