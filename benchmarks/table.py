"""Markdown tables, printed a row at a time so that a run cut short still shows its figures."""


def heading(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
