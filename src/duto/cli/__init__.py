"""The `duto` command."""

import logging
import sys

import typer

from duto import logs
from duto.cli import (
    control,
    dashboard,
    dead,
    explain,
    purge,
    receive,
    run,
    send,
    status,
    trace,
    wait,
)
from duto.cli.terminal import say
from duto.errors import DutoError, UsageError


def _commands() -> typer.Typer:
    # Plain help, since importing rich for it would double the start-up time.
    commands = typer.Typer(
        help="Durable pipes and filters.", add_completion=False, rich_markup_mode=None
    )
    for command in (
        run.run,
        send.send,
        receive.receive,
        status.status,
        explain.explain,
        control.scale,
        control.pause,
        control.resume,
        trace.trace,
        wait.wait,
        purge.purge,
        dashboard.dashboard,
    ):
        commands.command()(command)
    commands.add_typer(dead.commands, name="dead")
    return commands


def main() -> None:
    if sys.argv[1:2] != ["run"]:  # A pipeline's own file may set up logging.
        logs.show(logging.getLogger("duto"), "text")
    command = typer.main.get_command(_commands())
    try:
        code = command.main(sys.argv[1:] or ["--help"], "duto", standalone_mode=False)
    except typer.TyperException as error:
        say(f"duto: {error.format_message().rstrip('.')}. See --help.")
        code = error.exit_code
    except typer.Abort:
        code = 1
    except DutoError as error:
        say(f"duto: {error}")
        code = 2 if isinstance(error, UsageError) else 1
    sys.exit(code)
