from pybernstop._checks import Floats, Integers

OUTPUT_RUN: int

def correlate(out: Floats, source: Floats, offsets: Integers, weights: Floats) -> None: ...
