# shellcheck shell=bash
# One job's start under a busy SA, for the demo and the benchmark. Needs a cold lab of 256 nodes.

source capi-tests/harness.sh
source capi-tests/job.sh
sysctl -qp packaging/examples/sysctl.conf
find /etc/libibverbs.d -type f ! -name 'ipathverbs.*' -delete

# contest CONTENDER NEIGHBOURS [SA_COMMAND PEERS PROCESSES]: 8 processes resolve 200 peers with a timeout of 2 s, while the
# SA gives this host 50 replies a second. Prints the routes that resolved, all path queries, the seconds and the ARP broadcasts.
# CONTENDER is stock, ibacm, ours, service (with a full table), guarded (the service, with no table), map (the service,
# just started from a map) or map-unmodified (the same, and the job does not have the library).
# NEIGHBOURS is known or cold.
contest() {
    local preload=() daemon
    rm -rf /dev/shm/rdmaresolve-* /run/rdmaresolve /var/lib/rdmaresolve /run/ibacm*.sock
    : >/run/started
    [[ $1 == @(stock|ibacm|map-unmodified) ]] || preload=(LD_PRELOAD="$LIBRARY")
    case $1 in
    ibacm) start_ibacm ;;
    service) start_serving ;;
    guarded) sa 'drop table' 'drop topology' && start_service && eventually logged service 'QoS is off' ;;
    map*) [[ -s /run/fabric.map ]] || "$LAB/on-node" spare rdmaresolve map --output /run/fabric.map 'node[0-203]' 2>/dev/null ;;
    esac
    daemon=$(xargs </run/started)
    ip neighbour flush dev ib0 nud all
    forget_neighbours
    [[ $2 == cold ]] || ip -batch /run/neighbours
    sa "${3:-rate 50}"
    gather_job "${5:-8}" 0 "${preload[@]}" rank 4 "${4:-200}" 2000
    if [[ $1 == map* ]]; then
        sa 'drop table'
        RDMARESOLVE_MAP=/run/fabric.map start_service {GATE_FD}>&-
        daemon=$SERVICE
        eventually logged service 'answering the kernel'
    fi
    release_job
    wait "${RANKS[@]}"
    # IPoIB goes on asking for a second after the last ARP request.
    [[ $2 != cold ]] || sleep 1.2
    cat /run/out/rank-*.log | tr '=' ' ' | awk -v queries=$(($(count path_get) + $(count path_table))) -v broadcasts="$(counter arp_broadcasts)" \
        '$2 == "resolved" { routes += $3; if ($9 > ms) ms = $9 } END { print routes, queries, ms / 1000, broadcasts }'
    sa idle
    [[ ! $daemon ]] || { kill "$daemon" && eventually gone "$daemon"; }
}
