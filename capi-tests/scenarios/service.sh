# shellcheck shell=bash
# The service's freshness, and ibacm's files and socket.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

from_system() { has "$(user rdmaresolve query "$@")" "(system table"; }

# agree NODE PORT: a running program with us, and a new one without, both have the SA's answer.
agree() {
    gives "$TRUTH" "node$1" "$2" && same "$(stock probe route "node$1" "$2")" "$TRUTH"
}
follows() {
    TRUTH=$(truth "$1" "${@:4}")
    within "$2" agree "$1" "${3:-1}"
}

test_an_unplugged_peer_has_no_route() {
    start_serving
    start_probe
    follows 9 30000
    echo down 9 >/proc/vib
    eventually logged service "trap 65 for $(gid 9)"
    follows 9 1000
    same "$TRUTH" "route failed: EINVAL"
    echo up 9 >/proc/vib
    eventually logged service "trap 64 for $(gid 9)"
    follows 9 1000
    has "$TRUTH" sgid=
}

loaded_times() { (($(grep -c loaded /run/out/service.log) >= $1)); }
test_an_sm_restart_and_a_failover() {
    start_serving
    start_probe
    follows 9 30000
    stop_sm; renumber 9; start_sm
    follows 9 1000
    eventually loaded_times 2
    stop_sm; renumber 9; "$LAB/start-sm" spare
    follows 9 1000

    # It has subscribed to the new SM.
    eventually loaded_times 3
    echo down 8 >/proc/vib
    eventually logged service "trap 65 for $(gid 8)"
    echo up 8 >/proc/vib
    restart_sm
}

# Nothing signals it, so the bound is service_ttl plus ttl.
test_partitions_reread_on_sighup() {
    export RDMARESOLVE_SERVICE_TTL=3 RDMARESOLVE_TTL=1
    echo 'Default=0x7fff,ipoib : ALL=full; a=0x0001 : ALL=full;' >/run/partitions
    restart_sm -P /run/partitions
    reset_count
    start_serving
    stock probe route "$(gid 9)" 1 gid pkey=0x8001
    eventually from_system "$(gid 9)" --pkey 0x8001
    echo 'Default=0x7fff,ipoib : ALL=full; a=0x0001 : 0x0002c90300000001=full;' >/run/partitions
    kill -HUP "$(</run/opensm.pid)"
    eventually has_no_path 9 --pkey 0x8001
    within 4000 exits 1 user rdmaresolve query "$(gid 9)" --pkey 0x8001
    restart_sm
}

test_with_qos_on_paths_are_by_port_and_tos() {
    export RDMARESOLVE_TTL=2
    write_qos_policy
    restart_sm -Q -Y /run/qos
    reset_count
    start_service
    eventually logged service 'depend on the service'
    start_probe
    follows 9 30000 7471 --service_id 0x1061d2f
    has "$TRUTH" "sl=5 "
    follows 9 30000 7472
    has "$(ask route node9 7472 tos=32)" "sl=3 "
    has "$(stock probe route node9 7472 tos=32)" "sl=3 "
    same "$(rdmaresolve stats --json | jq .system.bulk_queries)" 0

    write_qos_policy 6
    kill -HUP "$(</run/opensm.pid)"
    eventually has_sl 6
    follows 9 4000 7471 --service_id 0x1061d2f
    restart_sm
}
has_sl() { has "$(truth 9 --service_id 0x1061d2f)" "sl=$1 "; }

# outlives_no_ttl SIGNAL FINDING TTL
outlives_no_ttl() {
    local ended
    export RDMARESOLVE_TTL=$3
    start_serving
    start_probe
    eventually from_system node9
    follows 9 30000
    kill "-$1" "$SERVICE"
    ended=$(now_ms)
    move_quietly 9
    follows 9 $((ended + $3 * 1000 - $(now_ms)))
    same "$(ours probe route node10 1)" "$(truth 10)"
    has "$(user rdmaresolve doctor)" "service: it $2"
}
test_a_killed_service() { outlives_no_ttl KILL died 3; }
# The kernel waits 5 s for a hung service, and a path must outlast that to be of use.
test_a_stopped_service() { outlives_no_ttl STOP hung 8; }

test_a_restarted_service_is_picked_up() {
    start_serving
    start_probe
    follows 9 30000
    kill "$SERVICE"
    wait "$SERVICE"
    rm -r /run/rdmaresolve
    start_serving
    exits 1 rdmaresolve serve
    has "$output" "already running"
    PORT=100
    eventually new_port_is_a_hit
}
new_port_is_a_hit() {
    local before
    before=$(ask counters)
    ask route node9 $((PORT++))
    same "$(ask counters | cut -d' ' -f2)" "${before#* }"
}

# The service and a running program have the server's path, and then it goes stale.
go_stale() {
    echo 1 >/sys/module/vib/parameters/fail_fast
    start_listener server 0.0.0.0
    start_serving
    start_probe
    follows 1 30000 7471
    ask hold server 7471
    move_quietly 1
}

serves_lid() { same "$(rdmaresolve cache | awk -v gid="$(gid "$1")" '$1 == "system" && $6 == gid { print $5 }')" "$2"; }

test_a_failed_connection_makes_it_look_again() {
    go_stale
    says "connect failed: ETIMEDOUT" use
    eventually serves_lid 1 "$(truth 1 | field dlid)"
    restart_sm
}

