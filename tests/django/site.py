"""A Django project in a test's folder."""

import textwrap

SETTINGS = """
import pymysql

pymysql.install_as_MySQLdb()

SECRET_KEY = "-"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {{"default": {database!r}}}
INSTALLED_APPS = [*["django_tasks"] * (__import__("django").VERSION < (6,)), "duto.django", "shop"]
TASKS = {{"default": {{"BACKEND": "duto.django.Backend", "QUEUES": ["default", "e mail"]}}}}
"""
MANAGE = """
import os

from django.core.management import execute_from_command_line

os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
execute_from_command_line()
"""
MODELS = """
from django.db import models


class Line(models.Model):
    n = models.IntegerField(primary_key=True)

    class Meta:
        db_table = "ledger"
"""
PRELUDE = """
import asyncio, os, time
from pathlib import Path

import django
from django.db import connection, transaction

import duto
from shop.models import Line

framework = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
tasks = __import__("importlib").import_module(framework)
"""


class DjangoProject:
    def __init__(self, project, site, more_settings=""):
        self.project, self.site = project, site
        (project.folder / "shop").mkdir()
        (project.folder / "shop/__init__.py").touch()
        (project.folder / "shop/models.py").write_text(MODELS)
        (project.folder / "manage.py").write_text(MANAGE)
        settings = SETTINGS.format(database=site.django) + textwrap.dedent(more_settings)
        (project.folder / "settings.py").write_text(settings)

    def write(self, module, code):
        (self.project.folder / "shop" / f"{module}.py").write_text(PRELUDE + textwrap.dedent(code))

    def manage(self, *arguments, code=0):
        return self.project.python("manage.py", *arguments, code=code)

    def start(self, *arguments):
        return self.project.spawn("duto", "run", *arguments, program=["manage.py"])

    def script(self, code):
        """Run code with Django set up. Its assertions are the test's."""
        self.write("script", code)
        return self.manage("shell", "-v0", "-c", "import shop.script")
