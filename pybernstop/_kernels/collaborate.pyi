from pybernstop._checks import Floats, Integers

MATRIX_TILE: int
PATCH_LINE: int

class Filter:
    def __init__(
        self,
        noisy: Floats,
        variance: Floats,
        groups: Integers,
        lines: Integers,
        side: int,
        window: Floats,
        total: Floats,
        weights: Floats,
    ) -> None: ...
    def threshold(self, within: Floats, across: Floats) -> None: ...
    def regress(self, pilot: Floats) -> None: ...
