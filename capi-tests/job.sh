# shellcheck shell=bash
# A job of many processes that start together. Needs harness.sh.

all_ready() { (($(cat /run/out/rank-*.log | grep -c ready) == $1)); }

# start_job PROCESSES PORT_STEP COMMAND...: PORT in the command stands for each rank's port number.
# The ranks wait until all are ready. Their pids are in RANKS.
start_job() { gather_job "$@" && release_job; }
release_job() { exec {GATE_FD}>&-; }
gather_job() {
    local rank command=("${@:3}")
    rm -f /run/out/rank-*.log /run/gate
    mkfifo -m 644 /run/gate
    exec {GATE_FD}<>/run/gate
    RANKS=()
    for ((rank = 0; rank < $1; rank++)); do
        start "rank-$rank" "${AS_USER[@]}" GATE=/run/gate "${command[@]/#PORT/$((7000 + rank * $2))}" {GATE_FD}>&-
        RANKS+=($!)
    done
    within 120000 all_ready "$1"
    reset_count
}

# finish_job DIGEST [RANK...]: these ranks, or all, end well and with these paths.
finish_job() {
    local rank ranks=("${@:2}")
    ((${#ranks[@]})) || ranks=("${!RANKS[@]}")
    for rank in "${ranks[@]}"; do
        wait "${RANKS[rank]}"
        has "$(<"/run/out/rank-$rank.log")" "$1 "
    done
}

job() {
    start_job "${@:2}"
    finish_job "$1"
}

# slowest FIELD: its highest value among the ranks.
slowest() { grep -h resolved /run/out/rank-*.log | field "$1" | sort -n | tail -1; }
