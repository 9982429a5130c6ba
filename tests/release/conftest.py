from functools import cache

import pytest

from tests.conftest import TESTS
from tests.release.source import unpack


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    """Gives the folder from which a release, such as "v1", is imported."""
    return cache(lambda name: unpack(TESTS / "release" / name, tmp_path_factory.mktemp(name)))
