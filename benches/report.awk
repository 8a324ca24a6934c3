# Turns "ROW CONTENDER VALUE" samples into Markdown tables. It fails if any that it needs is missing.

NF != 3 || $3 !~ /^[0-9.e+-]+$/ { bad_line = bad_line ? bad_line : NR }
{ samples[$1, $2, ++count[$1, $2]] = $3 }

function refuse(problem) {
    print "report: " problem >"/dev/stderr"
    exit 1
}

function quantile(row, who, q,    sorted, i, j) {
    if (!count[row, who]) refuse("there is no sample of " row " for " who)
    for (i = 1; i <= count[row, who]; i++) {
        for (j = i; j > 1 && sorted[j - 1] > samples[row, who, i]; j--) sorted[j] = sorted[j - 1]
        sorted[j] = samples[row, who, i]
    }
    return sorted[int(1.5 + q * (count[row, who] - 1))]
}

function median(row, who) { return quantile(row, who, 0.5) }
function mean(row, who,    i, sum) {
    median(row, who)
    for (i = 1; i <= count[row, who]; i++) sum += samples[row, who, i]
    return sum / count[row, who]
}
function number(value) { return sprintf(value >= 100 || value == int(value) ? "%.0f" : value >= 10 ? "%.1f" : "%.2f", value) }

function cell(row, who) {
    if (!count[row, who]) return ""
    if (count[row, who] == 1) return number(median(row, who))
    return number(median(row, who)) " (" number(quantile(row, who, 0.25)) "-" number(quantile(row, who, 0.75)) ")"
}

function measured(row, title) {
    median(row, "ours")
    print "| " title " | " cell(row, "floor") " | " cell(row, "ours") " | " cell(row, "stock") " | " cell(row, "ibacm") " |"
}

function target(title, value, bound, limit) {
    met = bound == "at most" ? value <= limit : value >= limit
    print "| " title " | " number(value) " | " bound " " limit " | " (met ? "met" : "**missed**") " |"
}

# The median over the rounds, each compared within itself, so that drift cancels.
function ratio(row, a, b,    i) {
    if (!count[row, a] || count[row, b] < count[row, a]) refuse(row " lacks samples for " a " or " b)
    count["ratio", a] = count[row, a]
    for (i = 1; i <= count[row, a]; i++) samples["ratio", a, i] = samples[row, a, i] / samples[row, b, i]
    return median("ratio", a)
}

function job_cells(row, who) {
    return number(median(row "_resolved", who)) " | " number(median(row "_queries", who)) " | " sprintf("%.1f", median(row "_seconds", who))
}

function job(label, known, cold, who) {
    print "| " label " | " job_cells(known, who) " | " job_cells(cold, who) " |"
}

function job_head(first) {
    print "| " first " | Routes of 1,600 | SA queries | Seconds | Cold: routes | SA queries | Seconds |\n|---|---|---|---|---|---|---|"
}

# Stock's cold queries fall into two groups, either of which a median may be in. So the lab's figure is the mean.
function agreement(title, row, who,    lab, model) {
    lab = mean(row, who)
    model = median("model_" row, who)
    target("Simulator / lab: " title " (" number(model) " / " number(lab) "), % off", percent_off(model, lab), "at most", 25)
}

# In some runs the kernel notices an answer only when its request times out, after 2 s.
function idle_cells(row, who,    i, stalls) {
    for (i = 1; i <= count[row, who]; i++) stalls += samples[row, who, i] >= 2
    return sprintf("%.2f | %.2f | %d of %d", quantile(row, who, 0), mean(row, who), stalls, count[row, who])
}

function idle_jobs(label, suffix) {
    print "| " label "8 processes | " idle_cells("cold_idle_seconds", "stock" suffix) " | " idle_cells("cold_idle_seconds", "ours" suffix) " |"
    print "| " label "1 process | " idle_cells("cold_lone_seconds", "stock" suffix) " | " idle_cells("cold_lone_seconds", "ours" suffix) " |"
    print "| " label "1 process, and the SA stalls for 0.9 s | " idle_cells("cold_stalled_seconds", "stock" suffix) " | " idle_cells("cold_stalled_seconds", "ours" suffix) " |"
}

function idle_target(title, row, suffix) {
    target(title, mean(row "_seconds", "ours" suffix) / mean(row "_seconds", "stock" suffix), "at most", 1.25)
}

