# shellcheck shell=bash
# A running process beside stock, while the fabric changes.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

# Only events can explain a prompt change.
export RDMARESOLVE_TTL=600

# follows HOST PORT [OPTIONS]: the path has changed, and we give stock's within a second.
follows() {
    local path
    path=$(stock probe route "$@")
    [[ $path != "$OLD" ]] || fail "the path did not change: $path"
    within 1000 gives "$path" "$@"
}
remember() {
    cached "$@"
    OLD=$(ask route "$@")
}

test_sm_restart_moves_a_peers_lid() {
    start_probe
    remember node9 1
    stop_sm; renumber 9; start_sm
    follows node9 1
}

test_own_lid_changes() {
    start_probe
    remember node9 1
    stop_sm; renumber 0; start_sm
    follows node9 1
}

test_sm_fails_over() {
    start_probe
    remember node9 1
    stop_sm; renumber 9; "$LAB/start-sm" spare
    follows node9 1
    restart_sm
}

test_an_idle_process_catches_up() {
    local pid
    start_probe
    pid=$!
    remember node9 1
    eventually grep -q 'Threads:.1$' /proc/$pid/status
    stop_sm; renumber 9; start_sm
    gives "$(truth 9)" node9 1
}

test_a_new_process_ignores_entries_of_an_old_lid() {
    ours probe route node9 1
    stop_sm; renumber 0 9; start_sm
    same "$(ours probe route node9 1)" "$(truth 9)"
}

test_a_peers_address_moves() {
    ip -n server address add 198.18.9.9/15 dev ib0
    eventually resolves 198.18.9.9 1
    eventually resolves spare 1
    start_probe
    remember 198.18.9.9 1
    ip -n server address del 198.18.9.9/15 dev ib0
    ip -n spare address add 198.18.9.9/15 dev ib0
    ip neighbour flush to 198.18.9.9
    follows 198.18.9.9 1
}

test_a_neighbour_entry_is_replaced() {
    local prefix=00:00:00:02:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00
    ip neighbour replace 198.18.9.10 dev ib0 nud permanent lladdr $prefix:08
    start_probe
    remember 198.18.9.10 1
    ip neighbour replace 198.18.9.10 dev ib0 nud permanent lladdr $prefix:09
    follows 198.18.9.10 1
}

test_an_interface_gains_its_address_later() {
    ip -n server address add 10.7.0.2/24 dev ib0
    start_probe
    says "no route" info 10.7.0.2 1
    ip address add 10.7.0.1/24 dev ib0
    eventually resolves 10.7.0.2 1
    within 1000 says "family=2 source=10.7.0.1 route=72 connect=0" shape 10.7.0.2 1
}

test_an_unsignalled_change_lasts_one_ttl() {
    local asked
    RDMARESOLVE_TTL=3 start_probe
    remember node9 1
    asked=$(now_ms)
    move_quietly 9
    OLD=$(truth 9)
    within $((asked + 3000 - $(now_ms))) gives "$OLD" node9 1
}

test_one_failed_connection_ends_an_unsignalled_change() {
    local how
    echo 1 >/sys/module/vib/parameters/fail_fast
    start_listener server 0.0.0.0
    for how in async sync; do
        start_probe "${AS_USER[@]}" LD_PRELOAD="$LIBRARY" LD_LIBRARY_PATH="$T/symbolic" probe
        remember server 7471
        ask hold server 7471 $how
        move_quietly 1
        says "connect failed: ETIMEDOUT" use
        within 1000 says "$(truth 1)" info server 7471
    done
}

test_a_kept_result_connects_by_todays_path() {
    local libraries
    start_listener server 0.0.0.0
    for libraries in /nowhere "$T/symbolic"; do
        start_probe "${AS_USER[@]}" LD_PRELOAD="$LIBRARY" LD_LIBRARY_PATH="$libraries" probe
        OLD=$(ask keep server 7471)
        says "$OLD" reconnect
        stop_sm; renumber 1; start_sm
        [[ $(truth 1) != "$OLD" ]]
        says "$(truth 1)" reconnect
        user rdmaresolve flush
        says "$(truth 1)" inject server 7471
    done
}

