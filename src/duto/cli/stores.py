"""For the commands that can do without a store."""

from duto.errors import UsageError


def is_missing_store(error: UsageError) -> bool:
    return str(error).startswith("There is no Duto store")
