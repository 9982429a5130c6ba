"""The clock by which runners and workers time calls and agree on deadlines."""

import time
from functools import partial

# Not `time.monotonic`, which ticks every 15.6 ms on Windows before Python 3.13. The `partial` hides
# it from libraries such as freezegun, which replace every module's own reference to a clock.
now = partial(time.perf_counter)
"""Seconds from a moment that all processes of the machine share."""
