"""Clocks that keep running when users' code freezes or patches those of the `time` module."""

from importlib.machinery import BuiltinImporter, ModuleSpec
from importlib.util import module_from_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import time as _time
else:
    # A second copy of the module, which libraries such as freezegun cannot find.
    _time = module_from_spec(ModuleSpec("time", BuiltinImporter))

# Not `monotonic`, which ticks every 15.6 ms on Windows before Python 3.13.
now = _time.perf_counter
"""Seconds from a moment that all processes of the machine share."""

wall = _time.time
"""Seconds since 1970."""

sleep = _time.sleep
