"""Python under Wine runs this file when it starts. It makes the clocks as coarse as on Windows.

Windows advances them 64 times a second, and Dask's scheduler waits until a reading repeats. Wine's
clocks are so fine that it would wait for ever. `time.perf_counter` stays as it is.
"""

import time
from functools import partial


def read_coarsely(clock):
    return int(clock() * 64) / 64


time.time = partial(read_coarsely, time.time)
time.monotonic = partial(read_coarsely, time.monotonic)
