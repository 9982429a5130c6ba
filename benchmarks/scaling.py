"""How throughput grows with workers and runners, and where the CPU goes.

The filters form a ring, so that the backlog lasts however fast they are. Trivial filters fill the
cores at once, and give the cost of a hop. Waiting ones show growth beyond the number of cores.
"""

import time
from statistics import median

import psutil

from benchmarks import table, usage
from benchmarks.options import STORES, parse
from benchmarks.rig import TRIVIAL, Rig, server
from tests.project import eventually

CASES = {
    # The stages, the backlog, and each trial's runners and workers of a filter in a runner.
    "trivial": (TRIVIAL, 60_000, [(1, 1), (1, 2), (2, 1)]),
    "waiting": ([{"wait": 0.005}] * 2, 10_000, [(1, 1), (1, 4), (2, 4)]),
}
ROLES = ("runner", "threads", "workers", "server")
SECONDS = 2
CORES = (16, 64)


def reading(rig, runners, servers):
    threads = sum(
        thread.user_time + thread.system_time
        for pid in runners
        for thread in psutil.Process(pid).threads()
        if thread.id != pid
    )
    counts = {"hops": sum(rig.passed()), "seconds": time.monotonic(), "threads": threads}
    return counts | usage.cpu_seconds(runners, servers)


def measure(url, servers, name, trial, options):
    """Hops a second, and each role's seconds of CPU for a hop."""
    (stages, backlog, _), (runners, workers) = CASES[name], trial
    with Rig(stages, url, ring=True, options={"workers": workers}) as rig:
        # Only once they are all up, or the first would take the cores that the others start on.
        pids = [rig.run().pid for _ in range(runners)]
        rig.load(options.scaled(backlog))
        eventually(lambda: all(rig.passed()))
        time.sleep(0.5)
        before = reading(rig, pids, servers)
        time.sleep(SECONDS * options.scale)
        used = {key: now - before[key] for key, now in reading(rig, pids, servers).items()}
    return {"rate": used["hops"] / used["seconds"]} | {r: used[r] / used["hops"] for r in ROLES}


def report_ceilings(costs):
    print(
        "\nCeilings on paper, in trivial hops a second, from the first trial's costs. A runner gets"
        "\none core, as Redis does. SQLite has one writer, whose cost is taken to be that of the"
        "\nrunner's other threads. PostgreSQL uses every core. Syncs and locks are left out."
    )
    machines = (f"{cores} cores" for cores in CORES)
    table.heading("Store", "One runner", "Cores it fills", "One store", "Cores it fills", *machines)
    for kind, cost in costs.items():
        total = cost["runner"] + cost["workers"] + cost["server"]
        serial = cost["runner"], {"sqlite": cost["threads"], "redis": cost["server"]}.get(kind)
        cells = []
        for seconds in serial:
            cells += [f"{1 / seconds:,.0f}", f"{total / seconds:.1f}"] if seconds else ["", ""]
        table.row(kind, *cells, *(f"{cores / total:,.0f}" for cores in CORES))


def main():
    options = parse(__doc__, CASES, STORES)
    print("Microseconds of CPU for a hop, and the cores that this comes to.")
    roles = "Runner", "Of that, its other threads", "Workers", "Server"
    table.heading("Store", "Filters", "Runners", "Workers of each", "Hops a second", *roles)
    costs = {}
    for kind in options.stores:
        with server(kind) as broker:
            servers = usage.children()
            for name in options.cases:
                runs = {trial: [] for trial in CASES[name][-1]}
                for trial in [*runs] * options.runs:
                    runs[trial].append(measure(broker.new_url(), servers, name, trial, options))
                for trial, each in runs.items():
                    cost = {key: median(run[key] for run in each) for key in each[0]}
                    shares = (f"{1e6 * cost[r]:.1f} ({cost[r] * cost['rate']:.2f})" for r in ROLES)
                    table.row(kind, name, *trial, f"{cost['rate']:,.0f}", *shares)
                    if name == "trivial":
                        costs.setdefault(kind, cost)
    if costs:
        report_ceilings(costs)


if __name__ == "__main__":
    main()
