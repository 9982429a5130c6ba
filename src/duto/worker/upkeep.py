"""The worker that a runner keeps for its pipeline's database: it relays, and sweeps receipts.

It is run as a filter to which nothing is sent. So it works on every broker, is replaced if it
dies, and commits nothing while the outbox is empty.
"""

import logging
import threading

from duto.control import receipts
from duto.control.locator import Locator
from duto.control.relay import Relay
from duto.database.base import Database
from duto.database.sql import is_outage, summary
from duto.errors import Reject
from duto.model.plan import Plan
from duto.system import clock

log = logging.getLogger("duto")

POLL_SECONDS = (0.02, 0.2)
"""Just after a message, and after a long quiet."""
OUTAGE_SECONDS = 1.0
SWEEP_SECONDS = 3600.0
STOP_SECONDS = 3.0


class Upkeep:
    is_upkeep = True

    def start(self, plan: Plan, database: Database) -> None:
        """Returns once the outbox is empty, so that a drain finds what was in it."""
        self._plan, self._database = plan, database
        self._locator = Locator(plan.name, plan.url, plan.pipes)
        self._relay = Relay(self._locator, database)
        self._stop = threading.Event()
        try:
            self._relay.deliver()
        except Exception as error:
            if not is_outage(error):
                raise
            self._relay.warn(error)
        self._threads = [
            threading.Thread(target=work, name="duto-upkeep", daemon=True)
            for work in (self._keep_relaying, self._keep_sweeping)
        ]
        for thread in self._threads:
            thread.start()

    def process(self, _: object) -> None:
        raise Reject("This pipe is Duto's own, and takes no messages")

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(STOP_SECONDS)

    def _keep_relaying(self) -> None:
        found_at, pause = clock.now(), POLL_SECONDS[0]
        while not self._stop.wait(pause):
            try:
                if self._relay.deliver():
                    found_at = clock.now()
                pause = min(POLL_SECONDS[0] + (clock.now() - found_at) / 50, POLL_SECONDS[1])
            except Exception as error:
                self._relay.warn(error)
                pause = OUTAGE_SECONDS

    def _keep_sweeping(self) -> None:
        plan, should_stop = self._plan, self._stop.is_set
        while not should_stop():
            for spec in [spec for spec in plan.filters if spec.transaction]:
                try:
                    location = self._locator.locate(spec.pipe)
                    receipts.sweep(self._database, plan.name, spec, location, should_stop)
                except Exception as error:
                    level = logging.DEBUG if is_outage(error) else logging.WARNING
                    log.log(
                        level, "Old receipts of %s stay for now: %s.", spec.name, summary(error)
                    )
            self._stop.wait(SWEEP_SECONDS)
