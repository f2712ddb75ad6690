"""Exact total-variation denoising of a line.

Condat's algorithm finds one constant segment after another. It is usually the faster, but on smooth
data it reads the same samples many times. If it reads too many, the line is solved by Johnson's
dynamic programming instead, which always takes linear time. Both are extended here to weights.

References
----------
Condat (2013), IEEE Signal Process. Lett. 20, 1054. doi:10.1109/LSP.2013.2278339
Johnson (2013), J. Comput. Graph. Stat. 22, 246. doi:10.1080/10618600.2012.681238
"""

import numpy as np

from libc.math cimport INFINITY, copysign
from libc.stdlib cimport free, malloc

cdef struct Knot:  # where the derivative's slope and intercept change, and by how much
    double position, slope, intercept


cdef bint solve_by_segments(
    double* restrict out, const double* restrict data, const double[:] data_weights,
    const double[:] edge_weights, Py_ssize_t size,
) noexcept nogil:
    """Run Condat's algorithm. Return False if it would read the line more than about twelve times.

    A segment can have a given level only while the running sum of its residuals stays within the
    edges' weights. So each sample raises the `floor` of the possible levels, or lowers their
    `ceiling`. When the two cross, the segment ends at the sample that set the crossed limit.
    `inflow` is the sum of the residuals before the segment, and `w` is the segment's data weight.
    """
    cdef Py_ssize_t start = 0, reads_left = 12 * size + 1000, i = 0, end, floor_at, ceiling_at
    cdef double inflow = 0, low = 0, total, w, centre, weight, high, floor, ceiling, level
    cdef double inverse, sign, next_shift
    cdef bint rises
    while start < size and reads_left > 0:
        # A fast path for segments of one sample: a jump is certain if it is larger than the penalty
        # can shift its two samples. Its sign comes from the data, so that iterations can overlap.
        while start < size - 2:
            weight, inverse = edge_weights[start], 1 / data_weights[start]
            level = data[start] + inflow * inverse
            sign = copysign(1, data[start + 1] - data[start])
            next_shift = (weight + edge_weights[start + 1]) / data_weights[start + 1]
            if sign * (data[start + 1] - level) <= weight * inverse + next_shift:
                break
            inflow = -sign * weight
            out[start] = level - inflow * inverse
            start += 1
        centre, total, w = data[start], inflow, 0
        floor, ceiling, floor_at, ceiling_at = -INFINITY, INFINITY, start, start
        for i in range(start, size):
            total += data_weights[i] * (data[i] - centre)
            w += data_weights[i]
            weight, inverse = edge_weights[i] if i < size - 1 else 0, 1 / w
            low, high = (total - weight) * inverse, (total + weight) * inverse
            if max(low, floor) > min(high, ceiling):
                break
            floor_at += (i - floor_at) & -<Py_ssize_t>(low >= floor)
            ceiling_at += (i - ceiling_at) & -<Py_ssize_t>(high <= ceiling)
            floor, ceiling = max(low, floor), min(high, ceiling)
        reads_left -= i - start
        rises = low > ceiling
        end = floor_at + ((ceiling_at - floor_at) & -<Py_ssize_t>rises)
        level = centre + min(max(low, floor), ceiling)
        inflow = (1 - 2 * rises) * edge_weights[end] if end < size - 1 else 0
        if start + 4 <= size:  # most segments are short, and a loop of fixed length is predictable
            out[start] = out[start + 1] = out[start + 2] = out[start + 3] = level
            start += 4
        for i in range(start, end + 1):
            out[i] = level
        start = end + 1
    return start == size


cdef void solve_by_recursion(
    double* restrict out, const double* restrict data, const double[:] data_weights,
    const double[:] edge_weights, Py_ssize_t size, Knot* restrict knots, double* restrict uppers,
) noexcept nogil:
    """Run Johnson's algorithm.

    The least cost so far, as a function of the latest sample's value, has a piecewise linear
    derivative. An edge of weight t clips that derivative to [-t, t]. This changes it only at its
    two ends, so its knots are kept in a double-ended queue.
    """
    cdef Knot* left = knots + size
    cdef Knot* right = left  # one past the last knot
    cdef double before = 0, weight, w, slope, intercept, centre = data[0], value
    cdef Py_ssize_t i
    for i in range(size):
        w, weight = data_weights[i], edge_weights[i] if i < size - 1 else 0
        value = w * (centre - data[i])
        slope, intercept = w, value - before + weight
        while left < right and slope * left.position + intercept <= 0:
            slope, intercept = slope + left.slope, intercept + left.intercept
            left += 1
        left -= 1
        out[i] = -intercept / slope
        left[0] = Knot(out[i], slope, intercept)
        slope, intercept = w, value + before - weight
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


def denoise_lines(
    const double[:, ::1] data, const double[:] data_weights, const double[:] edge_weights
):
    """For each row y, argmin sum(data_weights (x - y)^2) / 2 + sum(edge_weights |diff(x)|)."""
    cdef Py_ssize_t size = data.shape[1], row
    if size == 0 or data_weights.shape[0] != size or edge_weights.shape[0] < size - 1:
        raise ValueError("expected a weight for each sample and for each edge")
    cdef double[:, ::1] out = np.empty((data.shape[0], size))
    cdef double[::1] uppers = np.empty(size)
    # Room for the worst case; only the pages that the queue visits are ever touched.
    cdef Knot* knots = <Knot*>malloc(2 * size * sizeof(Knot))
    if knots == NULL:
        raise MemoryError
    with nogil:
        for row in range(data.shape[0]):
            if not solve_by_segments(&out[row, 0], &data[row, 0], data_weights, edge_weights, size):
                solve_by_recursion(&out[row, 0], &data[row, 0], data_weights, edge_weights,
                                   size, knots, &uppers[0])
    free(knots)
    return out.base
