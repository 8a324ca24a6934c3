# shellcheck shell=bash
# A host that knows no neighbour, under a busy SA. Every path query counts, IPoIB's too.
# Nodes: 1024 --cold, CPUs: 2

source capi-tests/harness.sh
source capi-tests/job.sh

OURS=LD_PRELOAD=$LIBRARY

test_the_default_neighbour_table_is_too_small() {
    exits 0 rdmaresolve doctor
    has "$output" "too small for a fabric of 10"
    sysctl -qp packaging/examples/sysctl.conf
    exits 0 rdmaresolve doctor
    lacks warning
}

# go_cold SA_COMMAND...
go_cold() {
    sysctl -qp packaging/examples/sysctl.conf
    rm -rf /dev/shm/rdmaresolve-*
    forget_neighbours
    sa idle "$@"
    reset_count
}
neighbour_misses() { user rdmaresolve stats --json | jq .user.neighbour_misses; }

test_the_preload_alone_starts_a_cold_job() {
    local paths
    go_cold
    paths=$(stock rank 4 200 20000 | cut -d' ' -f1)
    go_cold 'rate 50'
    job "$paths resolved=200" 8 0 "$OURS" rank 4 200 2000
    note "$(slowest ms) ms, $(count path_get) queries, $(counter arp_broadcasts) broadcasts"
    at_most 200 "$(count path_ipoib)"
    at_most "$(count path_get)" 600
    at_most "$(counter arp_broadcasts)" 220
}

test_and_outlasts_a_stall_of_the_sa() {
    go_cold 'stall 900,60'
    exits 0 ours rank 4 200 2000
    note "$output"
    has "$output" resolved=200
    at_most 900 "$(field ms <<<"$output")"
    same "$(neighbour_misses)" 200
}

# job_beside_datagrams ADDRESS: a job under a slow SA, while another node sends to ADDRESS, which is expanded each time.
job_beside_datagrams() {
    go_cold 'latency 700'
    rm -f /run/out/calls.log
    start sender ip netns exec spare bash -c "while :; do echo >/dev/udp/$1/9; done"
    exits 0 ours RDMARESOLVE_LOG=/run/out/calls.log rank 4 3 20000
    kill $!
    has "$output" resolved=3
    same "$(neighbour_misses)" 3
}

test_a_crowd_is_known_by_its_arp_requests_and_not_by_other_packets() {
    job_beside_datagrams 198.18.0.1
    exits 1 logged calls 'many hosts may be asking'
    # No node has these addresses.
    # shellcheck disable=SC2016
    job_beside_datagrams '198.19.$((RANDOM % 64)).$((RANDOM % 256))'
    ip -n spare neighbour flush dev ib0 to 198.19.0.0/16 nud all
    logged calls 'many hosts may be asking'
}

test_synchronous_ids_to_peers_of_their_own_resolve() {
    local rank
    go_cold 'rate 100'
    for rank in {0..15}; do
        start "rank-$rank" "${AS_USER[@]}" "$OURS" rank $((4 + 5 * rank)) 5 500 sync hurried
        RANKS[rank]=$!
    done
    finish_job resolved=5
    same "$(neighbour_misses)" 80
}

test_what_a_users_warm_reports_is_usable_though_it_outlasts_ttl() {
    go_cold 'rate 100'
    exits 0 user RDMARESOLVE_TTL=2 rdmaresolve warm --port 7000-7001 'node[4-103]'
    note "$output; the SA saw $(count path_get) queries"
    has "$output" "100 of 100 hosts"
    sa 'drop path'
    has "$(ours RDMARESOLVE_TTL=3 RDMARESOLVE_GRACE=0 rank 4 100 2000 7001)" resolved=100
}

# Cancelling an address can crash the kernel, as src/drivers/private_ids.rs explains.
test_no_id_of_ours_is_destroyed_while_its_address_is_resolved() {
    local tracing=/sys/kernel/tracing
    mount -t tracefs tracefs $tracing
    echo 'p:cancelled rdma_addr_cancel' >$tracing/kprobe_events
    echo 1 >$tracing/events/kprobes/cancelled/enable
    go_cold 'rate 200'
    exits 0 user rdmaresolve warm 'node[4-43]'
    go_cold 'rate 200'
    has "$(ours rank 4 40 2000)" resolved=40
    at_most 40 "$(neighbour_misses)"
    echo 0 >$tracing/events/kprobes/cancelled/enable
    same "$(awk '{ print $2 }' $tracing/kprobe_profile)" 0
}

test_a_program_sees_what_it_would_with_stock() {
    local expected
    go_cold 'latency 100'
    expected=$(stock addresses transcript)
    go_cold 'latency 100'
    same "$(ours addresses transcript)" "$expected"
    at_most 6 "$(neighbour_misses)"
}

