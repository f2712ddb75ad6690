from pybernstop._checks import Floats

def divide(signal: Floats, counts: Floats, offset: Floats) -> None: ...
def update(
    image: Floats,
    ahead: Floats,
    ratios: Floats,
    scale: Floats,
    base: Floats,
    lower: Floats,
    momentum: float,
) -> None: ...
