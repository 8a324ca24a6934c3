# shellcheck shell=bash
# Whatever runs under a batch system's limits with stock, runs with us.
# Nodes: 32, CPUs: 2

source capi-tests/harness.sh
source capi-tests/job.sh

TABLE=/dev/shm/rdmaresolve-1000/$TABLE_FILE

set_up() {
    mount -t cgroup2 none /sys/fs/cgroup
    echo +memory +rdma >/sys/fs/cgroup/cgroup.subtree_control
    modprobe veth
    ip link add va type veth peer name vb
    ip link set va up
    ip link set vb up
}

# alike COMMAND: it succeeds with stock and with us, and we took part.
alike() {
    stock "$@"
    rm -f /run/out/calls
    ours RDMARESOLVE_LOG=/run/out/calls "$@"
    grep -q 'route to' /run/out/calls
}

small_shm() {
    mount -t tmpfs -o "size=$1" small /dev/shm
    trap 'umount -l /dev/shm' EXIT
}

test_a_nearly_full_dev_shm_is_left_alone() {
    small_shm 8m
    start segments env MB=7 limits segments
    eventually logged segments started
    for _ in {1..5}; do ours limits routes; done
    kill $!
    same "$(du -sk /dev/shm | cut -f1)" 0
}

test_a_job_that_needs_most_of_dev_shm() {
    small_shm 64m
    alike MB=56 limits one-segment
    [[ -s $TABLE ]]
}

in_cgroup() {
    mkdir "/sys/fs/cgroup/$1"
    echo "$3" >"/sys/fs/cgroup/$1/$2"
    echo $BASHPID >"/sys/fs/cgroup/$1/cgroup.procs"
}

test_a_memory_cgroup() {
    in_cgroup small memory.max 64M
    alike MB=54 limits allocates
    note "the table takes $(du -k $TABLE | cut -f1) kB"
    at_most "$(du -k $TABLE | cut -f1)" 1024
}

test_a_cgroup_that_allows_one_verbs_context() {
    in_cgroup one-context rdma.max 'vib0 hca_handle=1'
    same "$(ours probe <<<$'keep node5 1\nroute node5 1\ncounters' | tail -1)" "route_hits=1 sa_queries=1"
    rm -r "${TABLE%/*}"
    same "$(ours probe <<<$'route node5 1\nroute node5 1\ncounters' | tail -1)" "route_hits=1 sa_queries=1"
    ours host looks-up-first
    ours BY_RSOCKET=1 LD_LIBRARY_PATH="$T/symbolic" host looks-up-first
}

test_mlockall_under_a_limit() { ulimit -l 8192; alike limits locked; }

test_mlockall_holds_little_more_than_with_stock() {
    local stack base with
    for stack in 8192 1048576; do
        ulimit -s $stack
        base=$(limits locked) with=$(LD_PRELOAD=$LIBRARY limits locked)
        note "kB with ulimit -s $stack: stock $base; ours $with"
        at_most $(($(field resident <<<"$with") - $(field resident <<<"$base"))) 3072
        at_most "$(field mapped <<<"$with")" 32768
    done
    [[ -s /dev/shm/rdmaresolve-0/$TABLE_FILE ]]
    note "kB with no RDMA call: stock $(limits locked-without-rdma); ours $(LD_PRELOAD=$LIBRARY limits locked-without-rdma)"
}

test_a_limit_on_address_space() { alike MB=160 prlimit --as=$((256 << 20)) limits allocates; }

test_any_limit_on_descriptors_that_stock_fits_in() {
    local most tried=0
    for most in {5..14} 36 40 44; do
        stock prlimit --nofile="$most" limits routes >/dev/null 2>&1 || continue
        ours prlimit --nofile="$most" limits routes
        tried=$((tried + 1))
    done
    at_most 8 $tried
}

test_a_real_time_thread_that_polls() {
    echo -1 >/proc/sys/kernel/sched_rt_runtime_us
    sa 'latency 100'
    reset_count
    LD_PRELOAD=$LIBRARY limits real-time
    same "$(count)" 2
}

test_128_processes_start_with_no_table() {
    job resolved=1 128 0 LD_PRELOAD="$LIBRARY" rank 4 1 2000
    note "$(count) queries; the longest wait was $(grep -h resolved /run/out/rank-*.log | field longest | sort -n | tail -1) ms"
    at_most "$(count)" 32
}

helper_wakeups() { awk '/^voluntary/ { print $2 }' "$(dirname "$(grep -l rdmaresolve "/proc/$1"/task/*/comm)")/status"; }

# unmoved_by ROUNDS COMMANDS: in each round, `ip` runs the commands for 50 addresses.
unmoved_by() {
    local pid path began wakeups
    for n in {1..50}; do echo "${2//@/10.99.0.$n}"; done >/run/out/changes
    RDMARESOLVE_TTL=600 start_probe
    pid=$!
    path=$(ask keep node5 1)
    began=$(now_ms) wakeups=$(helper_wakeups $pid)
    for ((round = 0; round < $1; round++)); do
        ip -batch /run/out/changes
        says "$path" info node5 1
    done
    wakeups=$(($(helper_wakeups $pid) - wakeups))
    note "$wakeups wake-ups in $(($(now_ms) - began)) ms"
    # Its timer runs four times a second, and more often just after a route.
    at_most $wakeups $((($(now_ms) - began) / 250 + 10))
    same "$(user rdmaresolve stats --json | jq .user.invalidations)" 0
}
test_unrelated_address_changes() { unmoved_by 10 $'address add @/32 dev va\naddress del @/32 dev va'; }
test_unrelated_neighbour_changes() { unmoved_by 50 $'neighbour add @ dev va lladdr 02:00:00:00:00:01\nneighbour del @ dev va'; }

test_a_removed_table_is_made_and_shared_again() {
    RDMARESOLVE_TTL=600 start_probe
    ask route node5 1
    rm -r "${TABLE%/*}"
    PORT=100
    eventually shares_again
}
shares_again() {
    ask route node6 $((++PORT))
    same "$(ours RDMARESOLVE_TTL=600 probe <<<"route node6 $PORT"$'\ncounters' | tail -1)" "route_hits=1 sa_queries=0"
}

test_a_rootless_containers_root_keeps_its_own_name() {
    user unshare -r env LD_PRELOAD="$LIBRARY" probe route node5 1
    same "$(ls /dev/shm)" rdmaresolve-1000
}