function spread_starts(    nodes, s, row) {
    print "\n### A cold job with the preload alone, whose hosts start apart, simulated\n"
    print "| Nodes | At once: routes of 1,600 | SA queries | Seconds | Within 0.3 s: routes | SA queries | Seconds | Within 3 s: routes | SA queries | Seconds |\n|---|---|---|---|---|---|---|---|---|---|"
    split("1000 5000 10000 12000 14000", nodes)
    for (s = 1; s in nodes; s++) {
        row = "spread_" nodes[s]
        print "| " nodes[s] " | " job_cells(row, 0) " | " job_cells(row, 300) " | " job_cells(row, 3000) " |"
    }
}

function varying_sas(    percents, p, n) {
    print "\n### One process under an SA whose replies take about 300 ms, simulated\n"
    print "| They vary by | Routes of 200 | SA queries | Seconds | Cold: routes | SA queries | Seconds |\n|---|---|---|---|---|---|---|"
    split("0 10 25 50", percents)
    for (p = 1; p in percents; p++)
        for (n = 1; n <= 3; n += 2) job(percents[p] "%: " labels[n], "known_varying_" percents[p], "cold_varying_" percents[p], contenders[n])
}

function jobs(    n, s, k, row) {
    print "### Job start, measured in the lab\n"
    job_head("")
    for (n = 1; n <= 6; n++) job(labels[n], "known", "cold", contenders[n])
    for (k = 1; k in others; k++)
        for (n = 1; n <= 3; n += 2) job("Kernel " others[k] ": " labels[n], "known", "cold", contenders[n] "@" others[k])
    print "\n### A cold job to 200 peers under an idle SA, measured in the lab\n"
    print "| Seconds | Stock: least | Mean | Runs over 2 s | Ours: least | Mean | Runs over 2 s |\n|---|---|---|---|---|---|---|"
    idle_jobs("", "")
    for (k = 1; k in others; k++) idle_jobs("Kernel " others[k] ": ", "@" others[k])
    print "\n### A cold job straight after the service starts from a map, at 5 replies a second, measured in the lab\n"
    print "| | Routes of 1,600 | SA queries | Seconds | ARP broadcasts |\n|---|---|---|---|---|"
    print "| With the library | " job_cells("booted", "map") " | " number(median("booted_broadcasts", "map")) " |"
    print "| Without it | " job_cells("booted", "map-unmodified") " | " number(median("booted_broadcasts", "map-unmodified")) " |"
    print "\n### Job start, simulated\n"
    job_head("Nodes")
    for (s = 1; s <= 3; s++)
        for (n = 1; n <= 6; n++) if (n != 4) job(sizes[s] ": " labels[n], "known_" sizes[s], "cold_" sizes[s], contenders[n])
    spread_starts()
    varying_sas()
    print "\n### A week of the service, simulated\n"
    print "| Nodes | No map: hours to the last first fill | Time with a full table, % | Share of the SA, % | With a map and a reboot every 6 h: share, % |\n|---|---|---|---|---|"
    for (s = 1; s <= 3; s++) {
        row = "week_" sizes[s]
        print "| " sizes[s] " | " number(median(row, "fill_hours")) " | " sprintf("%.2f", median(row, "full_percent")) " | " number(median(row, "sa_percent")) " | " number(median(row, "rebooting_percent")) " |"
    }
}

function percent_off(model, lab) { return model == lab ? 0 : 100 * (model > lab ? model - lab : lab - model) / (lab ? lab : 1) }

function cells(    n, row, off) {
    print "\n### Random cells, in the simulator and in the lab\n"
    print "| Reply, ms | Loss, % | Replies a second | Timeout, ms | Processes x peers | Routes: simulator / lab | ms: simulator / lab | Off, % |\n|---|---|---|---|---|---|---|---|"
    for (n = 1; n <= 20; n++) {
        row = "cell" n
        off = percent_off(median(row "_ms", "model"), median(row "_ms", "lab"))
        if (percent_off(median(row "_resolved", "model"), median(row "_resolved", "lab")) > off) off = percent_off(median(row "_resolved", "model"), median(row "_resolved", "lab"))
        agreeing_cells += off <= 25
        printf "| %s | %s | %s | %s | %s x %s%s | %s / %s | %s / %s | %.0f |\n", median(row, "latency"), median(row, "loss"), median(row, "rate"),
            median(row, "timeout"), median(row, "processes"), median(row, "peers"), median(row, "is_cold") ? ", cold" : "",
            median(row "_resolved", "model"), median(row "_resolved", "lab"), median(row "_ms", "model"), median(row "_ms", "lab"), off
    }
}

function adverse(row, title) {
    print "| " title " | " number(median(row "_resolved", "stock")) " | " number(median(row "_ms", "stock")) " | " number(median(row "_resolved", "ours")) " | " number(median(row "_ms", "ours")) " |"
}

