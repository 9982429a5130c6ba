"""Long runs: a snapshot held open on PostgreSQL, and whether anything grows without bound."""

import time

import psutil
import psycopg

from benchmarks.options import STORES, parse
from benchmarks.rig import TRIVIAL, Rig, medians, server
from duto.model.envelope import MIB
from tests.proxy import Proxy


def long_snapshot(options):
    count = options.scaled(200_000)
    with server("postgres") as postgres, Rig(TRIVIAL, postgres.new_url(), sink=True) as rig:

        def rate():
            before = rig.passed()[-1]
            rig.load(count)
            runner = rig.run()
            seconds = rig.time_to_pass(before + count)
            rig.duto("wait")
            runner.stop()
            return count / seconds

        [usual] = medians(rate, runs=options.runs)
        with psycopg.connect(postgres.url()) as reader:
            reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            reader.execute("SELECT count(*) FROM pg_class")
            held = rate()
        [afterwards] = medians(rate, runs=options.runs)
        print(
            f"PostgreSQL with a snapshot held while {count:,} messages pass: {held / usual:.0%} "
            f"of the usual speed; afterwards {afterwards / usual:.0%}"
        )


def store_bytes(kind, broker, rig):
    if kind == "sqlite":
        return sum(path.stat().st_size for path in rig.folder.glob("duto.db*"))
    if kind == "postgres":
        return broker.sql("SELECT pg_database_size(current_database())")[0][0]
    import redis

    with redis.Redis(port=broker.port) as client:
        return client.info("memory")["used_memory"]


def levelling_off(kind, waves, wave=10_000):
    """Each wave of messages comes with a killed worker and, on a server, a cut connection."""
    with server(kind) as broker, Proxy(getattr(broker, "port", 0)) as proxy:
        url = None if kind == "sqlite" else broker.new_url()
        with Rig(TRIVIAL, url, sink=True, options={"backoff": 0}) as rig:
            command = rig.run("--url", proxy.in_front_of(rig.url) if url else rig.url)
            runner, readings = psutil.Process(command.pid), []
            for done in range(1, waves + 1):
                rig.load(wave)
                proxy.cut()
                command.descendants()[0].kill()
                rig.time_to_pass(done * wave)
                if done % (waves // 4) == 0:
                    time.sleep(0.5)
                    readings.append(
                        f"{runner.memory_info().rss / MIB:.0f}/{runner.num_fds()}/"
                        f"{store_bytes(kind, broker, rig) / MIB:.0f}"
                    )
    print(f"{kind}, runner MiB/descriptors/store MiB at each quarter: {', '.join(readings)}")


def main():
    options = parse(__doc__, ("snapshot", "waves"), STORES)
    if "snapshot" in options.cases and "postgres" in options.stores:
        long_snapshot(options)
    if "waves" in options.cases:
        for kind in options.stores:
            levelling_off(kind, waves=4 * options.scaled(25))


if __name__ == "__main__":
    main()