test_qos_by_port_and_tos_in_any_order() {
    local -A sl=(['7471']=5 ['7472']=0 ['7472 tos=32']=3 ['7471 udp']=0)
    local order words
    write_qos_policy
    restart_sm -Q -Y /run/qos
    for order in sort 'sort -r'; do
        rm -rf /dev/shm/rdmaresolve-*
        start_probe
        while read -ra words; do
            has "$(ask route node9 "${words[@]}")" "sl=${sl[${words[*]}]} "
            says "$(stock probe route node9 "${words[@]}")" route node9 "${words[@]}"
        done < <(printf '%s\n' "${!sl[@]}" | $order)
        says "route_hits=4 sa_queries=4" counters
    done
    cached node9 7471
    cached "$(gid 9)" 7471 gid
    ask keep node9 7472
    has "$(ask inject node9 7472 tos=32)" "sl=3 "
}

test_partitions_and_a_removed_pkey() {
    local default='Default=0x7fff,ipoib : ALL=full;' limited='b=0x0123,ipoib : 0x0002c90300000001=limited, 0x0002c90300000002=full;'
    printf '%s\n' "$default" 'a=0x0001,ipoib,sl=2 : ALL=full;' "$limited" >/run/partitions
    restart_sm -P /run/partitions
    add_partition 8001 10.1.0.1; add_partition 8001 10.1.0.2 -n server
    add_partition 8123 10.2.0.1; add_partition 8123 10.2.0.2 -n server
    eventually resolves 10.1.0.2 1
    eventually resolves 10.2.0.2 1
    start_probe
    cached server 1
    cached 10.2.0.2 1
    has "$(ask route 10.2.0.2 1)" pkey=0x8123
    remember 10.1.0.2 1

    printf '%s\n' "$default" "$limited" >/run/partitions
    kill -HUP "$(</run/opensm.pid)"
    eventually bash -c '! grep -q 0x8001 /sys/class/infiniband/vib0/ports/1/pkeys/*'
    within 1000 lacks_route 10.1.0.2 1
    has "$(stock probe route 10.1.0.2 1)" " failed: "
}
lacks_route() { says "no route" info "$@" && has "$(ask route "$@")" " failed: "; }

test_lmc_1() {
    start_probe
    stop_sm; rm /run/opensm/guid2lid; start_sm -l 1 -r
    same "$(</sys/class/infiniband/vib0/ports/1/lid_mask_count)" 1
    cached node9 1
}

test_namespaces_with_equal_addresses() {
    local prefix=00:00:00:02:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00 there
    ip neighbour replace 198.18.9.11 dev ib0 nud permanent lladdr $prefix:08
    ip -n server neighbour replace 198.18.9.11 dev ib0 nud permanent lladdr $prefix:09
    there=$(ip netns exec server probe route 198.18.9.11 1)
    ip netns attach client 1
    start_probe env LD_PRELOAD="$LIBRARY" probe
    remember 198.18.9.11 1
    same "$(ip netns exec server env LD_PRELOAD="$LIBRARY" probe keep 198.18.9.11 1)" "$there"

    # This process still sees the first namespace's sysfs, so it may have no route, but never the old one.
    says entered setns server
    says "$there" route 198.18.9.11 1
    [[ $(ask info 198.18.9.11 1) == @("$there"|"no route") ]]
    says entered setns client
    says "$OLD" keep 198.18.9.11 1
}

test_two_rails_and_link_local_scopes() {
    local peer=fe80::202:c903:0:2
    [[ -e /run/netns/client ]] || ip netns attach client 1
    ip netns exec spare rdma dev set vib3 netns client
    ip address add 198.18.0.100/15 dev ib1
    ip link set ib1 up
    eventually resolves $peer%ib1 1
    start_probe
    cached server 1
    cached server 1 src=198.18.0.100
    cached $peer%ib0 1
    cached $peer%ib1 1
    has "$(ask info server 1 src=198.18.0.100) $(ask info $peer%ib1 1)" "sgid=$(gid 3) dgid=$(gid 1) "
    has "$(ask info $peer%ib0 1)" "sgid=$(gid 0) "

    # A container may list a device that it cannot open. The other still works.
    chmod 600 /dev/infiniband/uverbs0
    start_probe
    cached server 1 src=198.18.0.100
}