function adversity() {
    print "\n### Slow, lossy and silent SAs, measured in the lab\n"
    print "| Situation | Stock: routes | ms | Ours: routes | ms |\n|---|---|---|---|---|"
    adverse("bursts_of_128", "Idle SA, 1,000 peers in bursts of 128")
    adverse("routes_of_2000", "Idle SA, 2,000 routes at once, their addresses not timed")
    adverse("slow_and_lossy", "Replies take 600 ms and a tenth are lost, 200 peers")
    adverse("half_lost", "Half are lost at random, 200 peers")
    adverse("short_timeout", "Replies take 300 ms, timeout 500 ms, 200 peers")
    adverse("reply_after_the_timeout", "The reply takes 120 ms, timeout 100 ms")
    adverse("first_query_lost", "Replies take 300 ms and the first query is lost")
    adverse("silent_beside_short_lives", "Silent SA, while other processes come and go")
    adverse("peers_ignore_probes", "1,000 cached peers ignore probes")
    adverse("service_query_lost", "Service: one query is lost, timeout 500 ms")
    adverse("service_slow_and_lossy", "Service: replies take 600 ms and 19% are lost, 200 peers")
    adverse("service_peer_ignores_probes", "Service: the peer ignores probes, timeout 100 ms")
    adverse("service_table_dropped", "Service: its table is dropped, 1,000 peers")
    adverse("service_dead_peers", "Service: a tenth of 1,000 peers are down")
    adverse("service_route_behind_a_job", "Service: one route behind another user's 1,000, at 50 a second")
}

function pass_cells(row) {
    return number(median(row, "stock")) " | " number(median(row, "ours")) " | " sprintf("%.2f", ratio(row, "ours", "stock"))
}

function interface(title, shape, peers) {
    print "| " title " | " peers " | " pass_cells(shape "_" peers "_first") " | " pass_cells(shape "_" peers "_again") " |"
}

function interfaces(    n) {
    print "\n### Each way of resolving, under an idle SA, measured in the lab\n"
    print "| Calls | Ids | Uncached: stock, ms | Ours, ms | Ratio | Again: stock, ms | Ours, ms | Ratio |\n|---|---|---|---|---|---|---|---|"
    for (n = 1; n in shapes; n++) {
        interface(shape_titles[n], shapes[n], 20)
        interface(shape_titles[n], shapes[n], many[n])
    }
    interface("All at once", "all", 20000)
}

function calls(    n) {
    print "\n### Single calls\n"
    print "| Measure: median (quartiles) | Floor | Ours | Stock | Stock with ibacm |\n|---|---|---|---|---|"
    for (n = 1; n <= 7; n++) measured(forms[n], "Hit " titles[n] ", ns")
    measured("spread", "Hit among 10,000 peers, ns")
    measured("writer", "Hit beside a busy writer, ns")
    measured("tail", "99.9th percentile of a hit, ns")
    measured("threads", "Speed kept beside a second thread")
    measured("processes", "Speed kept beside a second process")
    measured("load", "Load time, us")
    measured("warm", "Lab: confirmed route, us")
    measured("warm-beside-ibacm", "Lab: confirmed route while ibacm runs, us")
    measured("probed", "Lab: route that needs a probe, us")
    measured("cold", "Lab: cold route, us")
    measured("lab-address", "Lab: known address, us")
    measured("roce-address", "Lab: RoCE address, us")
    measured("roce", "Lab: RoCE route, us")
    measured("first", "Lab: a user's first process, with one route, ms")
    measured("idle", "Lab: 16 processes x 500 peers, idle SA, ms")
    measured("memory", "Lab: private memory after 1,000 peers, kB")
    measured("queries", "Lab: SA queries, 16 processes x 1,000 peers")
    print "| The same with our service | | " number(median("queries", "service")) " | | |"
}

