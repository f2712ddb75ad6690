from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats, Integers

_Rule: TypeAlias = tuple[Integers, Integers, Floats, Integers, int, int]

SEED_WORDS: int

def list_exponentials(seed: Integers, batches: int) -> list[float]: ...
def simulate(
    rule: _Rule, seed: Integers, chances: Floats, counts: Integers, trials: Integers
) -> None: ...
def replay(
    rule: _Rule,
    seed: Integers,
    frames: NDArray[np.uint8],
    first_pixel: int,
    counts: Integers,
    trials: Integers,
) -> None: ...
