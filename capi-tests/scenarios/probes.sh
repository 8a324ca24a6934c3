# shellcheck shell=bash
# A cached path is used only once its peer has confirmed it.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

# Neither time nor a trap can explain what these tests see.
export RDMARESOLVE_TTL=60
set_up() { echo 1 >/sys/module/vib/parameters/fail_fast; }

begin() {
    sa 'drop report'
    if [[ ${1:-} == served ]]; then
        start_serving
    fi
    start_probe
}

unplugged_peer() {
    local began
    begin "$@"
    start_listener spare 0.0.0.0
    says "$(truth 3)" connect spare 7471
    echo down 3 >/proc/vib
    eventually has_no_path 3
    outlast_sighting
    began=$(now_ms)
    says "route failed: EINVAL" route spare 7471
    note "the error took $(($(now_ms) - began)) ms"
    echo up 3 >/proc/vib
    eventually has_path 3
    says "$(truth 3)" connect spare 7471
    same "$(rdmaresolve stats --json | jq '[.users[], .system // {} | .probes_caught] | add >= 1')" true
}
test_an_unplugged_peer_fails_as_with_stock() { unplugged_peer; }
test_an_unplugged_peer_fails_as_with_stock_served() { unplugged_peer served; }

swap_lids() {
    local first second
    first=$(printf '0x0002c903%08x' $(($1 + 1))) second=$(printf '0x0002c903%08x' $(($2 + 1)))
    echo 'no_clients_rereg TRUE' >/run/quiet
    stop_sm
    sed -i "s/^$first/swapped/; s/^$second/$first/; s/^swapped/$second/" /run/opensm/guid2lid
    replug "$1"; replug "$2"
    start_sm -F /run/quiet
}

moved_peer() {
    local move old
    begin "$@"
    start_listener server 0.0.0.0
    for move in 'move_quietly 1' 'swap_lids 1 3' 'swap_lids 1 9'; do
        old=$(ask connect server 7471)
        $move
        outlast_sighting
        [[ $old == sgid* && $old != "$(truth 1)" ]]
        says "$(truth 1)" connect server 7471
    done
}
test_a_moved_peer_connects_at_the_first_try() { moved_peer; }
test_a_moved_peer_connects_at_the_first_try_served() { moved_peer served; }

closed_port() {
    local path
    begin "$@"
    path=$(ask keep node9 1)
    reset_count
    for _ in {1..100}; do says "connect failed: ECONNREFUSED" connect server 9; done
    note "$(count) queries"
    at_most "$(count)" 3
    gives_from_cache "$path" node9 1
    same "$(user rdmaresolve stats --json | jq .user.invalidations)" 0
}
test_a_closed_port_voids_nothing() { closed_port; }
test_a_closed_port_voids_nothing_served() { closed_port served; }

sa_outage() {
    local path
    export RDMARESOLVE_TTL=1 RDMARESOLVE_SERVICE_TTL=2
    begin "$@"
    start_listener server 0.0.0.0
    path=$(truth 1)
    says "$path" connect server 7471
    kill -STOP "$(</run/opensm.pid)"
    # The outage, which outlasts both.
    sleep 3
    says "$path" connect server 7471
    same "$(user rdmaresolve stats --json | jq '.user.grace_routes + .system.grace_routes >= 1')" true
    same "$(ours RDMARESOLVE_GRACE=0 probe route server 7471 | sed 's/sgid.*/served/')" "${2:-route failed: ETIMEDOUT}"
}
test_a_known_peer_connects_through_an_sa_outage() { sa_outage; }
test_a_known_peer_connects_through_an_sa_outage_served() { sa_outage served served; }

test_a_peer_that_answers_no_probe_still_works() {
    begin
    echo mute 9 >/proc/vib
    trap 'echo unmute 9 >/proc/vib' EXIT
    says "$(truth 9)" route node9 1
    outlast_sighting
    reset_count
    says "$(truth 9)" route node9 1
    same "$(probes) $(count)" "1 1"
}

# confirmed HOST PORT [OPTIONS]: a second route costs one probe and no query.
confirmed() {
    local path
    path=$(stock probe route "$@")
    has "$path" sgid=
    says "$path" route "$@"
    eventually costs_one_probe "$path" "$@"
}
costs_one_probe() {
    outlast_sighting
    reset_count
    says "$1" route "${@:2}" && same "$(probes) $(count)" "1 0"
}

test_a_probe_leaves_no_trace_on_its_peer() {
    begin
    dmesg -C
    start udp ip netns exec server udaddy
    eventually listening server $!
    start_listener server 0.0.0.0
    cat /run/out/{udp,listener-server}.log >/run/out/before
    confirmed server 7471
    confirmed server 7174 udp
    confirmed client 7471
    start_serving
    confirmed server 7472
    confirmed client 7472
    same "$(dmesg)" ""
    cat /run/out/{udp,listener-server}.log | diff - /run/out/before
    same "$(ip netns exec server rdma resource show cm_id | grep -vc LISTEN)" 0
}

test_one_probe_serves_all_ports_and_processes() {
    begin
    says "$(truth 9)" route node9 1
    says "$(truth 9)" route node9 2
    eventually one_probe_serves_both
}
one_probe_serves_both() {
    outlast_sighting
    reset_count
    ours probe route node9 1 && ask route node9 2 && same "$(probes) $(count)" "1 0"
}

test_every_way_to_a_route_confirms_it() {
    begin
    start_listener server 0.0.0.0
    ask keep server 7471
    move_quietly 1
    outlast_sighting
    says "$(truth 1)" reconnect
    move_quietly 1
    outlast_sighting
    says "$(truth 1)" inject server 7471
    move_quietly 1
    outlast_sighting
    says "$(truth 1)" inject-and-connect server 7471
}

test_a_users_report_empties_nothing() {
    begin served
    ask hold node8 1
    echo down 8 >/proc/vib
    trap 'echo up 8 >/proc/vib' EXIT
    eventually has_no_path 8
    kill -STOP "$SERVICE"
    says "connect failed: ETIMEDOUT" use
    echo up 8 >/proc/vib
    eventually has_path 8
    reset_count
    kill -CONT "$SERVICE"
    eventually asked_at_least 1
    same "$(rdmaresolve cache --json | jq 'map(select(.source == "system")) | length')" 18
}

test_query_shows_the_confirmation() {
    user rdmaresolve query node9
    outlast_sighting
    exits 0 user rdmaresolve query node9
    has "$output" "confirm  the peer answers at LID $(truth 9 | field dlid)  (probe, "
    move_quietly 9
    outlast_sighting
    exits 0 user rdmaresolve query node9
    has "$output" "confirm  the peer has moved: LID $(truth 9 | field slid) -> $(truth 9 | field dlid), "
}

test_a_limited_member_a_child_partition_and_lmc() {
    printf '%s\n' 'Default=0x7fff,ipoib : ALL=full, 0x0002c90300000001=limited;' \
        'a=0x0123,ipoib : 0x0002c90300000001=limited, 0x0002c90300000002=full;' >/run/partitions
    stop_sm; rm /run/opensm/guid2lid; start_sm -l 1 -r -P /run/partitions
    add_partition 8123 10.2.0.1; add_partition 8123 10.2.0.2 -n server
    eventually resolves 10.2.0.2 1
    same "$(cat /sys/class/infiniband/vib0/ports/1/{lid_mask_count,pkeys/0} | xargs)" "1 0x7fff"
    begin
    confirmed server 1
    confirmed node9 1
    confirmed 10.2.0.2 1
    start_serving
    for peer in server node9 10.2.0.2; do confirmed $peer 2; done
}
