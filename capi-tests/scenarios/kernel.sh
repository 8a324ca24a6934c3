# shellcheck shell=bash
# What must hold on every kernel: programs connect, jobs get stock's paths, and the service holds no process.
# Nodes: 1024, CPUs: 2

source capi-tests/harness.sh
source capi-tests/job.sh

OURS=LD_PRELOAD=$LIBRARY
PATHS=$(stock rank 4 200 20000 | cut -d' ' -f1)
MISREADING=LD_PRELOAD=$LIBRARY:$T/misread.so

passes_traffic() {
    pair 'rping -s -C 3 -V' rping -c -a server -C 3 -V
    pair rdma_server rdma_client -s server
    pair 'rstream -S 1024 -C 5 -I 2 -T v' rstream -s server -S 1024 -C 5 -I 2 -T v
    pair 'ib_write_bw -R -n 20 -F' ib_write_bw -R -n 20 -F -d vib0 198.18.0.2
}
test_programs_pass_traffic() { note "Linux $(uname -r)"; passes_traffic; }
test_programs_pass_traffic_with_the_service() {
    start_service --fetch-now
    eventually logged service loaded
    passes_traffic
}

test_16_processes_get_stocks_paths_to_1000_peers() {
    job "$(stock peers 1000 1 | cut -d' ' -f1)" 16 0 "$OURS" peers 1000 PORT
    note "$(count) queries"
    at_most "$(count)" 1100
}

busy_job() {
    job "$PATHS resolved=200" 8 0 "$@" rank 4 200 2000
    note "$(count) queries, $(slowest ms) ms"
}
test_a_job_starts_under_a_busy_sa() { sa 'rate 50'; busy_job "$OURS"; at_most "$(count)" 260; }
test_the_service_starts_it_without_the_library() { start_service_behind_a_guard 'rate 50'; busy_job; }

test_a_probe_confirms_a_path() {
    RDMARESOLVE_TTL=600 start_probe
    says "$(truth 1020)" route node1020 1
    eventually is_confirmed_by_a_probe 1020
}
is_confirmed_by_a_probe() {
    local path
    path=$(truth "$1")
    outlast_sighting
    reset_count
    says "$path" route "node$1" 1 && same "$(probes) $(count)" "1 0"
}

test_doctor_and_verify_compare_with_librdmacm() {
    exits 0 user rdmaresolve doctor
    has "$output" "we read a route from this kernel as librdmacm does"
    exits 0 user rdmaresolve query --verify node9
    has "$output" "LID $(truth 9 | field slid) -> $(truth 9 | field dlid), "
    has "$output" "matches a fresh answer"
}

test_a_path_that_we_misread_is_left_to_librdmacm() {
    start server ip netns exec server rping -s -C 3 -V
    eventually listening server $!
    exits 0 user "$MISREADING" RDMARESOLVE_LOG=stderr rping -c -a server -C 3 -V
    has "$output" "is left to librdmacm and the kernel: its source GID is not the one asked for"
    has "$(user "$MISREADING" rank 4 200 2000)" "$PATHS resolved=200"
    same "$(user "$MISREADING" probe info node500 1)" "no route"
    at_most 2 "$(user rdmaresolve stats --json | jq .user.paths_refused)"

    exits 1 user "$MISREADING" rdmaresolve doctor
    has "$output" "the path that we read from this kernel is refused, since its source GID"
    exits 1 user "$MISREADING" rdmaresolve query --verify node501
    has "$output" "the path that we read makes no sense"
}

has_backlog() { at_most "$1" "$(rdmaresolve stats --json | jq '.system.ports["vib0/1"].backlog')"; }
start_backlog() {
    start_service_behind_a_guard 'rate 10'
    start bulk "${AS_USER[@]}" rank 4 1000 60000 gap=0
    BULK=$!
    eventually has_backlog 800
}

# The kernel waits 5 s for the service. The bounds leave a slow guest as long again.
test_a_process_with_routes_at_the_service_can_exit() {
    local began
    start_backlog
    began=$(now_ms)
    kill -KILL "$BULK"
    within 10000 gone "$BULK"
    note "$(($(now_ms) - began)) ms"
}

test_a_hung_service_delays_a_route_and_no_more() {
    local preload
    start_backlog
    kill -STOP "$SERVICE"
    sa idle
    for preload in '' "$LIBRARY"; do
        exits 0 user LD_PRELOAD="$preload" rank 1010 1 2000
        note "$output"
        has "$output" resolved=1
        at_most "$(field longest <<<"$output")" 10000
    done
}

# From Linux 6.17 an agent has 16 places. If lost queries kept theirs, this job would stall and fail.
test_lost_queries_do_not_fill_the_kernels_places() {
    start_service_behind_a_guard 'lose 3'
    job resolved=60 1 0 "$OURS" rank 4 60 2000
    note "$(count) queries, $(slowest ms) ms"
}

test_mlx4_with_sriov_gets_no_probes() {
    local device=/sys/devices/platform/vib.0 entry
    mkdir -p /run/mlx4/vib0/{device,iov}
    for entry in "$device"/infiniband/vib0/*; do [[ $entry == */device ]] || ln -sf "$entry" /run/mlx4/vib0; done
    for entry in "$device"/*; do ln -sf "$entry" /run/mlx4/vib0/device; done
    ln -sfn ../mlx4_core /run/mlx4/vib0/device/driver
    mount --bind /run/mlx4 /sys/class/infiniband
    trap 'umount -l /sys/class/infiniband' EXIT

    has "$(user rdmaresolve doctor)" "mlx4 with SR-IOV mishandles probes"
    start_service --fetch-now
    eventually logged service loaded
    start_probe
    says "$(truth 9)" route node9 1
    outlast_sighting
    reset_count
    says "$(truth 9)" route node9 1
    same "$(probes) $(count)" "0 1"
}
