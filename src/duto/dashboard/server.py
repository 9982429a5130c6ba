"""Running the web server."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence

import uvicorn

from duto.brokers import open_broker
from duto.dashboard.address import listen
from duto.dashboard.guard import Guard
from duto.dashboard.routes import application
from duto.dashboard.source import PATIENCE_SECONDS, Source
from duto.errors import DutoError

log = logging.getLogger("duto")


class Server:
    """Holds its port once made. The broker may come later."""

    def __init__(self, url: str, address: str, more_pipes: Sequence[str] = ()) -> None:
        open_broker(url, create=False).close()  # Checks the URL, with no I/O.
        self._listener = listen(address)
        self._source = Source(url, more_pipes)
        self.link = self._listener.link

    def run(self, *, on_start: Callable[[], object], check_broker: bool) -> None:
        config = uvicorn.Config(
            Guard(application(self._source), self._listener.host, self._listener.token),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=PATIENCE_SECONDS + 1,
        )
        server = uvicorn.Server(config)

        def stop(*_: object) -> None:
            server.should_exit = True

        async def serve() -> None:
            serving = asyncio.create_task(server.serve([self._listener.socket]))
            if check_broker:
                await self._warn_if_unwell()
            await serving

        # Uvicorn puts these back as it ends, and raises the signal again.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        on_start()
        asyncio.run(serve())

    async def _warn_if_unwell(self) -> None:
        try:
            await self._source.check_health()
        except DutoError as error:
            log.warning("The dashboard waits for its broker. %s", error)
