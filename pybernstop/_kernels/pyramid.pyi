from pybernstop._checks import Floats

LEAST_EXPOSURE: float
LOAD: object
POOL: object
ENLARGE: object
CONTEXT: object
INPUTS: object
STORE_COARSE_RATE: object

def compute_means(data: Floats, height: int, width: int) -> Floats: ...
