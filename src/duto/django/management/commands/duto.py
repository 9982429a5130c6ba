"""`manage.py duto`: the `duto` command, with Django set up here and in every worker."""

import os
import sys
from typing import Any

import typer
from django.core.management.base import BaseCommand, CommandError

from duto import cli
from duto.cli.apps import _start_kept
from duto.django.choosing import APP_MODULE, APP_VARIABLE, chosen_pipeline


class Command(BaseCommand):  # type: ignore[misc]
    help = "Runs a command of Duto's. `duto run` with no APP runs the project's tasks."

    def run_from_argv(self, argv: list[str]) -> None:
        """Django's own parser would refuse Duto's options."""
        _main(_without_djangos_options(argv[2:]))

    def print_help(self, prog_name: str, subcommand: str) -> None:
        _main(["--help"])

    def execute(self, *arguments: Any, **options: Any) -> None:
        raise CommandError(
            "`duto` takes over its process, so call_command cannot run it. "
            "From Python, use app.run(), app.status() and the like."
        )


def _main(arguments: list[str]) -> None:
    arguments = _with_app_module(arguments)
    # Loaded here first, so that an error does not name the module that stands in for APP.
    if APP_MODULE in arguments and not {"--help", "--reload"} & set(arguments):
        with _start_kept():
            if code := cli.exit_code_of(chosen_pipeline):
                sys.exit(code)
    sys.argv[1:] = arguments
    cli.main()


def _without_djangos_options(arguments: list[str]) -> list[str]:
    """Django has applied these two before it found the command."""
    kept, given = [], iter(arguments)
    for argument in given:
        if argument in ("--settings", "--pythonpath"):
            next(given, None)
        elif not argument.startswith(("--settings=", "--pythonpath=")):
            kept.append(argument)
    return kept


def _with_app_module(arguments: list[str]) -> list[str]:
    """Put in place of APP a module that sets Django up, and only then imports APP."""
    if not arguments:
        return arguments
    group: Any = typer.main.get_command(cli._commands(arguments[0]))
    parameters = getattr(group.commands.get(arguments[0]), "params", [])
    if not any(parameter.metavar == "APP" for parameter in parameters):
        return arguments
    options = [p for p in parameters if p.param_type_name == "option"]
    with_values = {name for option in options if not option.is_flag for name in option.opts}
    at = 1
    while at < len(arguments) and arguments[at].startswith("-"):
        at += 2 if arguments[at] in with_values else 1
    os.environ[APP_VARIABLE] = "".join(arguments[at : at + 1])
    return [arguments[0], APP_MODULE, *arguments[1:at], *arguments[at + 1 :]]
