"""`duto migrate` with nothing to upgrade. tests/release has the upgrades."""

import pytest

from duto.errors import UsageError
from tests.servers import free_port


@pytest.mark.needs("store")
def test_it_creates_no_store(anywhere, connect):
    assert "There is no Duto store" in anywhere.duto("migrate", code=2).stderr
    with pytest.raises(UsageError, match="There is no Duto store"):
        connect(create=False).tallies()


def test_a_plain_queue_needs_none(project):
    said = project.duto("migrate", "--url", f"amqp://127.0.0.1:{free_port()}").stderr
    assert said == "There is nothing to do: RabbitMQ needs no upgrade.\n"
