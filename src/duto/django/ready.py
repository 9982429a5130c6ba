"""Importing this sets Django up. Workers of `app.run()` do so before they import a filter."""

from duto.database.on_django import set_up

set_up()
