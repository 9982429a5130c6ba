"""The `duto` command."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from keyword import iskeyword

import typer

from duto.cli.terminal import say
from duto.errors import DutoError, UsageError, explaining_shortage
from duto.system.exiting import exit_soon
from duto.telemetry import logs

_MODULE_OF = {
    **{
        name: name for name in ("run", "map", "send", "receive", "job", "status", "explain", "runs")
    },
    **dict.fromkeys(("runners", "keys"), "inventory"),
    "try": "trying",
    **dict.fromkeys(("scale", "pause", "resume"), "control"),
    **dict.fromkeys(("tick", "reset"), "sources"),
    **{name: name for name in ("dead", "trace", "profile", "wait", "purge", "migrate")},
    "dashboard": "dashboard",
}
_LOAD_USERS_CODE = ("run", "map", "try")


def _commands(chosen: str) -> typer.Typer:
    """Only the chosen one is loaded, and help is plain, since imports are most of a short run."""
    commands = typer.Typer(add_completion=False, rich_markup_mode=None)
    commands.callback(help="Durable pipes and filters.")(lambda: None)
    for name in [chosen] if chosen in _MODULE_OF else _MODULE_OF:
        module = import_module(f"duto.cli.{_MODULE_OF[name]}")
        command = getattr(module, f"{name}_" if iskeyword(name) else name)
        if isinstance(command, typer.Typer):
            commands.add_typer(command, name=name)
        else:
            commands.command(name)(command)
    return commands


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    if arguments[0] not in _LOAD_USERS_CODE:  # A pipeline's own file may set up logging.
        logs.show(logging.getLogger("duto"), "text")

    def run_command() -> object:
        command = typer.main.get_command(_commands(arguments[0]))
        return command.main(arguments, "duto", standalone_mode=False)

    code = exit_code_of(run_command)
    if arguments[0] in _LOAD_USERS_CODE:
        exit_soon(code, threading.enumerate())
    sys.exit(code)


def exit_code_of(command: Callable[[], object]) -> int:
    """Any error is reported."""
    try:
        with explaining_shortage():
            return code if isinstance(code := command(), int) else 0
    except typer.TyperException as error:
        say(f"duto: {error.format_message().rstrip('.')}. See --help.")
        return error.exit_code
    except typer.Abort:
        return 1
    except DutoError as error:
        say(f"duto: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except Exception:  # Python would report it too, but then wait for the pipeline's threads.
        say(traceback.format_exc().rstrip())
        return 1
