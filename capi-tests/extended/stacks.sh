# shellcheck shell=bash
# Who gains: real MPI, libraries and storage, with their defaults.
# Nodes: 16, CPUs: 2

source capi-tests/harness.sh

export HWLOC_COMPONENTS=-gl,-opencl,-pci,-linuxio RDMARESOLVE_TTL=600
ulimit -l unlimited
hostname client
ON_NODE=$LAB/on-node

# queries COMMAND: what it costs the SA, from a cold start. PRELOAD is for its RDMA programs.
queries() {
    rm -rf /dev/shm/rdmaresolve-* /run/nodes/*/dev/shm/rdmaresolve-*
    reset_count
    "$@" >/run/out/stack.log 2>&1 || fail "$* failed" >&2 || return
    count
}

# compare COMMAND: sets the four counts, with stock, the preload, `qos off` and the service.
compare() {
    STOCK=$(PRELOAD='' queries "$@")
    WITH_LIBRARY=$(PRELOAD=$LIBRARY queries "$@")
    QOS_OFF=$(PRELOAD=$LIBRARY RDMARESOLVE_QOS=off queries "$@")
    start_serving
    start far-service "$ON_NODE" server exec rdmaresolve serve
    eventually logged far-service loaded
    SERVED=$(PRELOAD=$LIBRARY queries "$@")
    note "stock $STOCK, preload $WITH_LIBRARY, qos off $QOS_OFF, service $SERVED"
}
gains() { at_most "$WITH_LIBRARY" $((STOCK - 1)) && at_most "$QOS_OFF" "$WITH_LIBRARY" && same "$SERVED" 0; }
only_the_service_gains() { at_most 1 "$STOCK" && same "$SERVED" 0; }
asks_nothing() { same "$STOCK $WITH_LIBRARY $SERVED" "0 0 0"; }

open_mpi() {
    mpirun.openmpi --allow-run-as-root --mca plm_rsh_agent "$ON_NODE" --mca mpi_yield_when_idle 1 --bind-to none \
        -H client:3,server:3 "$@" env LD_PRELOAD="$PRELOAD" $T/all-to-all.openmpi | grep '6 ranks talked'
}
test_open_mpi_on_libfabric() { compare open_mpi --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm'; gains; }
test_open_mpi_on_ucx() { compare open_mpi --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=ib,self; asks_nothing; }

# mpich LAUNCHER BUILD
mpich() {
    "$1" -launcher ssh -launcher-exec "$ON_NODE" -iface ib0 -hosts client:3,server:3 \
        env LD_PRELOAD="$PRELOAD" "$T/all-to-all.$2" | grep '6 ranks talked'
}
test_mpich_on_libfabric() { MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER='verbs;ofi_rxm' compare mpich target/mpich/bin/mpiexec ofi; gains; }
test_mpich_on_ucx() { UCX_TLS=ib,self compare mpich mpiexec.mpich mpich; asks_nothing; }

# pair SERVER_COMMAND CLIENT_COMMAND: three runs, since one connection has nothing to share.
pair() {
    for _ in {1..3}; do
        "$ON_NODE" server exec "$1" &
        eventually is_listening
        LD_PRELOAD=$PRELOAD timeout 100 bash -c "$2" || return
        kill -KILL $! 2>/dev/null
        wait $!
    done
    true
}
is_listening() { has "$(ip netns exec server rdma resource show cm_id; ip netns exec server ss -ltn)" LISTEN; }

test_libfabric() { compare pair 'fi_pingpong -p verbs -e msg -I 1 -S 64' 'fi_pingpong -p verbs -e msg -I 1 -S 64 198.18.0.2'; only_the_service_gains; }

fi_info_for_a_peer() { LD_PRELOAD=$PRELOAD fi_info -p verbs -n 198.18.0.2 -P 7471; }
test_fi_info_pays_a_query() { compare fi_info_for_a_peer; same "$STOCK $SERVED" "0 0"; at_most 1 "$WITH_LIBRARY"; }

tos_after_getaddrinfo() { LD_PRELOAD=$PRELOAD probe <<<$'info server 7471\nroute server 7471 tos=32'; }
test_a_tos_set_after_getaddrinfo_pays_a_query() { compare tos_after_getaddrinfo; same "$STOCK $WITH_LIBRARY $SERVED" "1 2 0"; }

test_ucx_with_rdmacm() {
    export UCX_SOCKADDR_TLS_PRIORITY=rdmacm
    compare pair "$T/ucx-client-server" "$T/ucx-client-server -a 198.18.0.2"
    gains
}
test_ucx_without_rdmacm() {
    export UCX_SOCKADDR_TLS_PRIORITY=tcp
    compare pair "$T/ucx-client-server" "$T/ucx-client-server -a 198.18.0.2"
    asks_nothing
}

test_fio() {
    local job='fio --name=rdma --ioengine=rdma --port=8998 --bs=4k --size=16k --thread'
    compare pair "$job --rw=read" "$job --rw=write --hostname=198.18.0.2 --verb=send"
    gains
}
test_perftest() { compare pair 'ib_write_bw -R -n 5 -F' 'ib_write_bw -R -n 5 -F -d vib0 198.18.0.2'; gains; }
test_rsockets() { compare pair 'rstream -S 64 -C 1 -I 1' 'rstream -s server -S 64 -C 1 -I 1'; gains; }

by_dlopen() { ${PRELOAD:+rdmaresolve run --dlopen} by-dlopen 198.18.0.2 5; }
test_a_client_that_needs_dlopen() { compare by_dlopen; gains; }

# The kernel's servers listen only in the first namespace, so these connect to this host's own port.
nfs_mount() {
    mount -i -t nfs4 -o vers=4.2,proto=rdma,port=20049,addr=198.18.0.1,clientaddr=198.18.0.1 198.18.0.1:/ /run/mounted &&
        cmp /run/{exported,mounted}/file && umount /run/mounted
}
test_nfs() {
    local never=2147483647 insecure_with_fsid=$((0x2402))
    modprobe -a nfsd nfsv4 rpcrdma
    mkdir /run/exported /run/mounted
    head -c 100000 /dev/urandom >/run/exported/file
    mount -t nfsd nfsd /proc/fs/nfsd
    echo '-3 +4' >/proc/fs/nfsd/versions
    echo 10 >/proc/fs/nfsd/nfsv4gracetime
    echo 'rdma 20049' >/proc/fs/nfsd/portlist
    echo 2 >/proc/fs/nfsd/threads
    # What mountd would tell the kernel.
    echo "nfsd 198.18.0.1 $never lab" >/proc/net/rpc/auth.unix.ip/channel
    echo "lab /run/exported $never $insecure_with_fsid 65534 65534 0" >/proc/net/rpc/nfsd.export/channel
    printf '%s\n' "lab 1 \\x00000000 $never /run/exported" >/proc/net/rpc/nfsd.fh/channel
    compare nfs_mount
    only_the_service_gains
}

nvme_connect() {
    echo transport=rdma,traddr=198.18.0.1,trsvcid=4420,nqn=lab >/dev/nvme-fabrics && eventually test -b /dev/nvme0n1 &&
        cmp /dev/nvme0n1 /run/disk && echo 1 >/sys/class/nvme/nvme0/delete_controller && eventually test ! -e /sys/class/nvme/nvme0
}
test_nvme_over_fabrics() {
    local target=/sys/kernel/config/nvmet setting
    modprobe -a nvmet_rdma nvme_rdma loop
    mount -t configfs none /sys/kernel/config
    head -c 1M /dev/urandom >/run/disk
    mkdir -p $target/subsystems/lab/namespaces/1 $target/ports/1
    for setting in subsystems/lab/{attr_allow_any_host=1,namespaces/1/{device_path="$(losetup -f --show /run/disk)",enable=1}} \
        ports/1/addr_{trtype=rdma,adrfam=ipv4,traddr=198.18.0.1,trsvcid=4420}; do
        echo -n "${setting#*=}" >"$target/${setting%%=*}"
    done
    ln -s $target/subsystems/lab $target/ports/1/subsystems/lab
    compare nvme_connect
    only_the_service_gains
}
