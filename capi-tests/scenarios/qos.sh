# shellcheck shell=bash
# An SA with QoS on, `qos_ports`, and changes that raise no event. The policy names port 4420 and ToS 32.
# Nodes: 256, CPUs: 1

source capi-tests/harness.sh
source capi-tests/job.sh

OURS=LD_PRELOAD=$LIBRARY

# restart_quietly SM_OPTION...
restart_quietly() {
    echo 'no_clients_rereg TRUE' >/run/quiet
    restart_sm -F /run/quiet "$@"
}
sl() { "$@" | field sl; }
gets_sl() { same "$(sl "${@:2}")" "$1"; }
has_mtu() { same "$(truth "$1" | field mtu)" "$2"; }

is_table_older_than() { rdmaresolve stats --json | jq -e ".service_up and .system.table_age_seconds > $1"; }
route_hits() { user rdmaresolve stats --json | jq .user.route_hits; }

# slow_down_unseen NODE [OTHER]: one gets a lower MTU and the other a lower rate. `expected` has their new paths.
# `truth` needs table queries, so the service is stopped until they are dropped.
slow_down_unseen() {
    local node
    kill -STOP "$SERVICE"
    echo "mtu $1 1024" >/proc/vib
    [[ ! ${2:-} ]] || echo "rate $2 10" >/proc/vib
    kill -HUP "$(</run/opensm.pid)"
    eventually has_mtu "$1" 3
    expected=$(for node; do truth "$node"; done)
    sa 'drop table' 'drop report'
    kill -CONT "$SERVICE"
}

test_a_lone_connection_gets_a_fallen_mtu_or_rate_at_its_first_try() {
    local expected
    export RDMARESOLVE_SERVICE_TTL=4
    start_serving
    slow_down_unseen 9 10
    has "$expected" rate=3
    eventually is_table_older_than 4
    same "$(ours probe route node9 1; stock probe route node10 1)" "$expected"
    at_most 1 "$(rdmaresolve stats --json | jq .system.rechecks)"
    echo 'mtu 9 4096' >/proc/vib
    echo 'rate 10 40' >/proc/vib
}

# The SA, or the host that waits for it, has become slow since the service's last query.
test_and_also_when_that_answer_is_late() {
    local expected
    export RDMARESOLVE_SERVICE_TTL=4
    start_serving
    slow_down_unseen 11
    start_probe
    eventually is_table_older_than 4
    sa 'latency 120'
    says "$expected" route node11 1
    same "$(route_hits)" 1
    echo 'mtu 11 4096' >/proc/vib
}

test_qos_that_comes_on_with_no_event_is_followed() {
    export RDMARESOLVE_TTL=1
    write_qos_policy
    sed -i s/0x1061d2f/0x1061144/ /run/qos
    start_serving
    gets_sl 0 stock probe route node9 4420
    restart_quietly -Q -Y /run/qos
    # Far less than service_ttl, which is what a survey would take.
    eventually logged service 'qos_ports. would let one table serve'
    gets_sl 5 stock probe route node9 4420
}

test_doctor_prints_the_line_to_use() {
    exits 0 rdmaresolve doctor
    has "$output" "set this on every node: qos_ports 4420"
    exits 1 env RDMARESOLVE_QOS_PORTS=none rdmaresolve doctor
    has "$output" "is none, but the policy names 4420"
}

test_ranks_on_their_own_ports_share_the_services_table() {
    local contender
    export RDMARESOLVE_QOS_PORTS=4420
    start_serving
    sa 'rate 50'
    job resolved=200 8 1 "$OURS" rank 4 200 2000 PORT
    note "$(slowest ms) ms, $(count) queries"
    at_most "$(count)" 40
    for contender in ours stock; do
        gets_sl 5 $contender probe route node9 4420
        gets_sl 3 $contender probe route node9 7000 tos=32
        gets_sl 0 $contender probe route node9 7000
    done
    same "$(rdmaresolve stats --json | jq .system.qos_ports_wrong)" 0
}

test_the_preload_alone_asks_once_for_each_peer() {
    export RDMARESOLVE_QOS_PORTS=4420 RDMARESOLVE_TTL=600
    job resolved=200 8 1 "$OURS" rank 4 200 20000 PORT
    # Unshared, they would be 1,600. A rank that waits long for the one CPU loses its turn, and another asks again.
    at_most "$(count)" 300
    gets_sl 5 ours probe route node9 4420
    gets_sl 3 ours probe route node9 7000 tos=32
}

is_found_wrong() { same "$(rdmaresolve stats --json | jq .system.qos_ports_wrong)" 1; }

# finds_out CONTENDER: the port's first use comes just after another's, whose sighting makes it a hit.
finds_out() {
    export RDMARESOLVE_QOS_PORTS=none
    start_serving
    "$1" probe <<<$'route node9 7000\nroute node9 4420'
    within 20000 is_found_wrong
    gets_sl 5 "$1" probe route node9 4420
    exits 1 user rdmaresolve doctor
    has "$output" "has found \`qos_ports\` to be wrong"
}
test_a_wrong_promise_is_found_out_from_a_librarys_hit() { finds_out ours; }
test_and_from_the_kernels_query() { finds_out stock; }

test_a_map_from_before_qos_or_whose_sl_varies_by_pair_gives_stocks_paths() {
    local expected
    export RDMARESOLVE_MAP=/run/fabric.map
    rdmaresolve map 'node[0-40]' >$RDMARESOLVE_MAP
    expected=$(stock rank 4 30 20000 4420 | cut -d' ' -f1)
    start_service
    eventually logged service 'paths depend on the service'
    has "$(ours rank 4 30 20000 4420)" "$expected "
    kill "$SERVICE"
    eventually gone "$SERVICE"

    # From the even nodes to the odd ones, which the map's maker is not among.
    printf '%s\n' port-groups port-group 'name: even' "port-guid: $(printf '0x2c903%08x,' {1..41..2} | sed 's/,$//')" end-port-group \
        port-group 'name: odd' "port-guid: $(printf '0x2c903%08x,' {6..40..2} | sed 's/,$//')" end-port-group end-port-groups \
        qos-levels qos-level 'name: default' 'sl: 0' end-qos-level qos-level 'name: pair' 'sl: 2' end-qos-level end-qos-levels \
        qos-match-rules qos-match-rule 'source: even' 'destination: odd' 'qos-level-name: pair' end-qos-match-rule end-qos-match-rules >/run/pairs
    restart_sm -Q -Y /run/pairs
    expected=$(stock rank 4 30 20000 | cut -d' ' -f1)
    # IPoIB takes a moment to join its group again.
    eventually "$LAB/on-node" spare rdmaresolve map --output $RDMARESOLVE_MAP 'node[0-40]'
    has "$(</run/last-try)" 'differ by pair'
    RDMARESOLVE_QOS_PORTS=none start_service
    eventually logged service 'QoS is on'
    has "$(ours rank 4 30 20000)" "$expected "
    gets_sl 2 stock probe route node5 1
}
