"""The command line that the benchmarks share."""

import argparse

STORES = ("sqlite", "postgres", "redis")


def parse(description, cases=(), stores=(), more=lambda add: None):
    """`cases` and `stores` are those to choose from. `more` adds a benchmark's own options."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for name, choices in (("case", cases), ("store", stores)):
        if choices:
            add(f"--{name}", nargs="+", action="extend", choices=list(choices))
    add("--runs", type=int, default=3, help="of which the median counts; default: 3")
    add("--scale", type=float, default=1, help="multiply the size of each run")
    more(add)
    options = parser.parse_args()
    if options.runs < 1 or options.scale <= 0:
        parser.error("--runs and --scale must be above 0")
    options.cases = getattr(options, "case", None) or list(cases)
    options.stores = getattr(options, "store", None) or list(stores)
    options.scaled = lambda count: max(1, round(count * options.scale))
    return options


def run_cases(description, cases, stores=()):
    options = parse(description, cases, stores)
    for name in options.cases:
        cases[name](options)
