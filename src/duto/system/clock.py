"""Clocks that keep running when users' code freezes or patches those of the `time` module."""

import sys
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

if sys.platform == "win32" and _time.get_clock_info("time").resolution > 0.001:
    import ctypes

    # Python 3.13 uses this itself. It counts tenths of a microsecond since 1601.
    _read_precisely = ctypes.WinDLL("kernel32").GetSystemTimePreciseAsFileTime

    def wall() -> float:
        _read_precisely(ctypes.byref(ticks := ctypes.c_uint64()))
        return (ticks.value - 116_444_736_000_000_000) / 10_000_000


sleep = _time.sleep
