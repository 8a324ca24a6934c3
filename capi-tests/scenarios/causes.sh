# shellcheck shell=bash
# Each fault on the way from a name to a path, and what query, doctor and warm say of it.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

CLI=(user rdmaresolve)

set_up() {
    modprobe veth
    ip link add eth0 type veth peer name eth1
    ip address add 192.0.2.1/24 dev eth0
    ip link set eth0 up
    ip link set eth1 up
    printf '%s\n' '192.0.2.7 compute7' '198.18.0.8 compute7-ib' '192.0.2.8 compute8' '198.18.0.9 compute8-ib' >>/etc/hosts
}

# explains CAUSE REMEDY COMMAND...: it fails, and says both.
explains() {
    exits 1 "${CLI[@]}" "${@:3}" && has "$output" "$1" && has "$output" "-> $2"
}
# Both commands find a fault that lies on this host.
both_explain() { explains "$1" "$2" query "$3" && explains "$1" "$2" doctor; }

test_a_name_that_leads_to_ethernet() {
    explains "reached through eth0, which is not IPoIB" "Use compute7-ib, which resolves onto IPoIB" query compute7:7471
    explains "reached through eth0" "Use the name or address of the peer's IPoIB interface" query 192.0.2.99
    explains "no route to the address" "Use the name" query 203.0.113.1
    explains "compute[7-8]: the address is reached through eth0" "Use the name" warm 'compute[7-8]'
    has "$("${CLI[@]}" warm --suffix -ib 'compute[7-8]')" "2 of 2 hosts resolved"
}

test_a_peer_behind_a_gateway() {
    ip route add 10.55.0.0/16 via 198.18.0.2
    explains "behind the IP gateway 198.18.0.2" "Use an address in a subnet of ib0" query 10.55.0.9
}

test_a_broadcast_or_multicast_address() {
    explains "broadcast or multicast address" "Give the address of one host" query 198.19.255.255
    explains "multicast address" "Give the address of one host" query 224.0.0.1
}

test_a_silent_neighbour() { explains "no neighbour answers" "Check that the peer is up" query 198.19.0.1; }

set_thresholds() {
    trap 'sysctl -q net.ipv4.neigh.default.gc_thresh{1=128,2=512,3=1024}; ip neighbour flush dev eth0 nud all' EXIT
    sysctl -q net.ipv4.neigh.default.gc_thresh{1,2,3}="$1"
}
test_a_full_neighbour_table() {
    local n
    set_thresholds 8
    # The kernel evicts them after five seconds, so a slow guest may need another try.
    for n in {10..40}; do echo "neighbour add 192.0.2.$n dev eth0 lladdr 02:00:00:00:00:01 nud reachable"; done >/run/out/many
    eventually fills_and_explains
}
fills_and_explains() {
    ip neighbour flush dev eth0
    ip -force -batch /run/out/many
    both_explain "the neighbour table is full: gc_thresh3 is 8" "Raise net.ipv4.neigh.default.gc_thresh1" 198.19.0.2
}

test_verify_does_not_vouch_for_the_old_holder_of_an_address() {
    ip -n server address add 198.18.9.9/15 dev ib0
    eventually resolves 198.18.9.9 1
    exits 0 "${CLI[@]}" query --verify 198.18.9.9
    exits 0 rdmaresolve query --verify 198.18.9.9
    ip -n server address del 198.18.9.9/15 dev ib0
    ip -n spare address add 198.18.9.9/15 dev ib0
    exits 1 "${CLI[@]}" query --verify 198.18.9.9
    has "$output" "NOT VERIFIED: that port does not answer for the address"
    exits 3 rdmaresolve query --verify 198.18.9.9
    has "$output" "the address has moved to"
    exits 0 "${CLI[@]}" query --verify 198.18.9.9
    ip -n spare address del 198.18.9.9/15 dev ib0
    exits 3 rdmaresolve query --verify 198.18.9.9
    has "$output" "no port answers ARP"
}

test_two_rails_without_arp_settings() {
    ip netns attach client 1
    ip netns exec spare rdma dev set vib3 netns client
    ip address add 198.18.0.100/15 dev ib1
    ip link set ib1 up
    trap 'ip address flush dev ib1' EXIT
    eventually grep -q 1 /sys/class/net/ib1/carrier
    explains "ib0 and ib1 share a subnet" "Run \`sysctl net.ipv4.conf.all.arp_ignore=1" doctor
    exits 0 "${CLI[@]}" query node5
    has "$output" "warning  ib0 and ib1 share a subnet"
    sysctl -q net.ipv4.conf.all.arp_{ignore=1,announce=2}
    exits 0 "${CLI[@]}" doctor

    explains "on ib1, which drops what ib0 sends it" "Run \`sysctl net.ipv4.conf.all.accept_local=1" query --source client 198.18.0.100
    sysctl -q net.ipv4.conf.all.accept_local=1
    eventually "${CLI[@]}" query --source client 198.18.0.100

    sysctl -q net.ipv4.conf.all.{accept_local=0,arp_ignore=0,arp_announce=0,arp_filter=1}
    explains "ib0 and ib1 share a subnet" "Run" doctor
    ip route add 198.18.0.0/15 dev ib1 table 7
    ip rule add from 198.18.0.100 table 7
    exits 0 "${CLI[@]}" doctor
    ip rule del table 7
    sysctl -q net.ipv4.conf.all.arp_filter=0
}

