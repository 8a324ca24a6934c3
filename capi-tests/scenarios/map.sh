# shellcheck shell=bash
# A service that starts from a map, on a host that knows no neighbour.
# Nodes: 1024 --cold, CPUs: 2

source capi-tests/harness.sh
source capi-tests/job.sh

OURS=LD_PRELOAD=$LIBRARY
export RDMARESOLVE_MAP=/run/fabric.map

make_map() { "$LAB/on-node" spare rdmaresolve map "$@"; }
app_solicit() { sysctl -n net.ipv4.neigh.ib0.app_solicit; }
prints() { has "$("${@:2}")" "$1"; }
figure() { rdmaresolve stats --json | jq ".system.$1"; }

set_up() {
    sysctl -qp packaging/examples/sysctl.conf
    stock rank 4 200 20000 | cut -d' ' -f1 >/run/paths
    # saquery asks for a table, which the tests' SA does not give.
    truth 1 >/run/truth.1
    truth 9 >/run/truth.9
    truth 900 >/run/truth.900
    reset_count
    make_map 'node[0-203]' >/run/made.map 2>/run/made.log
    count path_table >/run/made.tables
}

# boot [SED_SCRIPT]: starts the service on a cold host, with the map so changed, under an SA that gives no tables.
boot() {
    sed -E "${1:-}" /run/made.map >$RDMARESOLVE_MAP
    forget_neighbours
    sa 'drop table'
    reset_count
    start_service --verbose
}

test_the_map_has_each_port_and_the_hosts_addresses() {
    note "$(</run/made.log)"
    same "$(</run/made.tables) $(grep -c ' usual 198' /run/made.map)" "1 204"
    has "$(</run/made.map)" "partition 0xffff sl 0 mtu 4096 rate 40 lifetime 18"
    has "$(</run/made.map)" "$(gid 9) $(truth 9 | field dlid) usual 198.18.0.10 0x2"
    at_most 1024 "$(grep -c '^fe80' /run/made.map)"
}

test_hosts_that_do_not_answer_are_named_and_no_half_file_is_left() {
    echo old >/run/out/kept.map
    exits 1 rdmaresolve map --output /run/out/kept.map nonesuch 198.19.9.9 --timeout 1
    same "$(cat /run/out/kept.map; ls -A /run/out)" $'old\nkept.map'
    exits 1 rdmaresolve map --output /run/out/kept.map nonesuch node5
    has "$output" "nonesuch: "
    same "$(grep -c ' usual 198' /run/out/kept.map) $(stat -c %a /run/out/kept.map)" "1 644"
    exits 1 user rdmaresolve map node5
    has "$output" "only root"
}

# A loaded machine can take over a second for a neighbour, after which the kernel broadcasts. The benchmark counts those.
starts_a_job() {
    sa 'rate 5'
    boot
    eventually logged service 'answering the kernel'
    job "$(</run/paths) resolved=200" 8 0 "$@" rank 4 200 10000
    note "$(slowest ms) ms, $(count path_get) queries, $(counter arp_broadcasts) broadcasts, $(counter arp_unicasts) unicasts"
    at_most "$(count path_get)" 40
    at_most 200 "$(counter arp_unicasts)"
}
test_a_job_starts_straight_after_a_boot() { starts_a_job "$OURS"; }
test_and_so_does_one_without_the_library() { starts_a_job; }

test_one_peer_needs_no_broadcast_and_one_that_is_not_listed_gets_it() {
    boot
    eventually logged service 'samples agree with the map'
    same "$(stock probe route node9 1)" "$(</run/truth.9)"
    same "$(counter arp_unicasts) $(figure map_arp_requests) $(figure map_in_use)" "1 1 1"
    same "$(stock probe route node900 1 timeout=900)" "$(</run/truth.900)"
    has "$(rdmaresolve doctor)" "ok       map: "
    at_most "$(figure map_age_seconds)" 1000
}

