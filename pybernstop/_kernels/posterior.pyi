from pybernstop._checks import Floats, Integers

def fill_log_evidence(
    counts: Integers, trials: Integers, alpha: float, beta: float, out: Floats
) -> None: ...
def fill_with_background(
    counts: Integers, trials: Integers, background: Floats, alpha: float, beta: float, out: Floats
) -> None: ...
def sum_over_nodes(
    counts: Integers,
    trials: Integers,
    fraction: Floats,
    values: Floats,
    chances: Floats,
    weights: Floats,
    centres: Floats,
    mixed: Floats,
    moments: Floats,
) -> None: ...
