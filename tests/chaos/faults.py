"""The harm that can be done to a rig. Each fault is given a runner that has calls under way.

It returns whether it took effect. One that did not is tried again, and is not counted.
"""

import resource
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from duto.model.envelope import MIB
from tests.chaos.rig import LEASE_SECONDS


def kill_worker(rig, seat, random):
    workers = seat.runner.descendants()
    calling = [worker for worker in workers if worker.pid == seat.pulse()[1]]
    with suppress(psutil.NoSuchProcess, IndexError):
        calling[0].kill()
        return True
    return False


def kill_runner(rig, seat, random):
    seat.kill()
    seat.start()
    return True


def stop_runner(rig, seat, random):
    seat.is_stopping = True
    seat.runner.terminate()
    return True


def freeze_runner(rig, seat, random):
    seat.runner.send_signal(signal.SIGSTOP)
    # The long freeze outlasts the lease, so that the other runner takes over.
    seat.thaw_at = time.monotonic() + random.choice([0.1, 0.3, 1.6]) * LEASE_SECONDS
    return True


def cut_connections(rig, seat, random):
    rig.proxy.cut()
    return True


def lose_answer(rig, seat, random):
    before = rig.proxy.answers_lost
    rig.proxy.lose_answer_to(b"parts")
    return _soon(rig, lambda: rig.proxy.answers_lost > before)


def kill_broker(rig, seat, random):
    rig.server.kill()
    rig.server.start()
    return True


def freeze_broker(rig, seat, random):
    rig.server.freeze()
    try:
        rig.pause(random.choice([0.2, 1.3]) * LEASE_SECONDS)
    finally:
        rig.server.thaw()
    return True


def fill_disk(rig, seat, random):
    """A limit on the size of files, so that the real disk never fills."""
    starve = {"sqlite": _starve_runner, "redis": _starve_redis, "postgresql": _starve_postgres}
    return starve[rig.server.scheme](rig, seat, random)


def _starve_redis(rig, seat, random):
    """Leaves room for part of a write. Redis ends when it cannot append."""
    log = max(rig.server.folder.glob("**/*.aof"), key=lambda path: path.stat().st_mtime)
    size, process = log.stat().st_size, psutil.Process(rig.server._process.pid)
    checker = rig.server._process.args[0].replace("-server", "-check-aof")
    process.rlimit(resource.RLIMIT_CORE, (0, 0))
    process.rlimit(resource.RLIMIT_FSIZE, (size + random.randrange(20_000), resource.RLIM_INFINITY))
    has_bitten = _soon(rig, lambda: rig.server._process.poll() is not None)
    rig.server.kill()
    # Left to itself, Redis keeps the first half of a torn commit, and applies it a restart later.
    [manifest] = log.parent.glob("*.manifest")
    fixed = subprocess.run([checker, "--fix", manifest], input=b"y\n", capture_output=True)
    assert fixed.returncode == 0, fixed.stdout + fixed.stderr
    rig.server.start()
    return has_bitten


def _starve_postgres(rig, seat, random):
    """It may run as another user, so it is started anew, and inherits the limit."""
    server = rig.server
    [(offset,)] = server.sql("SELECT (pg_walfile_name_offset(pg_current_wal_lsn())).file_offset")
    server.kill()
    before, usual = server.log.count("File too large"), resource.getrlimit(resource.RLIMIT_FSIZE)
    room = max(offset, MIB) + random.randrange(200_000, 500_000)

    def has_hit_the_limit():
        return server.log.count("File too large") > before

    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        with suppress(AssertionError):  # Its recovery may already be too much.
            server.start(has_failed=has_hit_the_limit)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    has_bitten = _soon(rig, has_hit_the_limit, seconds=10)
    with suppress(psutil.NoSuchProcess):
        server.kill()
    server.start()
    return has_bitten


def _starve_runner(rig, seat, random):
    process, before = psutil.Process(seat.runner.pid), seat.runner.log.count("Cannot write")
    # No less, since the memory that it shares with a worker counts as a file.
    process.rlimit(resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    has_bitten = _soon(rig, lambda: seat.runner.log.count("Cannot write") > before)
    with suppress(psutil.NoSuchProcess):
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return has_bitten


def _soon(rig, condition, seconds=2):
    deadline = time.monotonic() + seconds
    rig.wait(lambda: condition() or time.monotonic() > deadline)
    return condition()


_PROCESS = {kill_worker: 44, kill_runner: 9, stop_runner: 2, freeze_runner: 12}
_NETWORK = {cut_connections: 12, lose_answer: 15, kill_broker: 2, freeze_broker: 2}
WEIGHTS = {
    "sqlite": {**_PROCESS, fill_disk: 6},
    "postgres": {**_PROCESS, **_NETWORK, fill_disk: 2},
    "redis": {**_PROCESS, **_NETWORK, fill_disk: 2},
    "rabbitmq": _PROCESS | _NETWORK,
    "azure": _PROCESS | _NETWORK,
}


def schedule(weights, count, random):
    """Every kind once, if there is room, and the rest by weight."""
    faults = list(weights)[:count]
    faults += random.choices(list(weights), list(weights.values()), k=count - len(faults))
    random.shuffle(faults)
    return faults
