"""Makes a book and orders for it, then runs the commands that turn them into personal copies."""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from book import open_book
from samples import write_book, write_orders

import duto

HERE = Path(__file__).resolve().parent
OUTPUT = HERE / "output"
STORE = "sqlite:///duto.db"


def run_duto(*arguments: str) -> None:
    print(f"\n$ python -m duto {shlex.join(arguments)}", flush=True)
    # The URL is given so that a DUTO_URL in the environment cannot send the demo to a real broker.
    command = [sys.executable, "-m", "duto", *arguments, "--url", STORE]
    if code := subprocess.run(command, cwd=OUTPUT, check=False).returncode:
        sys.exit(code)


def prepare(own_book: Path | None, orders: int) -> None:
    """Starts the output folder afresh."""
    if own_book:
        if OUTPUT in own_book.resolve().parents:
            sys.exit(f"Move the book out of {OUTPUT}, which each run empties.")
        with open_book(str(own_book)) as pdf:
            book, page_count = str(own_book.resolve()), len(pdf.pages)
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir()
    if not own_book:
        book = "field-guide.pdf"
        page_count = write_book(OUTPUT / book)
    write_orders(OUTPUT / "orders.csv", book, page_count, orders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--book", type=Path, help="a PDF of your own")
    parser.add_argument("--orders", type=int, default=48, help="how many (default: %(default)s)")
    options = parser.parse_args()
    try:
        prepare(options.book, options.orders)
    except duto.Reject as reason:
        sys.exit(str(reason))

    print(f"Wrote {options.orders} orders.\n\n$ cd {shlex.quote(str(OUTPUT))}")
    run_duto("send", "orders", "--file", "orders.csv")
    run_duto("run", "../pipeline.py", "--drain")
    run_duto("status")
    delivered = OUTPUT / "delivered"
    print(f"\n{len(list(delivered.glob('*.pdf')))} personal books are in {delivered}")


if __name__ == "__main__":
    main()
