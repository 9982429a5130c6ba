"""The `duto` command."""

import logging
import sys
import threading
import traceback
from importlib import import_module

import typer

from duto.cli.terminal import say
from duto.errors import DutoError, UsageError, explaining_shortage
from duto.system.exiting import exit_soon
from duto.telemetry import logs

_MODULE_OF = {
    **{
        name: name for name in ("run", "map", "send", "receive", "job", "status", "explain", "runs")
    },
    **dict.fromkeys(("scale", "pause", "resume"), "control"),
    **dict.fromkeys(("tick", "reset"), "sources"),
    **{name: name for name in ("dead", "trace", "wait", "purge", "migrate", "dashboard")},
}
_LOAD_USERS_CODE = ("run", "map")


def _commands(chosen: str) -> typer.Typer:
    """Only the chosen one is loaded, and help is plain, since imports are most of a short run."""
    commands = typer.Typer(add_completion=False, rich_markup_mode=None)
    commands.callback(help="Durable pipes and filters.")(lambda: None)
    for name in [chosen] if chosen in _MODULE_OF else _MODULE_OF:
        command = getattr(import_module(f"duto.cli.{_MODULE_OF[name]}"), name)
        if isinstance(command, typer.Typer):
            commands.add_typer(command, name=name)
        else:
            commands.command()(command)
    return commands


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    if arguments[0] not in _LOAD_USERS_CODE:  # A pipeline's own file may set up logging.
        logs.show(logging.getLogger("duto"), "text")
    try:
        with explaining_shortage():
            command = typer.main.get_command(_commands(arguments[0]))
            code = command.main(arguments, "duto", standalone_mode=False)
    except typer.TyperException as error:
        say(f"duto: {error.format_message().rstrip('.')}. See --help.")
        code = error.exit_code
    except typer.Abort:
        code = 1
    except DutoError as error:
        say(f"duto: {error}")
        code = 2 if isinstance(error, UsageError) else 1
    except Exception:  # Python would report it too, but then wait for the pipeline's threads.
        say(traceback.format_exc().rstrip())
        code = 1
    if arguments[0] in _LOAD_USERS_CODE:
        exit_soon(code or 0, threading.enumerate())
    sys.exit(code)
