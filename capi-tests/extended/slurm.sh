# shellcheck shell=bash
# The example prolog under Debian's Slurm. This host runs the slurmd of node0.
# Nodes: 16, CPUs: 1

source capi-tests/harness.sh

set_up() {
    cp -a target/slurm/usr /
    for daemon in slurm{ctld,d,stepd}; do ln -s "$daemon-wlm" "/usr/sbin/$daemon"; done
    cp "$T/rdmaresolve" /usr/bin
    install -D packaging/examples/prolog /etc/slurm/prolog.d/50-rdmaresolve
    printf '%s\n' ClusterName=lab SlurmctldHost=localhost AuthType=auth/none CredType=cred/none \
        ProctrackType=proctrack/pgid MpiDefault=none StateSaveLocation=/run/slurm SlurmdSpoolDir=/run/slurm 'Prolog=/etc/slurm/prolog.d/*' \
        'NodeName=node0 NodeAddr=127.0.0.1' 'PartitionName=all Nodes=ALL Default=yes' >/etc/slurm/slurm.conf
    mkdir /run/slurm
    echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
    echo localhost >/proc/sys/kernel/hostname
}

is_idle() { same "$(sinfo -h -o %t)" idle; }
start_slurm() {
    start slurmctld slurmctld -D -c -i
    start slurmd slurmd -D -N node0
    within 120000 is_idle
}

test_a_jobs_nodes_are_warmed_before_it_starts() {
    start_slurm
    same "$(srun rdmaresolve cache --json | jq -r '.[].path.dgid')" "$(gid 0)"
}

test_a_warm_that_fails_is_logged_and_drains_no_node() {
    printf '#!/bin/sh\necho "$@" >/run/out/logger.log\n' >/run/logger
    chmod +x /run/logger
    sed -i 's|^SUFFIX=|&-nonesuch|; s|^LOGGER=.*|LOGGER=/run/logger|' /etc/slurm/prolog.d/50-rdmaresolve
    start_slurm
    same "$(srun echo ran)" ran
    logged logger 'warm did not resolve every host.*node0-nonesuch'
    eventually is_idle
}
