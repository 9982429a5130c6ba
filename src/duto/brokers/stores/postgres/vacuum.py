"""Clearing dead rows while a runner works.

Each claim steps over what earlier ones left at the head of the pipe. Autovacuum comes once a
minute, by when a busy runner has left millions.
"""

import logging
import threading
import time

from duto.brokers.stores.postgres.address import Address
from duto.brokers.stores.postgres.session import Session
from duto.errors import DutoError

log = logging.getLogger("duto")

CLAIMS_BETWEEN = 5000
LEAST_REST_SECONDS = 1.0
REST_PER_SECOND_OF_WORK = 20


class Vacuum:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._claims = 0
        self._rest_until = 0.0

    def note_claims(self, count: int) -> None:
        self._claims += count
        if self._claims >= CLAIMS_BETWEEN and time.monotonic() >= self._rest_until:
            self._claims, self._rest_until = 0, float("inf")
            # On its own connection, as a large table takes longer than a lease.
            threading.Thread(target=self._run, name="duto-vacuum", daemon=True).start()

    def _run(self) -> None:
        session = Session(self._address, create=False)
        started = time.monotonic()
        try:
            session.query("VACUUM (SKIP_LOCKED, TRUNCATE false) {schema}.messages, {schema}.lanes")
        except DutoError as error:
            log.debug("Left the dead rows to autovacuum: %s", error)
        finally:
            session.close()
            now = time.monotonic()
            rest = max(LEAST_REST_SECONDS, REST_PER_SECOND_OF_WORK * (now - started))
            self._rest_until = now + rest
