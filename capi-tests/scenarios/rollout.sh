# shellcheck shell=bash
# The packages under a real systemd, and what root can see.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

INSTALLED=/usr/lib/$(cc -print-multiarch)/librdmaresolve.so.0

# systemd is the first process of a namespace, and knows no units but ours.
boot_systemd() {
    local unit
    mkdir -p /run/units
    for unit in sysinit basic multi-user shutdown; do echo '[Unit]' >/run/units/$unit.target; done
    ln -sf /usr/lib/systemd/system/rdmaresolve{,-modules,-map}.service /usr/lib/systemd/system/rdmaresolve-map.timer /run/units
    mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
    start systemd env container=lab SYSTEMD_UNIT_PATH=/run/units unshare --pid --mount-proc --kill-child \
        /lib/systemd/systemd --system --unit=basic.target --default-standard-output=inherit --default-standard-error=inherit
    UNSHARE=$!
    trap 'kill -KILL $UNSHARE; rm -rf /run/systemd /etc/ld.so.preload' EXIT
    eventually beside_systemd systemctl is-active basic.target
}
beside_systemd() { nsenter -t "$(pgrep -P "$UNSHARE")" -p -m -w"$PWD" "$@"; }
service_pid() { beside_systemd systemctl show -P MainPID rdmaresolve; }
is_serving() { same "$(rdmaresolve stats --json | jq -c '[.service_up, .system.paths]')" "[true,18]"; }

test_the_unit_through_an_upgrade_and_a_removal() {
    local directory pid
    dpkg --no-triggers -i target/rdmaresolve_*.deb
    modprobe -r rdma_ucm
    boot_systemd
    beside_systemd systemctl start rdmaresolve
    eventually is_serving
    sleep 1.1
    reset_count
    has "$(stock probe route node9 1)" sgid=
    same "$(count) $(probes)" "0 1"

    # A job that runs across the upgrade, in a container that has mounted the directory.
    directory=$(stat -c %i /run/rdmaresolve) pid=$(service_pid)
    same "$(/usr/bin/rdmaresolve run printenv LD_PRELOAD)" "$INSTALLED"
    start_probe "${AS_USER[@]}" /usr/bin/rdmaresolve run probe
    cached node9 1
    sa 'drop table'
    beside_systemd dpkg --no-triggers -i target/rdmaresolve_*.deb
    [[ $(service_pid) != @(0|"$pid") ]]
    same "$(stat -c %i /run/rdmaresolve)" "$directory"
    eventually is_serving_again
    says "$(stock probe route node10 1)" route node10 1

    # The timer's unit makes a map, and the service has the rights to use it. Once killed, it leaves nothing changed.
    sa idle
    printf '%s\n' 'HOSTS=node[0-15]' MAP=/run/unmounted/fabric.map >/etc/rdma/rdmaresolve-map.env
    exits 1 beside_systemd systemctl start rdmaresolve-map
    printf '%s\n' 'HOSTS=node[0-15] nonesuch' MAP=/run/fabric.map >/etc/rdma/rdmaresolve-map.env
    beside_systemd systemctl start rdmaresolve-map
    echo 'map /run/fabric.map' >/etc/rdma/rdmaresolve.conf
    beside_systemd systemctl reload rdmaresolve
    eventually solicits 1
    test -s /var/lib/rdmaresolve/table.map
    beside_systemd systemctl kill --signal KILL rdmaresolve
    eventually solicits 0
    rm /etc/rdma/rdmaresolve.conf
    beside_systemd systemctl restart rdmaresolve

    echo "$INSTALLED" >/etc/ld.so.preload
    has "$(beside_systemd dpkg --no-triggers -r rdmaresolve 2>&1)" "/etc/ld.so.preload names the library"
    exits 1 rdmaresolve doctor
    has "$output" "$INSTALLED does not exist, so every command prints an error"
    has "$output" "service: not running"
}
solicits() { same "$(sysctl -n net.ipv4.neigh.ib0.app_solicit)" "$1"; }
is_serving_again() { at_most 17 "$(rdmaresolve stats --json | jq '.system.paths // 0')"; }

