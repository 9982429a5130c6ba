"""Duto in a Django project. This is the app for `INSTALLED_APPS`, and only `Backend` is public."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duto.django.backend import Backend
else:

    def __getattr__(name: str) -> type:
        """A project that has no tasks framework can still install the app."""
        if name != "Backend":
            raise AttributeError(f"module 'duto.django' has no attribute {name!r}")
        from duto.django.backend import Backend

        return Backend


__all__ = ["Backend"]
