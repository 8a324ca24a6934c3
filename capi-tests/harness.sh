# shellcheck shell=bash
# What scenarios are written with. Sourced in the guest, from the top of the checkout.

# An ordinary user may be unable to enter the checkout, so everything runs from copies.
T=/run/t
mkdir -p $T /etc/rdma
mkdir -m 1777 /run/out
cp -a target/capi-tests/* target/release/{librdmaresolve.so*,rdmaresolve,rdmaresolve-dlopen} $T
mkdir -p $T/symbolic
$T/make-symbolic {/usr/lib/x86_64-linux-gnu,$T/symbolic}/librdmacm.so.1
chmod -R a+rX $T /etc/rdma
CHECKOUT=$PWD
LIBRARY=$T/librdmaresolve.so
TABLE_FILE=paths.v6
PATH=$T:$PATH
export CHECKOUT LIBRARY
umask 022
# The default from Linux 5.16 on. rsockets need more than the 64 kB before it.
ulimit -l 8192

AS_USER=(setpriv --reuid 1000 --regid 1000 --clear-groups env -C /run/out)
# What runs a program with us or without: more variables, then any launcher.
VARIANT=()

fail() { echo "$*"; return 1; }
note() { echo "note: $*"; }
field() { sed -E "s/.*\b$1=([^ ]*).*/\1/"; }
now_ms() { echo $((${EPOCHREALTIME/./} / 1000)); }

user() { timeout 120 "${AS_USER[@]}" "$@"; }
stock() { user "${VARIANT[@]}" "$@"; }
ours() { user LD_PRELOAD="$LIBRARY" "${VARIANT[@]}" "$@"; }

# Starts a process that ends with the test. Its pid is in $! and its output in /run/out/NAME.log.
start() {
    "${@:2}" >"/run/out/$1.log" 2>&1 &
    echo $! >>/run/started
}

same() { [[ $1 == "$2" ]] || fail "got:      $1"$'\n'"expected: $2"; }
has() { [[ $1 == *"$2"* ]] || fail "no '$2' in: $1"; }
# lacks TEXT: the output of the last `exits` does not have it. A command that crashed would lack anything.
lacks() { [[ $output != *"$1"* ]] || fail "'$1' in: $output"; }
at_most() { (($1 <= $2)) || fail "$1 is more than $2"; }

# exits STATUS COMMAND: leaves the command's output in $output.
exits() {
    local status=0
    output=$("${@:2}" 2>&1) || status=$?
    ((status == $1)) || fail "exit $status, not $1: $output"
}

# within MS COMMAND: fails only if a try that began after the deadline does, so a slow guest is harmless.
within() {
    local deadline=$((${EPOCHREALTIME/./} + $1 * 1000)) began
    while began=${EPOCHREALTIME/./} && ! "${@:2}" >/run/last-try 2>&1; do
        ((began < deadline)) || fail "not within $1 ms: ${*:2}: $(</run/last-try)" || return
        sleep 0.05
    done
}
eventually() { within 30000 "$@"; }
logged() { grep -qE "$2" "/run/out/$1.log"; }
gone() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }

# ---- The SA

reset_count() { echo reset >/proc/vib; }
# count [COUNTER]: by default the path queries, less IPoIB's own, which a neighbour probe can cause at any moment.
count() { awk -v name="sa_${1:-}" '{ n[$1] = $2 } END { print name in n ? n[name] : n["sa_path_get"] - n["sa_path_ipoib"] }' /proc/vib; }
counter() { awk -v name="$1" '$1 == name { print $2 }' /proc/vib; }
probes() { counter probes; }
# sa COMMAND...: makes the SA busy or guarded until the test ends.
sa() {
    local command
    for command; do echo "sa $command" >/proc/vib; done
}
gid() { printf 'fe80::2:c903:0:%x' $(($1 + 1)); }

# truth NODE [SAQUERY OPTIONS]: the SA's record, in the form that `probe` prints.
# saquery's requests count as path_table.
truth() {
    local key value records
    local -A field
    records=$(saquery PR --sgid "$(gid 0)" --dgid "$(gid "$1")" --pkey 0xffff --reversible 1 --numb_path 1 "${@:2}" 2>&1) ||
        fail "saquery failed: $records" || return
    while IFS=' ' read -r key value; do
        field[$key]=$value
    done < <(sed -n 's/^\t*\([a-z_]*\)\.\.\.*/\1 /p' <<<"$records")
    [[ -v 'field[dlid]' ]] || { echo "route failed: EINVAL" && return; }
    printf 'sgid=%s dgid=%s slid=%d dlid=%d pkey=%#x sl=%d mtu=%d rate=%d life=%d tclass=%d flow=%d hops=%d reversible=%d\n' \
        "${field[sgid]}" "${field[dgid]}" "${field[slid]}" "${field[dlid]}" "${field[pkey]}" "${field[sl]}" \
        $((field[mtu] & 63)) $((field[rate] & 63)) $((field[pkt_life] & 63)) "${field[tclass]}" \
        $((field[hop_flow_raw] >> 8)) $((field[hop_flow_raw] & 255)) $((field[num_path_revers] >> 7))
}

has_path() { has "$(truth "$@")" sgid=; }
has_no_path() { same "$(truth "$@")" "route failed: EINVAL"; }
asked_at_least() { (($(count) >= $1)); }

# A sighting lasts for a second.
outlast_sighting() { sleep 1.1; }

stop_sm() {
    local pid
    pid=$(</run/opensm.pid)
    kill -KILL "$pid"
    eventually gone "$pid"
}
start_sm() { "$LAB/start-sm" sm "$@"; }
restart_sm() { stop_sm && start_sm "$@"; }
replug() { echo "down $1" >/proc/vib && echo "up $1" >/proc/vib; }

