"""Django's tasks framework: its own from Django 6, and before that the `django-tasks` package."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.conf import settings

from duto.errors import UsageError

_has_own = find_spec("django.tasks") is not None
if not (_has_own or find_spec("django_tasks")):
    raise UsageError(
        "duto.django.Backend needs Django 6 or later, or else: pip install django-tasks. "
        "To run a pipeline of your own, name it: manage.py duto run APP."
    )
# A project that has moved to Django 6 may still import its tasks from the package.
_name = (
    "django.tasks" if _has_own and "django_tasks" not in settings.INSTALLED_APPS else "django_tasks"
)

tasks: Any = import_module(_name)
base: Any = import_module(f"{_name}.base")
exceptions: Any = import_module(f"{_name}.exceptions")
signals: Any = import_module(f"{_name}.signals")
import_module(f"{_name}.checks")  # Django 6 registers them only when something does this.
BaseTaskBackend: Any = import_module(f"{_name}.backends.base").BaseTaskBackend
normalize_json: Any = import_module(
    "django.utils.json" if _name == "django.tasks" else "django_tasks.utils"
).normalize_json
