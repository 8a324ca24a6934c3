# shellcheck shell=bash
# SAs and peers that are slow, lossy or silent, for the tests and the benchmark. Needs a lab of 1,024 nodes.
# Each case prints the line of one `rank`. With OURS unset it runs stock, and no service.

source capi-tests/harness.sh

contender() { user ${OURS:+"$OURS"} "$@"; }
# peers_are COMMAND FIRST STEP LAST: see "Have node 9 ignore probes" in lab/README.md.
peers_are() {
    local node
    for node in $(seq "${@:2}"); do echo "$1 $node" >/proc/vib; done
}
with_a_full_table() { [[ ! ${OURS:-} ]] || { start_service --fetch-now && eventually logged service loaded && outlast_sighting; }; }
with_no_table() {
    sa 'drop table' "$@"
    [[ ! ${OURS:-} ]] || { start_service && eventually logged service 'QoS is off'; }
}

case_slow_and_lossy() { sa 'latency 600' 'lose 10'; contender rank 4 200 2000; }
case_half_lost() { sa 'lose-percent 50'; contender rank 4 200 2000; }
case_short_timeout() { sa 'latency 300'; contender rank 4 200 500; }
case_reply_after_the_timeout() { sa 'latency 120'; contender rank 4 1 100; }
case_first_query_lost() { sa 'latency 300' 'lose-next 1'; contender rank 4 1 2000; }
case_bursts_of_128() { contender rank 4 1000 2000 burst=128; }
case_routes_of_2000() { contender rank 4 2000 2000 gap=0 ports=2 routes-only; }

case_silent_beside_short_lives() {
    local before
    before=$(count)
    sa 'drop path'
    # On a loaded host, none of the short lives might get as far as a query.
    start first "${AS_USER[@]}" ${OURS:+"$OURS"} rank 9 1 2000
    eventually asked_at_least $((before + 1))
    kill -KILL $!
    # shellcheck disable=SC2016
    start churn "${AS_USER[@]}" ${OURS:+"$OURS"} sh -c 'for peer in $(seq 10 60); do timeout -s KILL 0.3 rank $peer 1 2000; done'
    contender rank 4 1 2000
}

case_peers_ignore_probes() {
    RDMARESOLVE_TTL=600 contender rank 4 1000 20000 >/dev/null
    outlast_sighting
    peers_are mute 4 1003
    RDMARESOLVE_TTL=600 contender rank 4 1000 2000
    peers_are unmute 4 1003
}

case_service_query_lost() { with_no_table 'drop topology'; sa 'lose-next 1'; contender rank 4 1 500; }
case_service_slow_and_lossy() { with_no_table 'drop topology'; sa 'latency 600' 'lose-percent 19'; contender rank 4 200 2000; }
case_service_table_dropped() { with_no_table; contender rank 4 1000 2000; }

case_service_peer_ignores_probes() {
    with_a_full_table
    peers_are mute 9 9
    contender rank 9 1 100
    peers_are unmute 9 9
}

case_service_dead_peers() {
    with_a_full_table
    # The service must not hear that they have gone.
    sa 'drop report'
    peers_are down 10 10 1000
    eventually has_no_path 1000
    contender rank 4 1000 2000
    peers_are up 10 10 1000
    eventually has_path 1000
}

case_service_route_behind_a_job() {
    with_no_table 'drop topology' 'rate 50'
    start bulk setpriv --reuid 1001 --regid 1001 --clear-groups rank 4 1000 60000 gap=0
    eventually asked_at_least $(($(count) + 50))
    contender rank 1010 1 500
}
