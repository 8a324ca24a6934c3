# shellcheck shell=bash
# The packages that `make dist` builds, the last release beside this one, and the monitoring.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

set_up() {
    mkdir /run/released
    cp target/released/target/release/{librdmaresolve.so,rdmaresolve} /run/released
}

test_the_last_release_works_beside_this_one() {
    start old /run/released/rdmaresolve serve
    eventually logged old loaded
    has "$(user rdmaresolve doctor)" "another version is running"
    same "$(ours probe route node9 1)" "$(truth 9)"
    start_probe "${AS_USER[@]}" LD_PRELOAD=/run/released/librdmaresolve.so probe
    cached node9 1
    pkill -x rdmaresolve
    start_serving_when_free
    reset_count
    cached node10 1
    same "$(count)" 0
    stop_sm; renumber 9; start_sm
    within 1000 gives "$(truth 9)" node9 1
    same "$(ours probe route node9 1)" "$(truth 9)"
}
start_serving_when_free() { eventually flock -n /run/rdmaresolve/lock true && start_serving; }

# Debian's rdma-core needs a later glibc, so this is conda-forge's, with the lab's adapter's provider.
test_the_archive_runs_on_glibc_2_28() {
    local old=/run/old
    mkdir $old
    tar -C $old -xf target/dist/rdmaresolve-*-x86_64.tar.gz
    cp -a target/cross-tools/x86_64-conda-linux-gnu/sysroot/lib64 $old/glibc
    ON_2_28=("$old/glibc/ld-linux-x86-64.so.2" --library-path "$old/glibc:$PWD/target/rdma-core/lib")
    has "$("${ON_2_28[@]}" $old/glibc/libc.so.6)" "version 2.28"
    exits 0 env LD_PRELOAD=$old/usr/local/lib/librdmaresolve.so.0 "${ON_2_28[@]}" $T/probe-2.28 <<<$'keep node5 1\nroute node5 1\ncounters'
    has "$output" "$(truth 5; truth 5; echo route_hits=1 sa_queries=1)"
    has "$("${ON_2_28[@]}" $old/usr/local/bin/rdmaresolve query --verify node6)" "matches a fresh answer"
}

test_promtool_accepts_the_metrics_and_the_rules() {
    PATH=$PWD/target/prometheus/usr/bin:$PATH
    start_serving
    ours peers 5 1
    rdmaresolve stats --prometheus | promtool check metrics
    promtool check rules packaging/examples/alerts.yml
    promtool test rules capi-tests/extended/alerts.yml
}
