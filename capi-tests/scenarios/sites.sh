# shellcheck shell=bash
# The service on fabrics as sites run them: guarded, partitioned, virtual, and with adapters that come and go.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

served_paths() { rdmaresolve stats --json | jq '.system.paths // 0'; }
is_full() { at_most 16 "$(served_paths)"; }

test_the_table_outlives_the_service_and_the_sm() {
    start_serving
    sa 'drop table'
    kill -KILL "$SERVICE"
    eventually gone "$SERVICE"
    start_service
    eventually logged service 'a sample agrees'
    is_full
    reset_count
    restart_sm
    eventually logged service 'the port or its SM changed'
    eventually is_full
    same "$(ours probe route node9 1)" "$(truth_by_stock 9)"
    at_most "$(count)" 8
}
truth_by_stock() { stock probe route "node$1" 1; }

test_a_sample_that_differs_drops_the_table() {
    start_serving
    kill "$SERVICE"
    wait "$SERVICE"
    echo 'subnet_timeout 16' >/run/other
    restart_sm -F /run/other
    sa 'drop table'
    start_service
    eventually logged service 'a sample differs'
    has "$(ours probe route node9 1)" "life=16 "
    restart_sm
}

test_behind_a_guard_qos_is_followed_with_no_event() {
    export RDMARESOLVE_SERVICE_TTL=3 RDMARESOLVE_TTL=1
    sa 'drop table' 'drop topology' 'drop report'
    start_service
    eventually logged service 'QoS is off'
    start_probe
    has "$(ask route node9 7471) $(stock probe route node9 7471)" "sl=0 "
    write_qos_policy
    echo 'no_clients_rereg TRUE' >/run/quiet
    restart_sm -F /run/quiet -Q -Y /run/qos
    within 4000 all_have_sl 5
    restart_sm
}
all_have_sl() { has "$(ask route node9 7471)" "sl=$1 " && has "$(stock probe route node9 7471)" "sl=$1 "; }

test_behind_a_guard_a_dead_peer_fails_for_everyone() {
    sa 'drop report'
    start_serving
    echo down 9 >/proc/vib
    trap 'echo up 9 >/proc/vib' EXIT
    eventually has_no_path 9
    sa 'drop table' 'drop topology'
    sleep 1
    same "$(stock probe route node9 1)" "route failed: EINVAL"
    same "$(ours probe route node9 2)" "route failed: EINVAL"
}

test_it_overrules_qos_off() {
    export RDMARESOLVE_QOS=off
    write_qos_policy
    restart_sm -Q -Y /run/qos
    start_service
    eventually logged service 'is set, but the SA has QoS on'
    start_probe
    has "$(ask route node9 7472)" "sl=0 "
    has "$(ask route node9 7471)" "sl=5 "
    restart_sm
}

test_a_limited_member_leaves_no_error_in_the_sms_log() {
    echo 'Default=0x7fff,ipoib : ALL=limited, SELF=full, 0x0002c90300000002=full; a=0x0001 : 0x0002c90300000001=full, 0x0002c9030000000a=full;' >/run/partitions
    restart_sm -P /run/partitions
    : >/run/opensm-sm.log
    start_serving
    logged service 'partition 0x8001'
    eventually resolves server 1
    has "$(user rdmaresolve query server)" "system table"
    exits 0 tr -d '\0' </run/opensm-sm.log
    lacks ERR
    restart_sm
}

test_a_peer_behind_a_gateway_fails_at_once() {
    local began
    ip route add 10.55.0.0/16 via 198.18.0.2
    trap 'ip route del 10.55.0.0/16' EXIT
    output=$(stock probe route 10.55.0.9 1)
    start_serving
    start_probe "${AS_USER[@]}" probe
    ask route node5 1
    began=$(now_ms)
    # The timeout would give ETIMEDOUT.
    says "$output" route 10.55.0.9 1
    note "$output after $(($(now_ms) - began)) ms"
    eventually costs_no_query
}
costs_no_query() { reset_count && ask route node6 1 && same "$(count)" 0; }

