# Draws job start against fabric size in the file `chart`, from the samples that report.awk has read.

function x_of(nodes) { return left + 20 + 290 * log(nodes / 1000) / log(40) }
function y_of(seconds) { return 300 - 58 * log(seconds / 0.1) / log(10) }
function text(x, y, anchor, words) { printf "<text x='%.0f' y='%.0f' text-anchor='%s'>%s</text>\n", x, y, anchor, words >chart }

# A job in which any route failed is a cross. Measured points are filled, and simulated ones hollow.
function point(x, row, who, colour, is_measured,    y) {
    y = y_of(median(row "_seconds", who))
    if (is_measured) x -= 13
    if (median(row "_resolved", who) < 1600)
        printf "<path d='M%.0f %.0fl10 10m0 -10l-10 10' stroke='%s' stroke-width='%d'/>\n", x - 5, y - 5, colour, is_measured ? 4 : 1 >chart
    else
        printf "<circle cx='%.0f' cy='%.0f' r='%d' stroke='%s' fill='%s'/>\n", x, y, who == "ibacm" ? 7 : 4, colour, is_measured ? colour : "none" >chart
}

function panel(kind, title,    n, who, s, line, seconds) {
    text(left + 165, 52, "middle", title)
    for (seconds = 0.1; seconds < 2000; seconds *= 10) {
        printf "<path d='M%d %.0fh330' stroke='#ddd'/>\n", left, y_of(seconds) >chart
        text(left - 6, y_of(seconds) + 4, "end", seconds " s")
    }
    for (s = 1; s <= 3; s++) text(x_of(sizes[s]), 320, "middle", sizes[s] / 1000 ",000")
    for (n = 1; n in drawn; n++) {
        who = contenders[drawn[n]]
        line = ""
        for (s = 1; s <= 3; s++) {
            line = line sprintf(" %.0f,%.0f", x_of(sizes[s]), y_of(median(kind "_" sizes[s] "_seconds", who)))
            point(x_of(sizes[s]), kind "_" sizes[s], who, colours[n], 0)
        }
        printf "<polyline points='%s' fill='none' stroke='%s' stroke-dasharray='4'/>\n", line, colours[n] >chart
        point(x_of(1000), kind, who, colours[n], 1)
    }
}

function draw(    n) {
    split("1 2 3 5 6", drawn)
    split("#c62828 #999 #1769aa #2e7d32 #8e24aa", colours)
    split("65 135 205 325 495", label_at)
    print "<svg xmlns='http://www.w3.org/2000/svg' width='840' height='385' font-family='sans-serif' font-size='13'>" >chart
    print "<rect width='840' height='385' fill='white'/>" >chart
    text(420, 24, "middle", "Time until the last route event, by nodes in the job. Each host: 8 processes x 200 peers")
    left = 65
    panel("known", "Neighbours known")
    left = 485
    panel("cold", "Cold, with ARP")
    for (n = 1; n in drawn; n++) printf "<text x='%d' y='350' fill='%s' font-weight='bold'>%s</text>\n", label_at[n], colours[n], labels[drawn[n]] >chart
    text(420, 372, "middle", "Filled or bold: measured in the lab, at 1,000 nodes' share of the SA. Hollow or thin: simulated. A cross: routes failed.")
    print "</svg>" >chart
}
