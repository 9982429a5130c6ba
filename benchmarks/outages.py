"""Two runners call an API on the loopback interface, which goes down or pushes back."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.options import STORES, parse
from benchmarks.rig import Rig, server
from tests.project import eventually

ALLOWED = 50
"""Calls in each second."""
POISON = 7
CALLER = """
    import urllib.error, urllib.request

    class Unavailable(Exception):
        pass

    @app.filter("in", to="out", pause_on=Unavailable, dead_to="errors", backoff=0.1, **{options})
    def call(number: int):
        try:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/{{number}}").close()
        except urllib.error.HTTPError as refusal:
            if refusal.code == 429:
                raise duto.Pause(float(refusal.headers["Retry-After"]))
            raise Unavailable(refusal.code)
        return number
"""


@contextmanager
def api(answer):
    """Gives its port, and a list of the time and status of each call."""
    calls, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with lock:
                now = time.monotonic()
                status, wait = answer(int(self.path[1:]), now, calls)
                calls.append((now, status))
            time.sleep(0.02)
            self.send_response(status)
            self.send_header("Retry-After", f"{wait:.3f}")
            self.end_headers()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever).start()
        try:
            yield listening.server_port, calls
        finally:
            listening.shutdown()


@contextmanager
def two_runners(kind, port, **options):
    with server(kind) as broker, Rig([], broker.new_url()) as rig:
        rig.write(CALLER.format(port=port, options=options))
        rig.run()
        rig.run()
        yield rig


def outage(kind, options):
    seconds, count = 8 * options.scale, 1000

    def answer(number, now, calls):
        is_down = not calls or now < calls[0][0] + seconds
        return 503 if is_down else 502 if number == POISON else 200, 0

    with api(answer) as (port, calls), two_runners(kind, port, concurrency=4) as rig:
        rig.send("in", range(count))
        rig.time_to_pass(count - 1, "in")
        copies = eventually(lambda: rig.bodies("errors"))
        dead = [letter.body for letter in rig.app.pipe("in").dead()]
    resumed = min(at for at, status in calls if status == 200) - calls[0][0] - seconds
    print(
        f"An outage of {seconds:.0f} s on {kind}: {sum(status == 503 for _, status in calls)} "
        f"calls met it, and work resumed {resumed:.1f} s after it; dead {dead}, copied {copies}"
    )


def pushing_back(kind, options):
    seconds = 60 * options.scale

    def answer(_, now, calls):
        used = sum(status == 200 and at >= int(now) for at, status in calls[-10 * ALLOWED :])
        return (200, 0) if used < ALLOWED else (429, int(now) + 1 - now)

    for settings in ({}, {"concurrency": 8}):
        with api(answer) as (port, calls), two_runners(kind, port, **settings) as rig:
            rig.send("in", range(round(2 * ALLOWED * seconds)))
            time.sleep(seconds)
        start, whole = int(calls[0][0]) + 1, int(seconds) - 1
        answered = sum(status == 200 and start <= at < start + whole for at, status in calls)
        refused = sum(status == 429 for _, status in calls)
        print(
            f"{ALLOWED} calls a second allowed, on {kind} with {settings or 'the defaults'}: "
            f"{answered / whole / ALLOWED:.0%} used, and {refused / len(calls):.1%} refused"
        )


CASES = {"outage": outage, "429": pushing_back}


def main():
    options = parse(__doc__, CASES, STORES)
    for name in options.cases:
        for kind in options.stores:
            CASES[name](kind, options)


if __name__ == "__main__":
    main()
