"""Format 1 is not in the state machine, so its part in corrections and traces is tested here."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from duto.brokers import open_broker
from duto.errors import UsageError
from tests.formats.fixtures import FILES, VERSIONS, restore


@pytest.mark.parametrize("name", FILES)
def test_a_store_in_format_1_shows_and_corrects_what_it_can(name, tmp_path, servers, own_servers):
    url, _ = restore(VERSIONS[0], name, tmp_path, servers, own_servers)
    with closing(open_broker(url, create=False)) as store:
        assert [state for _, state in store.unready("plain")] == ["in_flight"]
        [letter] = store.dead_letters("parts")
        corrected = replace(letter.envelope, body=b"y")
        if url.startswith("postgres"):
            with pytest.raises(UsageError, match="duto migrate"):
                store.retry_dead_as("parts", corrected)
        else:
            assert [state for _, state in store.unready("later")] == ["delayed"]
            assert store.retry_dead_as("parts", corrected)
            assert [e.body for e in store.peek("parts") if e.id == corrected.id] == [b"y"]
        assert store.format() == 1
