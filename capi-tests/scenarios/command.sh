# shellcheck shell=bash
# The rdmaresolve command, and the ways to install it.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

CLI=(user rdmaresolve)

test_query_shows_the_sas_path_and_who_answered() {
    local dlid
    dlid=$(truth 1 | field dlid)
    exits 0 "${CLI[@]}" query server:7471 --verify
    has "$output" "198.18.0.2:7471  (getaddrinfo, "
    has "$output" "-> $dlid, SL 0, MTU 4096, 40 Gb/s, lifetime 1.1 s  (SA, "
    has "$output" "matches a fresh answer"
    reset_count
    exits 0 "${CLI[@]}" query --json server:7471 "[$(gid 5)]:9"
    same "$(jq -c 'map([.path.answered_by, .path.dlid])' <<<"$output")" "[[\"user table\",$dlid],[\"SA\",$(truth 5 | field dlid)]]"
    same "$(count)" 1
}

test_query_names_the_cause_of_a_failure() {
    exits 1 "${CLI[@]}" query no-such-host 198.19.0.1 fe80::99 server:70000 localhost server
    has "$output" "Name or service not known"
    has "$output" "no neighbour answers"
    has "$output" "the SA has no path"
    has "$output" "not a port"
    has "$output" "loopback"
    has "$output" "MTU 4096"
    exits 1 "${CLI[@]}" query --source server node5
    has "$output" "the source address is not this host's"
    exits 1 "${CLI[@]}" query --pkey 0x8001 "$(gid 5)"
    has "$output" "no port of this host is in partition 0x8001"
    exits 2 "${CLI[@]}" query --port 70000 server
    exits 2 "${CLI[@]}" warm 'node[4-'
    same "$("${CLI[@]}" query --json $'a"b\\\n' | jq -r '.[0].host')" $'a"b\\'
}

test_query_does_not_take_ibacm_for_the_sa() {
    start_ibacm
    has "$("${CLI[@]}" query node7)" "(ibacm or the SA, "
    has "$("${CLI[@]}" warm node8)" "sent to ibacm first"
    pkill -KILL ibacm
    eventually gone "$(</run/ibacm.pid)"
}

test_query_takes_a_source_and_a_tos() {
    write_qos_policy
    restart_sm -Q -Y /run/qos
    exits 0 rdmaresolve query --json --verify --source client --tos 32 node5
    same "$(jq -c '.[0] | [.path.sl, .verify.matches, .verify.direct]' <<<"$output")" "[3,true,true]"
    restart_sm
}

test_verify_finds_a_stale_path_and_flush_drops_it() {
    export RDMARESOLVE_TTL=600
    "${CLI[@]}" query node9:7471
    write_qos_policy
    restart_sm -Q -Y /run/qos
    exits 3 "${CLI[@]}" query node9:7471 --verify
    has "$output" "DIFFERS from a fresh answer: LID $(truth 9 | field slid) -> $(truth 9 | field dlid), SL 5,"
    same "$("${CLI[@]}" flush)" "dropped 1 paths from your table"
    exits 0 "${CLI[@]}" query node9:7471 --verify
    restart_sm
}

test_verify_says_when_a_cache_is_in_the_way() {
    start_service
    eventually logged service loaded
    exits 1 "${CLI[@]}" query node9 --verify
    has "$output" "stands before the SA"
    reset_count
    exits 0 rdmaresolve query node9 --verify
    lacks "stands before the SA"
    same "$(count)" 1
    same "$("${CLI[@]}" cache --json | jq 'map(select(.source == "system")) | length')" 18
    rdmaresolve flush --system
    eventually fetched_again
}
fetched_again() { same "$(count path_table)" 1; }

test_warm_cache_and_stats_agree_with_the_sa() {
    export RDMARESOLVE_TTL=600
    printf '\xef\xbb\xbfnode9 slots=4\r\n# spare\r\n\r\n  node10:8\r\nnode[5-6]\r\n' >/run/out/hosts
    reset_count
    exits 1 "${CLI[@]}" warm 'node[5-8],no-such-host' ./hosts --port 7471
    has "$output" "no-such-host: Name or service not known"
    has "$output" "6 of 7 hosts resolved"
    ours probe route node10 7471
    same "$(count)" 6

    same "$("${CLI[@]}" cache | awk -v gid="$(gid 9)" '$6 == gid { print $1, $5, $8 }')" "user $(truth 9 | field dlid) 0x1061d2f"
    same "$("${CLI[@]}" stats --json | jq -c '[.user.sa_queries, .user.route_hits, .user.paths, .system]')" "[6,1,6,null]"
    has "$("${CLI[@]}" stats --prometheus)" 'rdmaresolve_sa_queries_total{table="user"} 6'
    "${CLI[@]}" stats | grep -E '^sa_queries +6 +- '

    "${CLI[@]}" warm "[$(gid 9)]:7471" --timeout 30
    same "$("${CLI[@]}" cache | awk -v gid="$(gid 9)" '$6 == gid { print $9 }' | sort | xargs)" "qos:0 traffic:0"
}

test_run_reports_and_keeps_the_exit_status() {
    reset_count
    exits 0 "${CLI[@]}" run --report sh -c 'peers 10 1 && peers 10 1'
    has "$output" "routes: 10 hits, 10 misses (0 shared a query); SA queries: $(count)"
    for program in true probe; do exits 0 "${CLI[@]}" run --report $program; lacks dlopen; done
    exits 7 "${CLI[@]}" run sh -c 'exit 7'
    exits 143 "${CLI[@]}" run --report sh -c 'kill $$'
    exits 127 "${CLI[@]}" run ./no-such-program
    exits 127 "${CLI[@]}" run --report ./no-such-program
    install /dev/stdin /run/out/bare <<<'exit 9'
    exits 9 "${CLI[@]}" run --report ./bare
}

