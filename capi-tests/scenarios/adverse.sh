# shellcheck shell=bash
# We resolve what stock does, under SAs and peers that are slow, lossy or silent. The benchmark compares the times.
# Nodes: 1024, CPUs: 1

source capi-tests/adversity.sh

OURS=LD_PRELOAD=$LIBRARY

# ends_with COUNTS CASE: and the routes came through us.
ends_with() {
    "case_$2" >/run/out/case.log
    note "$(grep resolved /run/out/case.log)"
    logged case "$1 "
    (($(calls_seen) > 0))
}

test_a_slow_sa_that_loses_queries() { ends_with resolved=200 slow_and_lossy; }
test_an_sa_that_takes_most_of_the_timeout() { ends_with resolved=200 short_timeout; }
test_a_silent_sa_while_processes_come_and_go() { ends_with timed_out=1 silent_beside_short_lives; }
test_a_thousand_peers_that_ignore_probes() { ends_with resolved=1000 peers_ignore_probes; }
test_the_service_loses_a_query() { ends_with resolved=1 service_query_lost; }
test_the_service_is_denied_only_its_table() { ends_with resolved=1000 service_table_dropped; }

test_a_peer_that_has_died_unheard_is_asked_about_by_the_service_and_the_kernel() {
    with_a_full_table
    sa 'drop report'
    peers_are down 10 10
    eventually has_no_path 10
    reset_count
    has "$(contender rank 10 1 20000)" 'failed=1 '
    at_most "$(count)" 3
    (($(calls_seen) > 0))
    peers_are up 10 10
    eventually has_path 10
}

# The kernel sends the killed job's queries some seconds later, so no test after this one may count queries.
test_a_route_goes_ahead_of_another_users_job() {
    reset_count
    ends_with resolved=1 service_route_behind_a_job
    # Behind the job, it would have waited for 1,000.
    at_most "$(count)" 900
}

test_rdma_client_connects_though_its_first_query_is_lost() {
    sa 'latency 300' 'lose-next 1'
    pair rdma_server rdma_client -s server
}