test_a_gateway_that_only_this_source_has() {
    ip route add 10.56.0.0/16 via 198.18.0.2 table 8
    ip rule add from 198.18.0.1 table 8
    explains "behind the IP gateway 198.18.0.2" "Use an address" query --source client 10.56.0.9
    ip rule del table 8
}

test_a_permanent_neighbour_that_names_a_replaced_adapter() {
    ip neighbour replace 198.18.0.2 dev ib0 nud permanent lladdr 00:00:00:02:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:77:77
    trap 'ip neighbour del 198.18.0.2 dev ib0' EXIT
    explains "permanent neighbour entry for 198.18.0.2 on ib0" "" query server
    has "$output" "run \`ip neighbour del 198.18.0.2 dev ib0\`"
}

test_an_interface_that_is_down_or_lacks_its_pkey() {
    add_partition 8077 10.77.0.1
    trap 'ip link del ib0.8077' EXIT
    both_explain "ib0.8077 has pkey 0x8077, which port vib0/1 lacks" "Add the port to that partition" 10.77.0.2
    ip link set ib0.8077 down
    both_explain "ib0.8077 is down" "Run \`ip link set ib0.8077 up\`" 10.77.0.2
}

test_why_there_is_no_path() {
    local own=0x0002c90300000001 peer=0x0002c9030000000a
    echo "Default=0x7fff,ipoib : ALL=full; a=0x1 : $own=full; b=0x2 : $own=limited, $peer=limited;" >/run/partitions
    restart_sm -P /run/partitions
    explains "it is up, and in partition 0xffff, but outside partition 0x8001" "Change the partition" query --pkey 0x8001 "$(gid 9)"
    explains "In 0x8002 this port is a limited member" "Two limited members cannot talk" query --pkey 0x8002 "$(gid 9)"
    echo down 9 >/proc/vib
    eventually has_no_path 9
    explains "it is down" "Check its power" query node9
    explains "it is down" "Check its power" query --pkey 0x8001 "$(gid 9)"
    echo up 9 >/proc/vib
    echo "Default=0x7fff,ipoib : ALL=limited, SELF=full, 0x0002c90300000002=full;" >/run/partitions
    restart_sm -P /run/partitions
    explains "this port is a limited member of the default partition" "Two limited members cannot talk" query node9
    restart_sm
}

test_a_device_that_is_closed_to_this_user() {
    local device
    trap 'chmod 666 /dev/infiniband/{rdma_cm,uverbs0}' EXIT
    for device in /dev/infiniband/{rdma_cm,uverbs0}; do
        chmod 600 "$device"
        both_explain "$device is closed to this user" "Give it its usual mode" node5
        lacks "subnet manager"
        chmod 666 "$device"
    done
}

test_qos_off_with_and_without_a_policy() {
    exits 0 rdmaresolve doctor
    has "$output" "so \`qos off\` would be safe"
    write_qos_policy
    restart_sm -Q -Y /run/qos
    has "$(rdmaresolve doctor)" "With \`qos_ports\`"
    export RDMARESOLVE_QOS=off RDMARESOLVE_TTL=600
    exits 1 rdmaresolve doctor
    has "$output" "is set, but the SA has QoS on"
    "${CLI[@]}" query node9:7472
    exits 3 "${CLI[@]}" query --verify node9:7471
    has "$output" "remove the setting \`qos off\`"
    lacks flush
    restart_sm
}

test_verify_claims_no_fresh_answer_from_a_hung_sm() {
    start_serving
    kill -STOP "$(</run/opensm.pid)"
    exits 1 "${CLI[@]}" query --verify node9
    has "$output" "NOT VERIFIED"
    same "$("${CLI[@]}" query --verify --json node9 | jq '.[0].verify.matches')" null
    exits 1 rdmaresolve query --verify node9
    has "$output" "FAILED: the SA does not answer"
}

test_warm_groups_its_failures() {
    exits 1 "${CLI[@]}" warm 'nowhere[01-40]' 'node[4-6]' '198.19.0.[1-9]'
    has "$output" "nowhere[01-40]: Name or service not known"
    has "$output" "198.19.0.[1-9]: no neighbour answers"
    same "$(wc -l <<<"$output")" 4
    has "$(rdmaresolve warm node4 2>&1)" "the service is not running, so other users gain the neighbours but not the paths"
}

test_warms_timeout_covers_names() {
    local began
    began=$(now_ms)
    exits 1 "${CLI[@]}" warm 'x[1-65536]' --timeout 1
    note "$(($(now_ms) - began)) ms"
    has "$output" "-65536]: no address for the name within 1.0 s"
}

test_warm_refuses_oversized_input_in_a_line() {
    local prefix
    ulimit -v 1000000
    printf -v prefix '%020000d' 0
    echo "n${prefix}[1-65536]" >/run/out/long
    seq -f 'n%g-[1-99999]' 20000 >/run/out/wide
    seq -f 'n[1-6%04g]' 5000 >/run/out/repeated
    for file in long:'longer than 253 bytes' wide:'more than 65536 hosts' repeated:'cover more than'; do
        exits 1 "${CLI[@]}" warm "./${file%%:*}"
        has "$output" "${file#*:}"
        same "$(wc -l <<<"$output")" 1
    done
}