test_odd_addresses_in_a_burst_fare_as_with_stock() {
    local who
    local -A seen
    ip rule add to 198.18.0.80/28 prohibit
    for who in stock ours; do
        go_cold
        ip route replace unreachable 198.18.0.64/28
        resolves 198.18.0.41 1
        sa 'latency 500'
        seen[$who]=$($who addresses odd-ones-in-a-burst)
    done
    ip route del unreachable 198.18.0.64/28
    ip rule del to 198.18.0.80/28 prohibit
    same "${seen[ours]}" "${seen[stock]}"
    has "${seen[ours]}" "198.18.0.95: Permission denied"
    same "$(neighbour_misses)" 12
}

test_the_kernel_is_not_asked_about_each_address_of_a_burst() {
    go_cold 'latency 20'
    user strace -f -qq -o /run/out/calls -e trace=sendto -E "$OURS" rank 4 100 20000 >/run/out/rank.log
    logged rank resolved=100
    same "$(neighbour_misses)" 100
    # Packets are counted for as long as the job waits. strace gives a type as a number if it cannot tell the socket's protocol.
    at_most "$(grep sendto /run/out/calls | grep -cvE 'nlmsg_type=(RTM_GETLINK|RTM_GETNEIGHTBL|0x12|0x42)\b')" 40
}

test_destroy_and_migrate_while_waiting_for_a_turn() {
    go_cold 'latency 300'
    user LD_PRELOAD="$LIBRARY" ASAN_OPTIONS=detect_leaks=0 $T/asan/addresses destroy-and-migrate
    go_cold 'latency 100'
    ours addresses nothing-is-left-open
}

test_a_closed_channel_or_another_threads_unshare_while_waiting() {
    go_cold 'latency 300'
    ours addresses handle-is-reused
    go_cold 'latency 300'
    env "$OURS" addresses another-thread-unshares
}

test_a_route_that_goes_meanwhile_gives_one_error() {
    go_cold 'latency 1000'
    exits 0 env "$OURS" addresses route-goes
    ip route del unreachable 198.18.0.32/28
}

test_dead_peers_hold_up_nobody() {
    go_cold
    # The last 100 addresses are nobody's.
    ours rank 924 200 2000 >/run/out/rank.log
    note "$(</run/out/rank.log)"
    logged rank 'resolved=100 timed_out=0 failed=100'
    at_most "$(field ms </run/out/rank.log)" 3900
    same "$(neighbour_misses)" 200
}

test_a_dead_peer_fails_though_live_ones_go_on_answering() {
    go_cold
    ours addresses dead-peer-in-a-trickle
}

test_under_a_silent_sa_each_address_fails_once() {
    go_cold 'drop path'
    job failed=50 4 0 "$OURS" rank 4 50 1000 hurried
    note "$(slowest ms) ms, $(count) queries of ours"
    at_most "$(slowest ms)" 1900
    same "$(neighbour_misses)" 200
}

test_rdma_create_ep_reaches_a_peer_that_answers_no_arp() {
    go_cold
    ip netns exec server sysctl -qw net.ipv4.conf.ib0.arp_ignore=8
    echo "198.18.0.2 $(gid 1)" >/etc/rdma/ibacm_hosts.data
    echo 'addr_preload acm_hosts' >/etc/rdma/ibacm_opts.cfg
    pair rdma_server rdma_client -s 198.18.0.2
    exits 0 user rdmaresolve query 198.18.0.2
    has "$output" "only programs that call rdma_create_ep will connect"
    ip netns exec server sysctl -qw net.ipv4.conf.ib0.arp_ignore=0
}

test_after_roots_warm_another_users_job_asks_nothing() {
    forget_neighbours
    sa 'rate 50'
    start_service
    eventually logged service 'QoS is off'
    reset_count
    exits 0 rdmaresolve warm 'node[4-1003]'
    note "$output; the SA saw $(count path_get) queries and $(count path_table) for a table"
    at_most 1000 "$(ip -4 neighbour show dev ib0 | grep -c lladdr)"
    job resolved=1000 4 1 "$OURS" rank 4 1000 2000 PORT
    same "$(count path_get) $(count path_table)" "0 0"
}

test_with_the_service_arp_costs_the_sa_nothing() {
    start_service --fetch-now
    eventually logged service loaded
    forget_neighbours
    sa 'rate 50'
    job resolved=200 4 1 "$OURS" rank 4 200 2000 PORT
    same "$(count path_get) $(count path_table)" "0 0"
    at_most 200 "$(rdmaresolve stats --json | jq .system.route_hits)"
}