# dlopen_hits COMMAND: a program that uses dlopen and dlsym gets hits only with --dlopen.
dlopen_hits() {
    has "$(user "$1" run --report by-dlopen 198.18.0.6 20 2>&1)" "add --dlopen"
    user "$1" flush
    reset_count
    exits 0 user "$1" run --dlopen --report by-dlopen 198.18.0.6 20
    same "$(count)" 1
    has "$output" "dlid=$(truth 5 | field dlid)"
    has "$output" "routes: 19 hits"
    same "$(user "$1" run --dlopen probe keep node5 1 2>&1)" "$(truth 5)"
}
test_run_catches_dlopen() {
    dlopen_hits rdmaresolve
    has "$(user GLOBAL=1 rdmaresolve run --report by-dlopen 198.18.0.6 1 2>&1)" "add --dlopen"
    # A plugin that links librdmacm is reached by the preload, though this one makes no call.
    exits 0 user rdmaresolve run --report as-plugin $T/probe </dev/null
    has "$output" "resolved no name"
    lacks "--dlopen"
}

test_doctor_passes_a_sound_host() {
    exits 0 "${CLI[@]}" doctor --json
    same "$(jq -c 'map(.level) | unique' <<<"$output")" '["ok"]'
    has "$output" "LID $(truth 1 | field slid), SM at LID"
    has "$output" "198.18.0.1 on ib0"
}

finds() {
    exits 1 "${@:2}" doctor
    has "$output" "$1"
    has "$output" "-> "
}
test_doctor_finds_no_device() { ip netns add bare; finds "no RDMA device" ip netns exec bare rdmaresolve; }
test_doctor_finds_a_silent_sa() {
    kill -STOP "$(</run/opensm.pid)"
    finds "the SA does not answer" "${CLI[@]}"
    finds "the SA does not answer" rdmaresolve
}
test_doctor_finds_a_bad_line() {
    printf 'ttl 5\nroute_wait soon\n' >/etc/rdma/rdmaresolve.conf
    finds '/etc/rdma/rdmaresolve.conf:2: route_wait takes a time' "${CLI[@]}"
}
test_doctor_finds_a_log_that_cannot_be_written() { finds "cannot write the log" user RDMARESOLVE_LOG=/etc/log rdmaresolve; }
test_doctor_finds_ipoib_without_an_address() {
    ip -n spare address flush dev ib0
    has "$(ip netns exec spare rdmaresolve doctor)" "warning  IPoIB"
}
test_doctor_tells_a_dead_service_from_a_stopped_one() {
    export RDMARESOLVE_TTL=600
    start_service
    eventually doctor_says "service: running"
    kill "$SERVICE"
    wait "$SERVICE"
    doctor_says "service: not running"
    start_service
    eventually doctor_says "service: running"
    kill -STOP "$SERVICE"
    eventually doctor_says "service: it hung"
    kill -KILL "$SERVICE"
    eventually gone "$SERVICE"
    doctor_says "service: it died"
}
doctor_says() { has "$(rdmaresolve doctor)" "$1"; }
test_doctor_finds_an_exposed_table() {
    ours probe route node5 1
    chmod 666 /dev/shm/rdmaresolve-1000/$TABLE_FILE
    finds "permissions are unsafe" "${CLI[@]}"
}
test_doctor_finds_a_port_down() {
    echo down 0 >/proc/vib
    trap 'echo up 0 >/proc/vib; restart_sm' EXIT
    finds "vib0/1: the InfiniBand port is down" "${CLI[@]}"
}

# works_installed PREFIX LIBDIR: with the build tree's copies out of reach.
works_installed() {
    local flags program
    read -ra flags < <(PKG_CONFIG_PATH=$2/pkgconfig pkg-config --cflags --libs rdmaresolve)
    for program in own-calls.c "peers.c common.c"; do
        # shellcheck disable=SC2086
        (cd capi-tests/programs && cc -Wall -Wextra -Werror -Wl,--as-needed $program "${flags[@]}" -o "/run/out/${program%%.*}")
    done
    mount -t tmpfs hidden "$CHECKOUT"
    mv $LIBRARY $LIBRARY.away
    trap 'mv $LIBRARY.away $LIBRARY; umount -l "$CHECKOUT"' EXIT

    same "rdmaresolve $(user ./own-calls)" "$("$1/bin/rdmaresolve" --version)"
    reset_count
    user ./peers 50 1 same
    at_most "$(count)" 3
    start server ip netns exec server rping -s -C 3 -V
    eventually listening server $!
    has "$(user "$1/bin/rdmaresolve" run --report rping -c -a server -C 3 -V 2>&1)" "routes: 0 hits, 1 misses"
    wait $!
    dlopen_hits "$1/bin/rdmaresolve"
}

test_the_deb() {
    dpkg --no-triggers -i target/rdmaresolve_*.deb
    (works_installed /usr "/usr/lib/$(cc -print-multiarch)")
    dpkg --no-triggers -r rdmaresolve
}

test_make_install_and_uninstall() {
    make -s install
    (works_installed /usr/local /usr/local/lib)
    make -s uninstall
    same "$(find /usr/local/{bin,lib,include,share} -maxdepth 3 -name '*rdmaresolve*')" ""
}

# The backquotes are the manual's.
# shellcheck disable=SC2016
test_only_the_intended_symbols_are_exported() {
    same "$(nm -D --defined-only "$LIBRARY" | cut -d' ' -f3 | sort)" \
        "$({ sed -n '/^## Symbols/,/^## /s/^| \([^|]*\) |.*/\1/p' docs/compatibility.md | grep -oP '`\K\w+(?=`)'; } | sort)"
}
