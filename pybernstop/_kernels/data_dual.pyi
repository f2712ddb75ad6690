from pybernstop._checks import Floats

class DataDual:
    def __init__(self, dual: Floats, fitted: Floats, steps: Floats, term: object) -> None: ...
    def ascend(
        self, predicted: Floats, scale: float, relaxation: float, first: int, last: int
    ) -> None: ...
