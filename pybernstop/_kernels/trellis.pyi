from pybernstop._checks import Floats, Integers

def find_stopping_nodes(
    counts: Integers,
    trials: Integers,
    probability: Floats,
    last_row: int,
    check_every: int,
    latency: int,
    top_row: int,
    max_nodes: int,
    max_work: float,
) -> bytes | None: ...
