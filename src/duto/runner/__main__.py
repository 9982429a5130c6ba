"""The child process of `Pipeline.start`."""

import sys
import threading
from contextlib import suppress

from duto import system
from duto.errors import DutoError
from duto.runner.background import Launch, Report
from duto.runner.foreground import supervise
from duto.runner.runner import Runner
from duto.system.channel import Channel


def main() -> None:
    channel = Channel(system.inherit()[0], Launch)
    launch: Launch = channel.next()
    sys.path[:] = launch.import_path
    runner = Runner(launch.plan, launch.options)

    def stop_when_parent_hangs_up() -> None:
        with suppress(EOFError):
            channel.next()
        runner.request_stop()

    def report(error: str | None = None) -> None:
        channel.send(Report(error))

    threading.Thread(target=stop_when_parent_hangs_up, daemon=True).start()
    try:
        supervise(runner, launch.options.log_format, on_start=report)
    except DutoError as error:
        report(str(error))
    else:
        report()


if __name__ == "__main__":
    main()
