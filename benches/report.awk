# Turns "ROW CONTENDER VALUE" samples into Markdown tables, and a chart in the file `chart`.

{ samples[$1, $2, ++count[$1, $2]] = $3 }

function quantile(row, who, q,    sorted, i, j) {
    for (i = 1; i <= count[row, who]; i++) {
        for (j = i; j > 1 && sorted[j - 1] > samples[row, who, i]; j--) sorted[j] = sorted[j - 1]
        sorted[j] = samples[row, who, i]
    }
    return sorted[int(1.5 + q * (count[row, who] - 1))]
}

function median(row, who) { return quantile(row, who, 0.5) }
function number(value) { return sprintf(value >= 100 || value == int(value) ? "%.0f" : value >= 10 ? "%.1f" : "%.2f", value) }

function cell(row, who) {
    if (!count[row, who]) return ""
    if (count[row, who] == 1) return number(median(row, who))
    return number(median(row, who)) " (" number(quantile(row, who, 0.25)) "-" number(quantile(row, who, 0.75)) ")"
}

function measured(row, title) {
    print "| " title " | " cell(row, "floor") " | " cell(row, "ours") " | " cell(row, "stock") " | " cell(row, "ibacm") " |"
}

function target(title, value, bound, limit) {
    met = bound == "at most" ? value <= limit : value >= limit
    print "| " title " | " number(value) " | " bound " " limit " | " (met ? "met" : "**missed**") " |"
}

# The median over the rounds, each compared within itself, so that drift cancels.
function ratio(row, a, b,    i) {
    count["ratio", a] = count[row, a]
    for (i = 1; i <= count[row, a]; i++) samples["ratio", a, i] = samples[row, a, i] / samples[row, b, i]
    return median("ratio", a)
}

function bar(y, label, value, colour) {
    width = 110 * log(value) / log(10)
    printf "<text x='205' y='%d' text-anchor='end'>%s</text>", y + 13, label >chart
    printf "<rect x='215' y='%d' width='%.0f' height='17' fill='%s'/>", y, width, colour >chart
    printf "<text x='%.0f' y='%d'>%s ns</text>\n", 221 + width, y + 13, number(value) >chart
}

function draw(    n, y) {
    print "<svg xmlns='http://www.w3.org/2000/svg' width='840' height='380' font-family='sans-serif' font-size='13'>" >chart
    print "<rect width='840' height='380' fill='white'/>" >chart
    print "<text x='10' y='22' font-size='15'>Warm rdma_getaddrinfo and free, native (logarithmic scale from 1 ns)</text>" >chart
    for (n = 1; n <= 3; n++) {
        y = 110 * n - 55
        printf "<text x='10' y='%d' font-weight='bold'>By %s</text>\n", y - 4, forms[n] >chart
        bar(y, "floor: malloc, copy, free", median(forms[n], "floor"), "#bbb")
        bar(y + 21, "rdmaresolve", median(forms[n], "ours"), "#1769aa")
        bar(y + 42, "stock, no route", median(forms[n], "stock"), "#888")
        bar(y + 63, "stock with ibacm", median(forms[n], "ibacm"), "#555")
    }
    print "</svg>" >chart
}

END {
    split("name address hints", forms)
    print "| Measure: median (quartiles) | Floor | Ours | Stock | Stock with ibacm |\n|---|---|---|---|---|"
    for (n = 1; n <= 3; n++) measured(forms[n], "Hit by " forms[n] ", ns")
    measured("long", "Hit by a name of 39 bytes, ns")
    measured("spread", "Hit among 10,000 peers, ns")
    measured("writer", "Hit beside a busy writer, ns")
    measured("tail", "99.9th percentile of a hit, ns")
    measured("threads", "Speed kept beside a second thread")
    measured("processes", "Speed kept beside a second process")
    measured("load", "Load time, us")
    measured("warm", "Lab: warm route, us")
    measured("warm-beside-ibacm", "Lab: warm route while ibacm runs, us")
    measured("cold", "Lab: cold route, us")
    measured("roce", "Lab: RoCE route, us")
    measured("memory", "Lab: private memory after 1,000 peers, kB")
    measured("queries", "Lab: SA queries, 16 processes x 1,000 peers")
    print "| The same with our service | | " cell("queries", "service") " | | |"

    print "\n| Ratio or amount | Measured | Target | |\n|---|---|---|---|"
    for (n = 1; n <= 3; n++) target("Hit by " forms[n] " / floor", ratio(forms[n], "ours", "floor"), "at most", 2)
    target("Hit by a name of 39 bytes / floor", ratio("long", "ours", "floor"), "at most", 2)
    for (n = 1; n <= 3; n++) target("ibacm / hit, by " forms[n], ratio(forms[n], "ibacm", "ours"), "at least", n == 1 ? 1000 : 150)
    target("Hit by address / stock with no route", ratio("address", "ours", "stock"), "at most", 1)
    target("Two threads' scaling / the floor's", ratio("threads", "ours", "floor"), "at least", 0.95)
    target("Two processes' scaling / the floor's", ratio("processes", "ours", "floor"), "at least", 0.95)
    target("10,000 peers / one", ratio("spread", "ours", "alone"), "at most", 2)
    target("Beside a writer / alone", ratio("writer", "ours", "alone"), "at most", 1.5)
    target("99.9th percentile, ns", median("tail", "ours"), "at most", 1000)
    target("Warm route: stock / ours", ratio("warm", "stock", "ours"), "at least", 8)
    target("Warm route: ibacm / ours", ratio("warm-beside-ibacm", "ibacm", "ours"), "at least", 8)
    target("Warm route / setting a known path", ratio("warm", "ours", "floor"), "at most", 1.15)
    target("Cold route / stock", ratio("cold", "ours", "stock"), "at most", 1.25)
    target("RoCE route / stock", ratio("roce", "ours", "stock"), "at most", 1.05)
    target("Load time over an empty cdylib, us", median("load", "ours") - median("load", "floor"), "at most", 100)
    target("Private memory of the whole process, kB", median("memory", "ours"), "at most", 2000)
    draw()
}
