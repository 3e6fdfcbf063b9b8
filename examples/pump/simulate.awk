# Writes the logs of a made-up pump rig into the folder `out`: a row for each cycle of 20 seconds.
# The arithmetic is on integers, so every awk writes the same bytes.

function random(below) {
    state = (state * 16807) % 2147483647
    return state % below
}

function series(file, samples, level, drift,    at, value) {
    for (at = 0; at < samples; at++) {
        value = level + drift * at + random(400)
        printf "%d.%03d%s", int(value / 1000), value % 1000, (at + 1 < samples ? "\t" : "\n") > (out "/" file)
    }
}

BEGIN {
    state = 7
    split("20 60 100", coolers)
    split("70 80 90 100", valves)
    for (cycle = 0; cycle < 900; cycle++) {
        if (cycle % 25 == 0) {
            setting = cycle / 25
            cooler = coolers[setting % 3 + 1]
            valve = valves[int(setting / 3) % 4 + 1]
            leak = int(setting / 12)
        }
        printf "%d\t%d\t%d\t%d\n", cooler, valve, leak, (cycle % 25 > 2) > (out "/conditions.txt")
        series("temperature.txt", 20, 60000 - 200 * cooler, 30)
        series("flow.txt", 100, 90 * valve - 700 * leak, 1)
    }
}
