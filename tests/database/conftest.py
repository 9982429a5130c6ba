import pytest

from tests.database.sites import KINDS, Site


@pytest.fixture(params=KINDS)
def site(request, servers, tmp_path):
    return Site.on_shared(servers, request.param, tmp_path)


@pytest.fixture
def sqlite_site(tmp_path):
    return Site("sqlite", tmp_path)


@pytest.fixture
def postgres_site(servers, tmp_path):
    return Site.on_shared(servers, "postgres", tmp_path)


@pytest.fixture
def store_url(tmp_path):
    return f"sqlite:///{tmp_path.as_posix()}/duto.db"
