# shellcheck shell=bash
# A minute of load while nodes are replugged and the SM restarts with new LIDs.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

record_lids() {
    local node lids=()
    for node in {4..15}; do
        lids+=($(($(awk -v guid="$(printf '0x0002c903%08x' $((node + 1)))" '$1 == guid { print $2 }' /run/opensm/guid2lid))))
    done
    echo "$(soak) ${lids[*]}" >>/run/truth
}

test_soak() {
    local end=$((SECONDS + 60)) round=0 pids=() name
    # A huge page would look like a leak of 2 MB.
    echo never >/sys/kernel/mm/transparent_hugepage/enabled
    record_lids
    for name in first second; do
        start $name "${AS_USER[@]}" LD_PRELOAD="$LIBRARY" soak /run/truth
        pids+=($!)
    done
    while ((SECONDS < end)); do
        replug $((4 + round % 12))
        # Load, not a wait for anything: the paths must be seen to stay right.
        sleep 3
        stop_sm
        renumber $((4 + round * 5 % 12)) $((4 + (round * 5 + 1) % 12))
        record_lids
        start_sm
        soak >>/run/truth
        round=$((round + 1))
    done
    rm /run/truth
    wait "${pids[0]}"
    wait "${pids[1]}"
    note "$round restarts; $(cat /run/out/first.log)"
}