test_doctor_finds_a_service_older_than_its_program() {
    cp $T/rdmaresolve /run/out/
    start service /run/out/rdmaresolve serve
    eventually is_serving
    exits 0 user rdmaresolve doctor
    lacks warning
    rm /run/out/rdmaresolve
    eventually is_outdated
}
is_outdated() { has "$(user rdmaresolve doctor)" "its program has been replaced"; }

test_the_tmpfiles_rule_spares_a_table_in_use() {
    setpriv --reuid 1001 env LD_PRELOAD="$LIBRARY" probe route node5 1
    start_probe
    ask route node5 1
    date -s '+2 days'
    trap "date -s '-2 days'" EXIT
    eventually is_touched
    systemd-tmpfiles --clean "$PWD/packaging/tmpfiles.conf"
    same "$(echo /dev/shm/*/paths.*)" /dev/shm/rdmaresolve-1000/$TABLE_FILE
}
is_touched() { ask route node5 1 && [[ $(find /dev/shm/rdmaresolve-1000/$TABLE_FILE -mmin -60) ]]; }

test_root_sees_and_flushes_every_users_table() {
    export RDMARESOLVE_TTL=600
    ours peers 3 1
    setpriv --reuid 1001 env LD_PRELOAD="$LIBRARY" peers 5 1
    # What a user leaves there is not trusted.
    user mkdir /dev/shm/rdmaresolve-1002
    install -d -m 700 -o 1003 /dev/shm/rdmaresolve-1003
    ln -s /etc/passwd /dev/shm/rdmaresolve-1003/$TABLE_FILE
    exits 0 rdmaresolve stats --prometheus
    has "$output" 'rdmaresolve_paths{table="user",uid="1000"} 3'
    has "$output" 'rdmaresolve_sa_queries_total{table="user",uid="1001"} 5'
    has "$output" $'\nrdmaresolve_service_up 0'
    has "$output" 'skipped /dev/shm/rdmaresolve-1003'
    exits 1 user rdmaresolve flush --all-users
    has "$(rdmaresolve flush --all-users)" "dropped 5 paths from the table of user 1001"
    same "$(user rdmaresolve stats --json | jq .user.paths)" 0
}

test_the_prolog_warms_a_jobs_nodes_and_logs_when_it_runs_out_of_time() {
    sed "s|/usr/bin/rdmaresolve|$T/rdmaresolve|; s|/usr/bin/logger|/bin/echo|; s/ALLOWED=30/ALLOWED=2/" packaging/examples/prolog >/run/out/prolog
    same "$(env -i SLURM_JOB_ID=7 'SLURM_JOB_NODELIST=node[4-8]' /bin/bash /run/out/prolog)" ""
    same "$(rdmaresolve stats --json | jq .user.paths)" 5
    sa 'drop path'
    has "$(env -i SLURM_JOB_ID=7 'SLURM_JOB_NODELIST=node[9-12]' /bin/bash /run/out/prolog)" "job 7: warm ran out of time after 2 s"
}

test_the_dashboard_and_the_alerts_name_only_metrics_that_exist() {
    jq -e .panels packaging/examples/dashboard.json
    exits 1 grep -vxFf <(rdmaresolve stats --prometheus | awk '$2 == "TYPE" { print $3 }') <(grep -ohE 'rdmaresolve_\w+' packaging/examples/{dashboard.json,alerts.yml})
}

test_the_services_figures() {
    start_serving
    ours peers 10 1
    exits 0 rdmaresolve stats --json
    same "$(jq -c '[.users["1000"].service_table_hits, .system.table_fill_ratio > 0.9, .system.table_age_seconds > 0]' <<<"$output")" "[10,true,true]"
    same "$(jq -c '.system.ports["vib0/1"] | keys' <<<"$output")" '["backlog","sa_reply_seconds","window"]'
    same "$(jq '.system.ports["vib0/1"].sa_reply_seconds > 0' <<<"$output")" true
}
