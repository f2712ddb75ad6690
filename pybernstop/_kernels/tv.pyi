from collections.abc import Sequence

from pybernstop._checks import Floats

FIELD_BLOCK: int

class Sweep:
    def __init__(
        self,
        image: Floats,
        probe: Floats,
        step: Floats,
        axes: Sequence[tuple[int, Floats, Floats, Floats, Floats]],
        weight: float,
        slab: int,
        data: Floats | None,
        term: object,
    ) -> None: ...
    def run(self, schedule: Floats, depth: int, first: int, last: int) -> None: ...