test_a_failure_counts_even_if_its_report_is_lost() {
    go_stale
    mv /run/rdmaresolve/socket{,.away}
    says "connect failed: ETIMEDOUT" use
    mv /run/rdmaresolve/socket{.away,}
    says "$(truth 1)" connect server 7471
    restart_sm
}

test_with_the_sa_silent_hits_go_on_and_misses_fail() {
    local path
    path=$(truth 9)
    has "$path" sgid=
    start_serving
    kill -STOP "$(</run/opensm.pid)"
    same "$(stock probe route node9 1 timeout=500)" "$path"
    same "$(ours probe route node9 1)" "$path"
    same "$(stock probe route fe80::99 1 gid timeout=500)" "route failed: ETIMEDOUT"
}

test_users_can_neither_write_nor_flush_its_table() {
    start_serving
    exits 1 user rdmaresolve serve
    exits 1 user rdmaresolve flush --system
    exits 1 user truncate -s 0 /run/rdmaresolve/$TABLE_FILE
    from_system node9
    chown 1001 /run/rdmaresolve/$TABLE_FILE
    exits 0 user rdmaresolve query node9
    lacks "system table"
}

# ---- ibacm

write_hosts_file() {
    printf '\xef\xbb\xbf# typed on Windows\r\n\tFile-Only\t%s # no DNS\r\n198.18.0.2 %s\r\nbad line\r\ngid-only %s\r\n198.19.7.7 %s\r\n' \
        FE80::2:C903:0:2 "$(gid 1)" "$(gid 0)" "$(gid 7)" >/etc/rdma/ibacm_hosts.data
    echo 'addr_preload acm_hosts' >/etc/rdma/ibacm_opts.cfg
}

test_a_name_that_only_the_hosts_file_knows() {
    write_hosts_file
    start_listener server 198.18.0.2
    # The kernel gives connections by GID to the first namespace only, so that peer is this node.
    start by-gid listener :: ib
    eventually logged by-gid listening
    exits 0 user strace -f -o calls -e openat -E LD_PRELOAD="$LIBRARY" probe <<<$'keep file-only 7471\nreconnect\nkeep gid-only 7471\nreconnect'
    same "$output" "$(truth 1; truth 1; truth 0; truth 0)"
    # getaddrinfo would have read these.
    exits 1 grep -E 'etc/(hosts|nsswitch)' /run/out/calls
    has "$(ours probe shape gid-only 1)" "family=27"
    same "$(ours probe info gid-only 1 family=2)" "getaddrinfo failed: -2"
    has "$(ours RDMARESOLVE_LOG=1 probe info file-only 1 2>&1)" '/etc/rdma/ibacm_hosts.data:4: "line" is not a GID'
}

test_the_kernels_neighbour_wins_over_the_file() {
    write_hosts_file
    start_probe
    says "$(truth 7)" keep 198.19.7.7 1
    ip neighbour replace 198.19.7.7 dev ib0 nud permanent lladdr 00:00:00:02:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:09
    within 1000 says "$(truth 8)" info 198.19.7.7 1
    ip neighbour del 198.19.7.7 dev ib0
}

test_af_ib_first_has_ibacms_shape() {
    start_listener server 0.0.0.0
    RDMARESOLVE_AF_IB_FIRST=yes start_probe
    ask keep server 7471
    says "$(truth 1)" reconnect
    start_ibacm_with_extra_hosts
    eventually says "$(stock probe shape server 7471)" shape server 7471
    has "$(ask shape server 7471)" "family=27 source=gid route=72 connect=36 family=2"
}

start_ibacm_with_extra_hosts() {
    printf '%s\n' "acm-only $(gid 6)" "198.19.8.8 $(gid 8)" >>/run/ibacm_hosts.data
    start_ibacm
}
resolves_through_ibacm() {
    says "$(truth 6)" info acm-only "$1" && says "$(truth 8)" info 198.19.8.8 "$1"
}

test_ibacm_running_stopped_and_restarted() {
    local pid
    start_ibacm_with_extra_hosts
    RDMARESOLVE_TTL=1 start_probe
    eventually resolves_through_ibacm 1

    pid=$(</run/ibacm.pid)
    kill -STOP "$pid"
    says "getaddrinfo failed: -2" info acm-only 2
    says "$(truth 5)" route node5 1
    kill -KILL "$pid"
    eventually gone "$pid"
    says "$(truth 5)" keep node5 2
    start_ibacm_with_extra_hosts
    eventually resolves_through_ibacm 3
}

test_the_service_leaves_the_kernel_to_ibacm() {
    start_ibacm_with_extra_hosts
    start_serving
    logged service "ibacm is running"
    has "$(user rdmaresolve doctor)" "warning  ibacm"
    kill "$(</run/ibacm.pid)"
    eventually logged service "answering the kernel"
}

test_an_ibacm_that_hangs_or_cuts_its_replies() {
    local mode
    start_probe
    for mode in hang cut; do
        rm -f /run/ibacm.sock
        start $mode fake-ibacm $mode
        eventually test -S /run/ibacm.sock
        says "getaddrinfo failed: -2" info no-such-host 1
        says "no route" info 198.19.9.9 1
        says "$(truth 5)" keep node5 1
    done
}
