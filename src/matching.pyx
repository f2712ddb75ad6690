"""Block matching: for each reference patch, the most similar patches near it.

A patch is a list of offsets into a flat array and a search window is a list of runs of RUN
consecutive positions, so the same loops serve lines, images and volumes.
"""

import numpy as np

from libc.stdint cimport INT32_MAX, int32_t
from libc.string cimport memcpy
from simd cimport vectorised

cdef enum:
    RUN = 32
    MOST_CANDIDATES = 2048
    NO_MATCH = 0x7F000000  # the bits of a float too large for any real distance

WINDOW_RUN = RUN


cdef vectorised measure_distances(
    float* restrict distances, const float* restrict guide, const float* restrict excluded,
    const Py_ssize_t* offsets, Py_ssize_t size, const Py_ssize_t* runs, Py_ssize_t run_count,
) noexcept nogil:
    """Compute the squared distance from the patch at `guide` to each patch in the search window."""
    cdef float first[RUN]
    cdef float second[RUN]
    cdef float own, a, b
    cdef const float* upper
    cdef const float* lower
    cdef Py_ssize_t run, pixel
    cdef int i
    for run in range(0, run_count, 2):
        for i in range(RUN):
            first[i], second[i] = excluded[runs[run] + i], excluded[runs[run + 1] + i]
        for pixel in range(size):
            own = guide[offsets[pixel]]
            upper = guide + offsets[pixel] + runs[run]
            lower = guide + offsets[pixel] + runs[run + 1]
            for i in range(RUN):
                a, b = upper[i] - own, lower[i] - own
                first[i] += a * a
                second[i] += b * b
        for i in range(RUN):
            distances[run * RUN + i], distances[(run + 1) * RUN + i] = first[i], second[i]


cdef inline int count_below(const int32_t* keys, int size, int32_t limit) noexcept nogil:
    cdef int i, count = 0
    for i in range(size):
        count += keys[i] < limit
    return count


cdef vectorised select_nearest(
    int32_t* restrict nearest, int wanted, const float* restrict distances,
    const int32_t* restrict order, int size,
) noexcept nogil:
    """List the `order` of the `wanted` smallest distances, smallest first, padded with -1.

    Non-negative floats sort in the same way as their bits. The last 11 bits are replaced by
    `order`, so no two keys are equal, and a key's rank is the number of smaller keys. Counting
    those vectorises, unlike an ordinary sort. Bisection first discards most of the large keys.
    """
    cdef int32_t keys[MOST_CANDIDATES]
    cdef int32_t low = 0, high = NO_MATCH, middle
    cdef int i, kept = 0, count, place
    memcpy(keys, distances, size * sizeof(float))
    for i in range(size):
        keys[i] = keys[i] & INT32_MAX & -MOST_CANDIDATES | order[i]  # even a NaN sorts last
    count = count_below(keys, size, high)
    while count > wanted + 32:
        middle = low + (high - low) // 2
        place = count_below(keys, size, middle)
        if place >= wanted:
            high, count = middle, place
        else:
            low = middle
    for i in range(size):
        middle = keys[i]
        keys[kept] = middle
        kept += middle < high
    for i in range(kept, (kept + 15) // 16 * 16):
        keys[i] = NO_MATCH
    for i in range(wanted):
        nearest[i] = -1
    for i in range(kept):
        place = count_below(keys, (kept + 15) // 16 * 16, keys[i])
        if place < wanted:
            nearest[place] = keys[i] & (MOST_CANDIDATES - 1)


def match(const float[::1] guide, const float[::1] excluded, const Py_ssize_t[::1] references,
          const Py_ssize_t[::1] offsets, const Py_ssize_t[::1] runs, const int32_t[::1] order,
          int wanted):
    """Find where the `wanted` patches most like each reference start, or -1 if there are too few.

    `excluded` is 0 where a patch may start and infinite elsewhere. `order` numbers the candidates
    in the window, with 0 for the reference itself. Among distances that agree to 12 bits, the
    lowest number comes first.
    """
    cdef Py_ssize_t size = runs.shape[0] * RUN, row, origin
    if size > MOST_CANDIDATES or runs.shape[0] % 2 or order.shape[0] != size or wanted < 1:
        raise ValueError("expected an even number of runs, and a place in order for each candidate")
    first, last = np.min(references) + np.min(runs), np.max(references) + np.max(runs) + RUN
    if min(first, np.min(offsets)) < 0 or last + np.max(offsets) > min(len(guide), len(excluded)):
        raise ValueError("a search window leaves the array")
    window = np.add.outer(runs, np.arange(RUN)).ravel()
    cdef const Py_ssize_t[::1] shifts = window[np.argsort(order)]
    cdef Py_ssize_t[:, ::1] groups = np.empty((references.shape[0], wanted), np.intp)
    cdef int32_t[::1] nearest = np.empty(wanted, np.int32)
    cdef float distances[MOST_CANDIDATES]
    cdef int i
    with nogil:
        for row in range(references.shape[0]):
            origin = references[row]
            measure_distances(distances, &guide[origin], &excluded[origin], &offsets[0],
                              offsets.shape[0], &runs[0], runs.shape[0])
            select_nearest(&nearest[0], wanted, distances, &order[0], <int>size)
            for i in range(wanted):
                groups[row, i] = -1 if nearest[i] < 0 else origin + shifts[nearest[i]]
    return groups.base
