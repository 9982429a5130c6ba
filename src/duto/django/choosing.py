"""How `manage.py duto` tells its runner and workers which pipeline it means."""

import os

from duto.api.pipeline import Pipeline
from duto.cli.apps import _find_pipeline
from duto.database.on_django import set_up

APP_MODULE = "duto.django.app"
APP_VARIABLE = "DUTO_DJANGO_APP"


def chosen_pipeline() -> Pipeline:
    """With no APP, that of the project's tasks."""
    set_up()
    if target := os.environ.get(APP_VARIABLE):
        return _find_pipeline(target)[1]
    from duto.django.queues import task_pipeline

    return task_pipeline()