# With the SM stopped: gives these nodes LIDs that no port has had.
renumber() {
    local node lid
    for node; do
        lid=$(($(cat /run/last-lid 2>/dev/null || echo 40) + 2))
        echo $lid >/run/last-lid
        sed -i "$(printf 's/^\(0x0002c903%08x\) .*/\\1 0x%04x 0x%04x/' $((node + 1)) $lid $lid)" /run/opensm/guid2lid
        replug "$node"
    done
}

# The SM restarts with a new LID for this node, and tells no other port.
move_quietly() {
    echo 'no_clients_rereg TRUE' >/run/quiet
    stop_sm; renumber "$1"; start_sm -F /run/quiet
}

# SL 5 for port 7471, SL 3 for ToS 32.
write_qos_policy() {
    printf '%s\n' qos-levels \
        qos-level 'name: default' 'sl: 0' end-qos-level \
        qos-level 'name: port' "sl: ${1:-5}" end-qos-level \
        qos-level 'name: tos' 'sl: 3' end-qos-level end-qos-levels qos-match-rules \
        qos-match-rule 'qos-class: 32' 'qos-level-name: tos' end-qos-match-rule \
        qos-match-rule 'service-id: 0x1061d2f' 'qos-level-name: port' end-qos-match-rule end-qos-match-rules >/run/qos
}

# ---- A process that keeps running

# start_probe [COMMAND]: by default as an ordinary user, with the library.
start_probe() {
    (($#)) || set -- "${AS_USER[@]}" LD_PRELOAD="$LIBRARY" probe
    rm -f /run/orders /run/replies
    mkfifo /run/orders /run/replies
    "$@" </run/orders >/run/replies 2>/run/out/probe.log &
    echo $! >>/run/started
    exec 7>/run/orders 8</run/replies
}

# From Linux 6.17 `fail_fast` has no effect, and a connect by a stale path takes its full 100 s.
ask() {
    local reply
    echo "$*" >&7
    read -r -t 130 reply <&8 || reply="the probe does not answer"
    echo "$reply"
}
says() { same "$(ask "${@:2}")" "$1"; }

# gives PATH HOST PORT [OPTIONS]: by both calls.
gives() {
    says "$1" route "${@:2}" || return
    [[ $1 == sgid* ]] || set -- "no route" "${@:2}"
    says "$1" info "${@:2}"
}

# cached HOST PORT [OPTIONS]: both calls give stock's path, and then do so without the SA.
cached() {
    local path
    path=$(stock probe route "$@")
    has "$path" sgid=
    eventually gives_from_cache "$path" "$@"
}
gives_from_cache() {
    local before
    before=$(ask counters)
    gives "$@" && same "$(ask counters | cut -d' ' -f2)" "${before#* }"
}

# ---- Servers

listening() { ip netns exec "$1" rdma resource show cm_id | grep -q "LISTEN.* pid $2 "; }
start_listener() {
    start "listener-$1" ip netns exec "$1" listener "${@:2}"
    eventually logged "listener-$1" listening
}

calls_seen() { user rdmaresolve stats --json | jq '.user | .addrinfo_hits + .addrinfo_misses + .route_hits + .route_misses'; }

# pair 'SERVER COMMAND' CLIENT ARGUMENTS: both must succeed, and the client must have come through us.
pair() {
    local server words
    read -ra words <<<"$1"
    start server ip netns exec server "${words[@]}"
    server=$!
    eventually listening server $server
    rm -rf /dev/shm/rdmaresolve-*
    ours "/usr/bin/$2" "${@:3}"
    # The cmtime server never ends.
    if [[ $2 == cmtime ]]; then kill $server; else wait $server; fi
    # rsockets resolve inside librdmacm, where a symbolic one hides them from us.
    [[ $2${VARIANT[*]} == rstream*symbolic ]] || (($(calls_seen) > 0))
}

start_service() {
    start service rdmaresolve serve "$@"
    SERVICE=$!
    export SERVICE
}

start_serving() {
    start_service --verbose
    eventually logged service 'loaded [0-9]+ paths'
}

start_service_behind_a_guard() {
    sa 'drop table' 'drop topology' "$@"
    start_service
    eventually logged service 'QoS is off'
}

# Its peak in kB, with the whole table.
service_memory() {
    awk -v table="$(du -k /run/rdmaresolve/$TABLE_FILE | cut -f1)" \
        '{ kb[$1] = $2 } END { print kb["VmHWM:"] - kb["RssShmem:"] + table }' "/proc/$SERVICE/status"
}

start_ibacm() {
    "$LAB/start-ibacm"
    cat /run/ibacm.pid <(echo) >>/run/started
}

# IPoIB keeps its paths until its interface goes down.
forget_neighbours() {
    ip link set ib0 down
    ip link set ib0 up
    eventually grep -q 1 /sys/class/net/ib0/carrier
}

add_partition() {
    ip "${@:3}" link add link ib0 name "ib0.$1" type ipoib pkey "0x$1"
    ip "${@:3}" address add "$2/24" dev "ib0.$1"
    ip "${@:3}" link set "ib0.$1" up
}
resolves() { has "$(stock probe route "$@")" sgid=; }

# rxe0, with the address 10.9.0.1.
add_roce_port() {
    # Newer kernels have no such module.
    modprobe -q crc32_generic || true
    modprobe -a rdma_rxe veth
    ip link add v0 type veth peer name v1
    ip address add 10.9.0.1/24 dev v0
    ip link set v0 up
    ip link set v1 up
    rdma link add rxe0 type rxe netdev v0
}
