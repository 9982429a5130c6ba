from tests.release.conftest import source_of  # noqa: F401
