from pybernstop._checks import Floats

def divide_counts(signal: Floats, counts: Floats, offset: Floats) -> None: ...
def update_image(
    image: Floats,
    extrapolated: Floats,
    ratios: Floats,
    scale: Floats,
    base: Floats,
    lower: Floats,
    momentum: float,
) -> None: ...
