"""The child process of `Pipeline.start`."""

import os
import sys
import threading
from contextlib import suppress

from duto import system
from duto.errors import DutoError, explaining_shortage
from duto.runner.background import Launch, Report
from duto.runner.foreground import supervise
from duto.runner.runner import Runner
from duto.system.channel import Channel


def main() -> None:
    channel = Channel(system.inherit()[0], Launch)
    launch: Launch = channel.next()
    sys.path[:] = launch.import_path
    sys.argv[:] = map(os.fsdecode, launch.arguments)

    def stop_when_parent_hangs_up(runner: Runner) -> None:
        with suppress(EOFError):
            channel.next()
        runner.request_stop()

    def report(error: str | None = None) -> None:
        channel.send(Report(error))

    try:
        with explaining_shortage():
            runner = Runner(launch.plan, launch.options)
            threading.Thread(target=stop_when_parent_hangs_up, args=(runner,), daemon=True).start()
            supervise(runner, launch.options.log_format, on_start=report)
    except DutoError as error:
        report(str(error))
    else:
        report()


if __name__ == "__main__":
    main()
