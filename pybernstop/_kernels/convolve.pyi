from pybernstop._checks import Floats, Integers

def convolve_rows(
    out: Floats,
    source: Floats,
    mix_starts: Integers,
    mix_offsets: Integers,
    mix_weights: Floats,
    taps: Floats,
    lead: int,
    extras: Integers,
    first: int,
    last: int,
) -> None: ...
