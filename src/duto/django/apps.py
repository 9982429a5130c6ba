"""The app's configuration, and its one setting."""

import os
from importlib import import_module

from django.apps import AppConfig
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured


def apply_url_setting() -> None:
    """Through the environment, which every pipeline, command and worker reads."""
    if url := getattr(settings, "DUTO_URL", None):
        if not isinstance(url, str):
            raise ImproperlyConfigured(
                f'The setting DUTO_URL must be text such as "sqlite:///duto.db", not {url!r:.100}.'
            )
        os.environ.setdefault("DUTO_URL", url)


class DutoConfig(AppConfig):  # type: ignore[misc]
    name = "duto.django"
    label = "duto"

    def import_models(self) -> None:
        apply_url_setting()  # Not in `ready`, as another app's may send before that.
        super().import_models()

    def ready(self) -> None:
        if "duto.django.Backend" in repr(getattr(settings, "TASKS", None)):
            import_module("duto.django.framework")  # For its checks.
