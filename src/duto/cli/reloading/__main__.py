"""The runner of one version of the code. Each message from its parent counts as a signal."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from duto import system
from duto.cli import exit_code_of
from duto.cli.run import Request, serve
from duto.system.channel import Channel
from duto.system.exiting import exit_now, exit_soon


def main() -> None:
    channel = Channel(system.inherit()[0], Request | None)
    system.end_with_parent()
    # Until there is a runner, no message is held.
    stops: list[Callable[[], None]] = [partial(exit_now, 0)]

    def obey() -> None:
        with suppress(EOFError):
            while channel.next() is None:
                stops[-1]()
        exit_now(1)  # The parent died before `end_with_parent` took effect.

    with suppress(EOFError):
        request = channel.next()
        threading.Thread(target=obey, name="duto-reload", daemon=True).start()
        exit_soon(exit_code_of(partial(serve, request, stops.append)), threading.enumerate())


if __name__ == "__main__":
    main()
