"""The child process of `Pipeline.start`."""

import os
import sys
import threading
from contextlib import suppress

from duto import system
from duto.errors import DutoError, explaining_shortage
from duto.runner.background import Launch, Notice
from duto.runner.foreground import supervise
from duto.runner.runner import Runner
from duto.system.channel import Channel


def main() -> None:
    channel = Channel(system.inherit()[0], Launch | None)
    launch: Launch = channel.next()
    sys.path[:] = launch.import_path
    sys.argv[:] = map(os.fsdecode, launch.arguments)

    def stop_when_parent_hangs_up(runner: Runner) -> None:
        with suppress(EOFError):
            channel.next()
            runner.request_stop()  # Any message makes it two requests, which is a stop at once.
        runner.request_stop()

    try:
        with explaining_shortage():
            runner = Runner(launch.plan, launch.options)
            threading.Thread(target=stop_when_parent_hangs_up, args=(runner,), daemon=True).start()
            result = supervise(runner, launch.options, on_start=lambda: channel.send(Notice()))
    except DutoError as error:
        channel.send(Notice(str(error)))
    else:
        channel.send(Notice(report=result.report))


if __name__ == "__main__":
    main()
