"""Direct and separable convolution, one output row at a time so that its work stays in the cache.

A row of the output is a sum of terms. Each term mixes some rows of the source into a line, and runs
its taps along that line. What a boundary adds near the two ends comes as a list of extra products.
"""

import numpy as np

from cython cimport floating
from libc.string cimport memcpy, memset
from simd cimport vectorised

cdef enum:
    RUN = 64  # outputs whose sums stay in registers while the taps go by


cdef vectorised weigh(
    floating* restrict out, const floating* restrict source, Py_ssize_t size,
    const Py_ssize_t* offsets, const floating* weights, Py_ssize_t taps, bint add,
) noexcept nogil:
    """out[i] (+)= sum of weights[j] * source[i + offsets[j]]. To `add`, size must be whole runs."""
    cdef floating sums[RUN]
    cdef const floating* shifted
    cdef Py_ssize_t run, start, tap
    cdef floating zero = 0
    cdef int i
    if size < RUN:
        memset(out, 0, size * sizeof(floating))
        for tap in range(taps):
            for i in range(size):
                out[i] += weights[tap] * source[i + offsets[tap]]
        return
    for run in range((size + RUN - 1) // RUN):
        start = min(run * RUN, size - RUN)  # the last run may overlap the one before
        # Neither loop is a plain fill or copy, which gcc would do through memory, at half speed.
        for i in range(RUN):
            sums[i] = weights[0] * source[start + offsets[0] + i]
        for tap in range(1, taps):
            shifted = source + start + offsets[tap]
            for i in range(RUN):
                sums[i] += weights[tap] * shifted[i]
        for i in range(RUN):
            out[start + i] = sums[i] + (out[start + i] if add else zero)


def convolve_rows(
    floating[:, ::1] out, const floating[:, ::1] source, const Py_ssize_t[::1] mix_starts,
    const Py_ssize_t[::1] mix_offsets, const floating[::1] mix_weights,
    const floating[:, ::1] taps, Py_ssize_t lead, const Py_ssize_t[:, ::1] extras,
    Py_ssize_t first, Py_ssize_t last,
):
    """Fill rows [first, last) of `out`.

    Term t of row r mixes the entries from ``mix_starts[r * terms + t]`` to the next start, whose
    offsets the caller has kept within `source`. Tap j reads the line at i + j - lead, and an entry
    (i, j, position) of `extras` adds tap j times the line at that position to output i.
    """
    cdef Py_ssize_t width = out.shape[1], terms = taps.shape[0], length = taps.shape[1]
    cdef Py_ssize_t whole = (width + RUN - 1) // RUN * RUN, row, term, begin, end, k
    if np.shape(out) != np.shape(source) or not 0 <= first <= last <= out.shape[0]:
        raise ValueError("expected rows of an array shaped like the source")
    if mix_starts.shape[0] != out.shape[0] * terms + 1 or not 0 <= lead < length:
        raise ValueError("expected a start for each row and term, and a lead within the taps")
    cdef const Py_ssize_t[::1] steps = np.arange(length)
    cdef floating[:, ::1] space = np.zeros((2, whole + length + 16), np.asarray(out).dtype)
    cdef floating* line = &space[0, lead] + -<size_t>&space[0, lead] % 64 // sizeof(floating)
    cdef floating* total
    cdef bint begun
    with nogil:
        for row in range(first, last):
            begun = False
            # Rows of whole runs need no room to overrun into.
            total = &out[row, 0] if width == whole else &space[1, 0]
            for term in range(terms):
                begin, end = mix_starts[row * terms + term], mix_starts[row * terms + term + 1]
                if begin == end:
                    continue
                weigh(line, &source[0, 0], width, &mix_offsets[begin], &mix_weights[begin],
                      end - begin, False)
                weigh(total, line - lead, whole, &steps[0], &taps[term, 0], length, begun)
                begun = True
                for k in range(extras.shape[0]):
                    total[extras[k, 0]] += taps[term, extras[k, 1]] * line[extras[k, 2]]
            if not begun:
                memset(&out[row, 0], 0, width * sizeof(floating))
            elif width != whole:
                memcpy(&out[row, 0], total, width * sizeof(floating))