test_another_listener_is_not_taken_for_ibacm() {
    start other eavesdrop
    eventually logged other joined
    start_serving
    logged service "answering the kernel"
    has "$(user rdmaresolve doctor)" "ibacm: not running"
}

test_killed_it_leaves_another_listener_time_to_answer() {
    local began
    start_serving
    kill -KILL "$SERVICE"
    start other eavesdrop
    eventually logged other joined
    began=$(now_ms)
    stock probe route node5 1
    at_most 1900 $(($(now_ms) - began))
}

test_sighup_and_a_removed_directory() {
    start_serving
    echo 'service_ttl 77' >/etc/rdma/rdmaresolve.conf
    kill -HUP "$SERVICE"
    eventually logged service 'read its settings again'
    eventually is_full
    at_most "$(rdmaresolve cache --json | jq 'map(.seconds_left) | max | floor')" 77
    rm -r /run/rdmaresolve
    eventually is_full
    exits 1 rdmaresolve serve
    has "$output" "already running"
}

test_an_alias_guid() {
    local port=/sys/class/infiniband/vib0/ports/1 alias=fe80::2:c903:7:7 path
    set-alias "$(<$port/lid)" "$(<$port/sm_lid)" 0x0002c90300070007
    eventually grep -q 0007:0007 $port/gids/1
    path=$(stock probe route "$(gid 9)" 1 gid src=$alias)
    has "$path" "sgid=$alias "
    start_probe
    cached "$(gid 9)" 1 gid src=$alias
    start_serving
    same "$(stock probe route "$(gid 9)" 2 gid src=$alias)" "$path"
    reset_count
    same "$(stock probe route "$(gid 9)" 3 gid src=$alias) $(count)" "$path 0"
}

remove_adapter() {
    local began
    began=$(now_ms)
    echo remove 0 >/proc/vib
    echo $(($(now_ms) - began))
}
add_adapter() {
    stop_sm
    echo add 0 "$@" >/proc/vib
    renumber 0
    chmod 666 /dev/infiniband/uverbs*
    ip address add 198.18.0.1/15 dev ib0
    ip link set ib0 up
    ip -batch /run/neighbours
    start_sm
}

test_an_adapter_is_removed_and_added_under_a_running_program() {
    local with_stock with_us
    start_probe "${AS_USER[@]}" probe
    ask route node9 1
    with_stock=$(remove_adapter)
    add_adapter
    start_serving
    RDMARESOLVE_TTL=600 start_probe
    cached node9 1
    with_us=$(remove_adapter)
    note "removal took $with_stock ms with stock and $with_us ms with us"
    add_adapter
    says "$(truth 9)" route node9 1
    cached node9 1
    eventually served_from_lid "$(truth 9 | field slid)"
}
served_from_lid() { has "$(user rdmaresolve query node10)" "LID $1 -> " && has "$(user rdmaresolve query node11)" "system table"; }

# The kernel refuses to send from such a port without a GRH.
test_a_port_that_needs_a_grh() {
    remove_adapter
    add_adapter grh
    start_serving
    reset_count
    has "$(ours probe route node9 1)" "dgid=$(gid 9) "
    same "$(count)" 0
}

# The lab has no router, so the SA refuses. What counts is who asks it.
test_a_peer_beyond_a_router_is_left_to_the_kernel() {
    local source=src=fec0::1:2:c903:0:1 far=fec0::2:2:c903:0:a
    echo 'subnet_prefix 0xfec0000000000001' >/run/prefix
    restart_sm -F /run/prefix
    start_serving
    start_probe
    eventually gives_from_cache_by_gid fec0::1:2:c903:0:a $source
    [[ $(ask counters) == route_hits=[1-9]* ]]
    output=$(rdmaresolve stats --json | jq -c '[.system, .users[] | .route_misses]')
    reset_count
    says "route failed: EINVAL" route $far 1 gid $source
    same "$(count) $(rdmaresolve stats --json | jq -c '[.system, .users[] | .route_misses]')" "1 $output"
}
gives_from_cache_by_gid() { reset_count && has "$(ask route "$1" 1 gid "$2")" "dgid=$1 " && same "$(count)" 0; }
