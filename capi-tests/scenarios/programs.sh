# shellcheck shell=bash
# Unmodified programs, and every form of call, with three kinds of librdmacm.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

set_up() {
    ip address add fd00::1/64 dev ib0 nodad
    ip -n server address add fd00::2/64 dev ib0 nodad
    add_roce_port
}

symbolic() { VARIANT=(LD_LIBRARY_PATH="$T/symbolic"); }
plugin() { VARIANT=(as-plugin); }
passes_traffic() {
    pair 'rping -s -C 3 -V' rping -c -a server -C 3 -V
    pair rdma_server rdma_client -s server
    pair 'ucmatose -C 5' ucmatose -s server -C 5
    pair 'udaddy -C 5' udaddy -s server -C 5
    pair 'rstream -S 1024 -C 5 -I 2 -T v' rstream -s server -S 1024 -C 5 -I 2 -T v
    pair 'rstream -S 1024 -C 5 -I 2 -T v -T n' rstream -s server -S 1024 -C 5 -I 2 -T v -T n -T r
    pair 'cmtime -c 20' cmtime -s server -c 20
    pair 'ib_write_bw -R -n 20 -F' ib_write_bw -R -n 20 -F -d vib0 198.18.0.2
}
test_debians_programs() { passes_traffic; }
test_debians_programs_symbolic() { symbolic; passes_traffic; }
test_debians_programs_plugin() { plugin; passes_traffic; }

roce_listens() { rdma resource show cm_id | grep -q LISTEN; }
test_roce_keeps_the_kernels_routes() {
    local variant
    for variant in : symbolic plugin; do
        $variant
        start server rping -s -a 10.9.0.1 -C 3 -V
        eventually roce_listens
        reset_count
        ours /usr/bin/rping -c -a 10.9.0.1 -C 3 -V
        wait $!
    done
    start_probe
    has "$(ask route 10.9.0.1 1)" "hops=64"
    says "family=2 source=none route=0 connect=0" shape 10.9.0.1 1
    says "route_hits=0 sa_queries=0" counters
    same "$(count)" 0
}

equals_the_sas_record() {
    local path
    path=$(truth 1)
    same "$(ours $T/probe keep server 7471)" "$path"
    same "$(ours $T/probe keep "$(gid 1)" 7471 gid)" "$path"
    same "$(ours $T/probe keep fd00::2 7471 udp)" "$path"
    start_probe "${AS_USER[@]}" LD_PRELOAD="$LIBRARY" "${VARIANT[@]}" $T/probe
    eventually says "family=2 source=198.18.0.1 route=72 connect=0" shape server 7471
}
test_route_equals_the_sas_record() { equals_the_sas_record; }
test_route_equals_the_sas_record_symbolic() { symbolic; equals_the_sas_record; }
test_route_equals_the_sas_record_plugin() { plugin; equals_the_sas_record; }

hits_are_free() {
    local expected
    expected=$(stock $T/peers 500 7471 same)
    ours $T/probe route server 7471
    reset_count
    same "$(ours $T/peers 500 7471 same | cut -d' ' -f1)" "${expected% *}"
    ours $T/probe route server 7471 sync
    same "$(count)" 0

    user strace -o calls -E LD_PRELOAD="$LIBRARY" env "${VARIANT[@]}" $T/lists warm-calls
    has "$(grep -A1 begin-mark /run/out/calls)" end-mark
}
test_hits_need_no_sa_and_no_system_call() { hits_are_free; }
test_hits_need_no_sa_and_no_system_call_symbolic() { symbolic; hits_are_free; }
test_hits_need_no_sa_and_no_system_call_plugin() { plugin; hits_are_free; }

matches_stock() {
    [[ -s /run/matrix ]] || user matrix >/run/matrix
    ours "$1" >/run/out/matrix
    diff <(sed '$d' /run/matrix) <(sed '$d' /run/out/matrix)
    at_most 100 "$(sed -n '$s/routes //p' /run/out/matrix)"
}
test_results_match_stock() {
    matches_stock $T/matrix
    note "$(wc -l </run/matrix) calls, $(tail -1 /run/out/matrix)"
}
test_results_match_stock_symbolic() { symbolic; matches_stock $T/matrix; }
test_results_match_stock_plugin() { plugin; matches_stock $T/matrix; }

test_answers_where_stock_has_none() { ours lists defined; }
test_no_device_is_enodev() { unshare -n env LD_PRELOAD="$LIBRARY" lists no-device; }

test_clean_under_asan() {
    matches_stock $T/asan/matrix
    ours $T/asan/lists ownership
    ours RDMARESOLVE_AF_IB_FIRST=yes $T/asan/lists ownership
    ours $T/asan/lists defined
    ours $T/asan/peers 50 1 same batch
    ours $T/asan/waiting idle-asker
    start_listener server 0.0.0.0
    printf '%s\n' 'keep server 7471' reconnect 'inject server 7471' 'connect server 9 sync' | ours $T/asan/probe
}
