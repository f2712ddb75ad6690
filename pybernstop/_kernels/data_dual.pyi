from pybernstop._checks import Floats

def update_duals(
    state: object, predicted: Floats, scale: float, relaxation: float, first: int, last: int
) -> None: ...
