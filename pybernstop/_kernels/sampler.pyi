from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats, Integers

def simulate(
    stretches: NDArray[np.void],
    row_starts: Integers,
    check_every: int,
    latency: int,
    draws: Floats,
    refill: Callable[[], object],
    chances: Floats,
    counts: Integers,
    trials: Integers,
) -> None: ...
def replay(
    stretches: NDArray[np.void],
    row_starts: Integers,
    check_every: int,
    latency: int,
    draws: Floats,
    refill: Callable[[], object],
    frames: NDArray[np.uint8],
    first_pixel: int,
    counts: Integers,
    trials: Integers,
) -> None: ...
