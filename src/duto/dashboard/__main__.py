"""The child process of `duto run --dashboard`."""

from duto import system
from duto.dashboard import Launch, Started
from duto.dashboard.server import Server
from duto.errors import DutoError
from duto.system.channel import Channel


def main() -> None:
    channel = Channel(system.inherit()[0], Launch)
    system.end_with_parent()
    launch: Launch = channel.next()
    try:
        server = Server(launch.url, launch.address)
    except DutoError as error:
        channel.send(Started(error=str(error)))
    else:
        server.run(on_start=lambda: channel.send(Started(server.link)), check_broker=False)


if __name__ == "__main__":
    main()
