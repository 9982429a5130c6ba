"""The tables of format 1."""

from contextlib import suppress
from typing import Any

from django.db import migrations

from duto.database import tables
from duto.database.sql import dialect_named
from duto.errors import UsageError


def create(_: object, editor: Any) -> None:
    with suppress(UsageError), editor.connection.cursor() as cursor:  # Another kind needs none.
        for definition in tables.definitions(dialect_named(editor.connection.vendor)):
            cursor.execute(definition.sql)


def drop(_: object, editor: Any) -> None:
    with suppress(UsageError), editor.connection.cursor() as cursor:
        for removal in tables.removals(dialect_named(editor.connection.vendor)):
            cursor.execute(removal.sql)


class Migration(migrations.Migration):  # type: ignore[misc]
    initial = True
    operations = (migrations.RunPython(create, drop),)