test_moved_lids_addresses_and_queue_pairs_and_gone_peers() {
    local node expected
    start_listener server 0.0.0.0
    echo 'down 12' >/proc/vib
    eventually has_no_path 12
    expected=$(for node in 1 9 10 11 12; do stock probe route node$node 1; done)
    boot "s/^($(gid 9)) [0-9]+/\\1 777/; s/198.18.0.11 /198.18.0.X /; s/198.18.0.12 /198.18.0.11 /; s/0.X/0.12/; s/(198.18.0.2) 0x[0-9a-f]+/\\1 0x999/"
    eventually logged service 'samples agree with the map'
    same "$(for node in 1 9 10 11 12; do ours probe route node$node 1; done)" "$expected"
    same "$(stock probe connect server 7471)" "$(</run/truth.1)"
    at_most 3 "$(figure map_wrong_guesses)"
    sa idle
    echo 'up 12' >/proc/vib
    eventually has_path 12
}

test_a_map_that_the_sa_does_not_bear_out_is_not_used() {
    boot 's/ sl 0 / sl 3 /'
    eventually logged service 'do not agree with the map'
    same "$(stock probe route node9 1) $(figure map_in_use)" "$(</run/truth.9) 0"
}

has_mtu() { same "$(truth "$1" | field mtu)" "$2"; }
set_mtu() { echo "mtu $1 $2" >/proc/vib && kill -HUP "$(</run/opensm.pid)" && eventually has_mtu "$1" "$3"; }

test_a_slower_link_is_found_by_a_lone_connection_and_by_a_new_map() {
    local paths slower
    set_mtu 9 1024 3
    set_mtu 20 1024 3
    slower=$(truth 9)
    paths=$(stock rank 10 30 20000 | cut -d' ' -f1)
    make_map 'node[0-40]' >/run/new.map
    boot
    eventually logged service 'samples agree with the map'
    within 10000 prints "$slower" ours probe route node9 1
    mv /run/new.map $RDMARESOLVE_MAP
    eventually prints 2 grep -c 'read a map' /run/out/service.log
    eventually prints "$paths" stock rank 10 30 20000
    sa idle
    set_mtu 9 4096 5
    set_mtu 20 4096 5
}

test_arp_goes_on_when_the_service_hangs_is_killed_or_stops() {
    boot
    eventually prints 1 app_solicit
    kill -STOP "$SERVICE"
    has "$(stock rank 9 1 20000 known)" resolved=1
    kill -KILL "$SERVICE"
    has "$(stock rank 10 1 20000)" resolved=1
    rdmaresolve serve --clean-up
    same "$(app_solicit)" 0
    start_service
    eventually prints 1 app_solicit
    kill "$SERVICE"
    eventually gone "$SERVICE"
    same "$(app_solicit)" 0
}

test_a_map_that_others_can_write_or_of_another_fabric_is_refused() {
    boot 's/^fe80::2:c903/fe80::2:c904/'
    eventually logged service 'of another fabric'
    exits 1 rdmaresolve doctor
    has "$output" "of another fabric"
    same "$(app_solicit)" 0
    chmod g+w $RDMARESOLVE_MAP
    eventually logged service 'refused: others than root can write it'
    chmod g-w $RDMARESOLVE_MAP
    truncate -s 1G $RDMARESOLVE_MAP
    eventually logged service 'refused: the file is larger than'
    cp /run/made.map $RDMARESOLVE_MAP
    eventually logged service 'samples agree with the map'
}

test_a_file_system_that_hangs_does_not_stall_the_service() {
    local fuse
    modprobe fuse
    mkdir -p /run/hung
    exec {fuse}<>/dev/fuse
    mount -i -t fuse -o fd=$fuse,rootmode=40000,user_id=0,group_id=0 hung /run/hung
    RDMARESOLVE_MAP=/run/hung/fabric.map start_service
    eventually logged service 'QoS is off'
    same "$(stock probe route node9 1)" "$(truth 9)"
    kill "$SERVICE"
    eventually gone "$SERVICE"
    exec {fuse}>&-
    umount -l /run/hung
}

test_with_no_map_it_starts_from_its_own_table_after_a_reboot() {
    unset RDMARESOLVE_MAP
    start_service --fetch-now
    eventually test -s /var/lib/rdmaresolve/table.map
    kill -KILL "$SERVICE"
    eventually gone "$SERVICE"
    rm -r /run/rdmaresolve
    sa 'drop table'
    start_service
    eventually logged service 'samples agree with the map'
    reset_count
    has "$(ours rank 4 200 20000)" "$(</run/paths) "
    at_most "$(count path_get)" 40
    same "$(app_solicit)" 0
}
