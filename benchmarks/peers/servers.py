"""One throwaway server for each broker, emptied for each run. Its data goes under $TMPDIR."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import redis

from tests.servers import server_classes


@contextmanager
def serving(broker):
    with tempfile.TemporaryDirectory(prefix="duto-bench-") as folder:
        server = server_classes()[broker](Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()


def empty_url(broker, server):
    """A URL that every library takes, with no earlier run's data left to vacuum or rewrite."""
    if broker == "postgres":
        server.sql("DROP DATABASE IF EXISTS bench WITH (FORCE)")
        server.sql("CREATE DATABASE bench")
        return server.url("bench")
    if broker == "redis":
        with redis.Redis("127.0.0.1", server.port) as client:
            client.flushall()
        return f"redis://127.0.0.1:{server.port}/0"
    return server.new_url()
