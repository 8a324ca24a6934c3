# shellcheck shell=bash
# Harmless inside any process, and when the SA is silent.
# Nodes: 16, CPUs: 2

source capi-tests/harness.sh

# As an ordinary user who may also signal the SA.
with_sa() {
    timeout 120 setpriv --reuid 1000 --regid 1000 --clear-groups --inh-caps +kill --ambient-caps +kill \
        env SA_PID="$(</run/opensm.pid)" LD_PRELOAD="$LIBRARY" "$@"
}
start_listeners() {
    start_listener server 0.0.0.0
    start_listener spare 0.0.0.0
}

test_a_silent_sa_gives_each_id_one_error() { with_sa waiting silent-sa; }
test_a_listeners_own_address_needs_no_sa() { with_sa RDMARESOLVE_ROUTE_WAIT=5s waiting own-address; }
test_dead_addresses_do_not_add_up() {
    exits 0 ours waiting dead-addresses
    note "$output"
}
test_waiting_ids_can_be_destroyed_and_migrated() { with_sa $T/asan/waiting destroy-and-migrate; }
test_synchronous_ids_on_nonblocking_channels() { with_sa LD_LIBRARY_PATH="$T/symbolic" waiting pending; }
test_a_killed_asker_is_replaced() { ours waiting killed-asker; }
test_a_stopped_asker_is_replaced() { ours waiting stopped-asker; }
test_an_asker_that_fetches_no_event_is_replaced() { ours waiting idle-asker; }
test_an_applications_own_path_is_not_learned() { ours waiting own-path; }

# Linux 5.10 accepts it, with stock as with us, and the process can then never end.
test_a_timeout_of_zero_is_refused_though_the_path_is_cached() {
    if [[ $(uname -r) == 5.10.* ]]; then note "not run on this kernel"; else ours waiting no-timeout; fi
}

test_a_refusal_reaches_every_id_and_is_not_cached() {
    echo down 9 >/proc/vib
    eventually has_no_path 9
    ours waiting no-path
    start_probe
    gives "route failed: EINVAL" node9 7471
    echo up 9 >/proc/vib
    eventually has_path 9
    says "$(truth 9)" route node9 7471
}

test_a_reply_that_raced_an_event_is_dropped() {
    start_probe
    ask route node5 1
    kill -STOP "$(</run/opensm.pid)"
    echo 'route node6 1 timeout=30000' >&7
    reset_count
    eventually asked_at_least 1
    user rdmaresolve flush
    kill -CONT "$(</run/opensm.pid)"
    read -r _ <&8
    says "$(truth 6)" route node6 1
    says "route_hits=0 sa_queries=3" counters
}

test_200_forks_beside_resolving_threads() { start_listeners; ours threads fork-beside-threads; }
test_forks_right_after_the_first_call() { start_listeners; ours threads fork-after-first-call; }
test_a_process_ends_after_pthread_exit() { ours threads main-exits; }
test_exit_with_lookups_in_flight() { ours threads exit-with-lookups; }
test_cancelled_threads() { start_listeners; ours threads cancel; }
test_signals_stay_the_hosts() { ours threads signals; }

test_descriptors_closed_and_reused() { ours host reuse-descriptors; }
test_a_closed_or_broken_stderr() { ours RDMARESOLVE_LOG=stderr host broken-stderr; }
test_setuid_midway() { LD_PRELOAD=$LIBRARY host drop-privileges; }
test_entering_namespaces_that_need_one_thread() { LD_PRELOAD=$LIBRARY host new-namespaces; }
test_a_process_that_only_looks_up_holds_nothing_once_idle() { ours host only-looks-up; }
test_no_descriptors_left() { ours host no-descriptors-left; }
test_no_memory_left() { ours host out-of-memory; }
test_no_memory_left_while_thousands_wait() { sa 'drop path'; ours host out-of-address-space; }
test_dlclose() { user LIBRARY="$LIBRARY" host unload; }
test_called_from_a_constructor() { sa 'latency 300'; ours PLUGIN="$T/constructor.so" host from-constructor; }
test_memory_is_fixed_whatever_is_asked() { ours lists fixed-memory; }

test_a_device_that_cannot_be_watched_gets_no_routes() {
    chmod 600 /dev/infiniband/uverbs0
    trap 'chmod 666 /dev/infiniband/uverbs0' EXIT
    exits 0 ours RDMARESOLVE_LOG=1 probe info node5 1
    has "$output" "vib0: cannot listen for port events"
    has "$output" $'\nno route'
}

test_a_step_of_the_wall_clock() {
    RDMARESOLVE_TTL=60 start_probe
    cached node5 1
    date -s '+1 day'
    gives_from_cache "$(truth 5)" node5 1
    date -s '-1 day'
}

test_read_only_file_systems() {
    # shellcheck disable=SC2016
    exits 0 unshare -m bash -c 'for d in / /run /dev/shm; do mount -o remount,bind,ro $d || exit; done
        printf "route node5 1\nroute node5 1\ncounters\n" | LD_PRELOAD=$LIBRARY probe'
    same "$output" "$(truth 5; truth 5; echo route_hits=1 sa_queries=1)"
}

test_a_setuid_program_ignores_the_environment() {
    install -m 4755 $T/probe /run/out/setuid-probe
    echo "$LIBRARY" >/etc/ld.so.preload
    exits 0 user RDMARESOLVE_LOG=/run/out/leaked RDMARESOLVE_DISABLE=1 ./setuid-probe keep node5 1 || true
    rm /etc/ld.so.preload
    same "$output" "$(truth 5)"
    [[ ! -e /run/out/leaked ]]
}

test_beside_librspreload() {
    local preload order
    preload=$(echo /usr/lib/*/rsocket/librspreload.so)
    for order in "$preload:$LIBRARY" "$LIBRARY:$preload"; do
        start server ip netns exec server env LD_PRELOAD="$preload" rstream -T s -S 64 -C 5 -I 2
        eventually listening server $!
        has "$(user LD_PRELOAD="$order" RDMARESOLVE_LOG=1 rstream -T s -s server -S 64 -C 5 -I 2 2>&1)" "route to 198.18.0.2"
        wait $!
        same "$(user LD_PRELOAD="$order" probe keep node5 1)" "$(truth 5)"
    done
}

test_the_log_says_who_answered() {
    printf '%s\n' 'route node5 1' 'route node5 1' 'keep node5 1' | ours RDMARESOLVE_LOG=/run/out/calls probe
    has "$(</run/out/calls)" "route to 198.18.0.6:1: asking the SA"
    has "$(</run/out/calls)" "route to 198.18.0.6:1: from user table"
    has "$(</run/out/calls)" 'getaddrinfo "node5" "1": address from getaddrinfo'
}

test_disable_passes_everything_through() {
    reset_count
    ours RDMARESOLVE_DISABLE=1 peers 20 1 same
    at_most 20 "$(count)"
    same "$(ours RDMARESOLVE_DISABLE=1 probe info node5 1)" "no route"
    [[ ! -e /dev/shm/rdmaresolve-1000 ]]
}
