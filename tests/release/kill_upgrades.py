"""Upgrades the store at `DUTO_URL` again and again, and is killed at a new point each time.

A point is a line of the brokers' code, or a report of progress. After each kill this
checks the store, and prints the point.
"""

import os
import signal
import sys
from contextlib import closing

from duto import brokers
from duto.brokers.interface import FORMAT
from tests.formats.fixtures import contents

URL = os.environ["DUTO_URL"]
FOLDER = brokers.__path__[0]


def upgrade_until_a_new_point(passed, report):
    def reach(point):
        if point not in passed:
            os.write(report, point.encode())
            os.kill(os.getpid(), signal.SIGKILL)

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(FOLDER):
            return None
        reach(f"{frame.f_code.co_filename.removeprefix(FOLDER)}:{frame.f_lineno}")
        return trace

    store = brokers.open_broker(URL, create=False)
    store.format()
    sys.settrace(trace)
    return store.upgrade(lambda done, total: reach(f"progress {done}"))


def look():
    with closing(brokers.open_broker(URL, create=False)) as store:
        return store.format(), contents(store)


def main():
    (found, before), passed = look(), set()
    while found < FORMAT:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os._exit(0 if upgrade_until_a_new_point(passed, writer) else 1)
        os.close(writer)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
        passed.add(point := os.read(reader, 1000).decode())
        os.close(reader)
        found, after = look()
        assert after == before, point
        print(point)


if __name__ == "__main__":
    main()
