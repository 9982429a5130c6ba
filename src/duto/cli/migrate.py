"""`duto migrate`."""

from duto.brokers import redact
from duto.brokers.interface import FORMAT, Store
from duto.cli.options import Url, connect
from duto.cli.terminal import say
from duto.control.upgrading import upgrade
from duto.errors import DutoError
from duto.telemetry.progress import is_watched, progress


def migrate(url: Url = None) -> None:
    """Upgrade a store to this version's format, or say which older runners are in the way."""
    locator = connect(url)
    name = redact(locator.url)
    with locator.connections.borrow(locator.url) as broker:
        if not isinstance(broker, Store):
            say(f"There is nothing to do: {broker.title} needs no upgrade.")
            return
        if (found := locator.connections.persist(locator.url, broker.format)) >= FORMAT:
            say(f"There is nothing to do: {name} is in format {found}.")
            return
    with progress("Upgrading") as advance:
        bar = (lambda done, total: advance(done, total, "messages")) if is_watched() else None
        obstacle = locator.call(lambda broker: upgrade(broker, name, bar))
    if obstacle is not None:
        raise DutoError(f"{obstacle.describe(name)} Stop them, and run `duto migrate` again.")