function targets(    n) {
    print "\n### Targets\n\n| Ratio or amount | Measured | Target | |\n|---|---|---|---|"
    target("Busy SA: job start / the limit of 4 s", median("known_seconds", "ours") / 4, "at most", 1.15)
    target("Busy SA: queries / distinct paths", median("known_queries", "ours") / 200, "at most", 1.05)
    target("Busy SA, cold: seconds", median("cold_seconds", "ours"), "at most", 10)
    target("Busy SA, cold: queries", median("cold_queries", "ours"), "at most", 480)
    idle_target("Idle SA, cold job of 8 processes / stock", "cold_idle", "")
    for (n = 1; n in others; n++) idle_target("The same on kernel " others[n], "cold_idle", "@" others[n])
    idle_target("Idle SA, cold job of 1 process / stock", "cold_lone", "")
    target("Known address / stock", ratio("lab-address", "ours", "stock"), "at most", 1.05)
    target("RoCE address / stock", ratio("roce-address", "ours", "stock"), "at most", 1.05)
    target("Silent SA: queries for 8 x 30 routes", median("silent_queries", "ours"), "at most", 100)
    target("Silent SA: time to the last error / timeout", median("silent_seconds", "ours") / 2, "at most", 1.2)
    target("Idle SA, 16 processes x 500 peers / stock", ratio("idle", "ours", "stock"), "at most", 0.45)
    target("A user's first process / stock", ratio("first", "ours", "stock"), "at most", 1.15)
    target("Cold route / stock", ratio("cold", "ours", "stock"), "at most", 1.15)
    for (n = 1; n in shapes; n++)
        target("Uncached, " many[n] " ids / stock. " shape_titles[n], ratio(shapes[n] "_" many[n] "_first", "ours", "stock"), "at most", 1.15)
    target("20,000 uncached ids in one process / stock", ratio("all_20000_first", "ours", "stock"), "at most", 1.25)
    target("Uncached routes in bursts of 128 / stock", ratio("bursts_of_128_ms", "ours", "stock"), "at most", 1.25)
    target("2,000 uncached routes at once / stock", ratio("routes_of_2000_ms", "ours", "stock"), "at most", 1.25)
    target("Route that needs a probe / stock", ratio("probed", "ours", "stock"), "at most", 1)
    target("Confirmed route / setting a known path", ratio("warm", "ours", "floor"), "at most", 1.1)
    target("Confirmed route: stock / ours", ratio("warm", "stock", "ours"), "at least", 8)
    target("RoCE route / stock", ratio("roce", "ours", "stock"), "at most", 1.05)
    for (n = 1; n <= 7; n++) target("Hit " titles[n] " / floor", ratio(forms[n], "ours", "floor"), "at most", n <= 3 ? 1.4 : 1.5)
    target("ibacm / hit, by name", ratio("name", "ibacm", "ours"), "at least", 1000)
    target("Hit by address / stock with no route", ratio("address", "ours", "stock"), "at most", 1)
    target("Two threads' scaling / the floor's", ratio("threads", "ours", "floor"), "at least", 0.95)
    target("Two processes' scaling / the floor's", ratio("processes", "ours", "floor"), "at least", 0.95)
    target("10,000 peers / one", ratio("spread", "ours", "alone"), "at most", 2)
    target("Beside a writer / alone", ratio("writer", "ours", "alone"), "at most", 1.5)
    target("99.9th percentile, ns", median("tail", "ours"), "at most", 1000)
    target("Load time over an empty cdylib, us", median("load", "ours") - median("load", "floor"), "at most", 30)
    target("Private memory of the whole process, kB", median("memory", "ours"), "at most", 2000)
    agreement("stock's routes", "known_resolved", "stock")
    agreement("stock's queries", "known_queries", "stock")
    agreement("our queries", "known_queries", "ours")
    agreement("our seconds", "known_seconds", "ours")
    agreement("stock's queries to a silent SA", "silent_queries", "stock")
    agreement("our queries to a silent SA", "silent_queries", "ours")
    for (n = 1; n <= 6; n++) {
        agreement(labels[n] ", cold: seconds", "cold_seconds", contenders[n])
        if (n <= 4) agreement(labels[n] ", cold: queries", "cold_queries", contenders[n])
        if (n >= 4) agreement(labels[n] ", neighbours known: seconds", "known_seconds", contenders[n])
    }
    target("Simulated grid: of " median("grid_cells", "known") " cells with neighbours known, those outside its bounds", median("grid_worse", "known"), "at most", 0)
    target("Simulated grid: of " median("grid_cells", "cold") " cold cells, those outside its bounds", median("grid_worse", "cold"), "at most", 0)
    target("Random cells within 25% of the lab", agreeing_cells, "at least", 20)
}

END {
    if (bad_line) refuse("line " bad_line " is not a sample")
    split("name address hints long ipv6 gid source", forms)
    split("by name|by address|by hints|by a name of 42 bytes|by IPv6 address|by GID, with no route|with a source hint", titles, "|")
    split("stock ibacm ours guarded service map", contenders)
    split("stock|ibacm|preload only|service, no table|service, table full|service, just started from a map", labels, "|")
    split("1000 10000 40000", sizes)
    split("single burst all sync threads endpoint rsocket", shapes)
    split("One at a time|In bursts of 16|All at once|Synchronous ids|The same in 16 threads|rdma_getaddrinfo and rdma_create_ep|rsockets", shape_titles, "|")
    split("600 600 600 600 600 600 150", many)
    split(kernels, others)
    jobs()
    adversity()
    cells()
    interfaces()
    calls()
    targets()
    draw()
}
