"""Exact total-variation denoising of a line, by dynamic programming in linear time.

The best cost of the samples so far, as a function of the last one, has a derivative that is
increasing and piecewise linear. Passing an edge of weight t clips that derivative to [-t, t],
which changes it only at its two ends, so its knots are kept in a double-ended queue.
"""

import numpy as np

from libc.stdlib cimport free, malloc

cdef struct Knot:  # where the derivative's slope and intercept change, and by how much
    double position, slope, intercept


cdef void denoise_line(
    double* restrict out, const double* restrict data, const double[:] masses,
    const double[:] weights, Py_ssize_t size, Knot* restrict knots, double* restrict uppers,
) noexcept nogil:
    cdef Knot* left = knots + size
    cdef Knot* right = left  # one past the last knot
    cdef double before = 0, weight, mass, slope, intercept, centre = data[0], value
    cdef Py_ssize_t i
    for i in range(size):
        mass, weight = masses[i], weights[i] if i < size - 1 else 0
        value = mass * (centre - data[i])
        slope, intercept = mass, value - before + weight
        while left < right and slope * left.position + intercept <= 0:
            slope, intercept = slope + left.slope, intercept + left.intercept
            left += 1
        left -= 1
        out[i] = -intercept / slope
        left[0] = Knot(out[i], slope, intercept)
        slope, intercept = mass, value + before - weight
        while left + 1 < right and slope * (right - 1).position + intercept >= 0:
            right -= 1
            slope, intercept = slope - right.slope, intercept - right.intercept
        uppers[i] = -intercept / slope
        right[0] = Knot(uppers[i], -slope, -intercept)
        right += 1
        before = weight
    value = out[size - 1]
    for i in range(size - 1, -1, -1):
        value = max(min(value, uppers[i]), out[i])
        out[i] = value + centre


def denoise_lines(const double[:, ::1] data, const double[:] masses, const double[:] weights):
    """For each row y, the x minimising sum(masses (x - y)^2) / 2 + sum(weights |diff(x)|)."""
    cdef Py_ssize_t size = data.shape[1], row
    if size == 0 or masses.shape[0] != size or weights.shape[0] < size - 1:
        raise ValueError("expected a mass for each sample and a weight for each edge")
    cdef double[:, ::1] out = np.empty((data.shape[0], size))
    cdef double[::1] uppers = np.empty(size)
    # Room for the worst case; only the pages that the queue visits are ever touched.
    cdef Knot* knots = <Knot*>malloc(2 * size * sizeof(Knot))
    if knots == NULL:
        raise MemoryError
    with nogil:
        for row in range(data.shape[0]):
            denoise_line(&out[row, 0], &data[row, 0], masses, weights, size, knots, &uppers[0])
    free(knots)
    return out.base
