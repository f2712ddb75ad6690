"""The weighted sum of logarithms in every likelihood, which is most of a duality gap's cost."""

import numpy as np

from logarithm cimport take_minus_logs
from simd cimport vectorised

cdef enum:
    LANES = 256  # separate partial sums, because a single running sum cannot be vectorised


cdef vectorised add_logs(
    double* restrict sums, const double* restrict weights, const double* restrict values,
    double base, double scale, Py_ssize_t n,
) noexcept nogil:
    cdef double totals[LANES]
    cdef double minus_logs[LANES]
    cdef double lost
    cdef Py_ssize_t i
    for i in range(n):
        totals[i] = max(base + scale * values[i], 1e-300)
    take_minus_logs(minus_logs, totals, n)
    for i in range(n):
        # The digits of a tiny term that were lost in adding it to a base of 1, as in log1p.
        lost = base * (scale * values[i] - (totals[i] - base))
        sums[i] += weights[i] * (lost / max(totals[i], 1) - minus_logs[i])


def sum_logs(const double[::1] weights, const double[::1] values, double base, double scale):
    """sum(weights * log(base + scale * values)) for a base of 0 or 1; log 0 counts as -691."""
    cdef Py_ssize_t size = weights.shape[0], start
    cdef double[::1] sums = np.zeros(LANES)
    if values.shape[0] != size:
        raise ValueError("expected a weight for each value")
    with nogil:
        for start in range(0, size, 256):
            add_logs(&sums[0], &weights[start], &values[start], base, scale,
                     min(<Py_ssize_t>LANES, size - start))
    return float(sums.base.sum())
