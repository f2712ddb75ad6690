"""Weighted sums of shifted copies of a flat array: the core of a direct or separable blur."""

from cython cimport floating
from simd cimport vectorised

cdef enum:
    RUN = 64  # outputs whose sums stay in registers while the taps go by

OUTPUT_RUN = RUN


cdef vectorised sum_taps(
    floating* restrict out, const floating* restrict source, Py_ssize_t size,
    const Py_ssize_t* offsets, const floating* weights, Py_ssize_t taps,
) noexcept nogil:
    cdef floating sums[RUN]
    cdef const floating* shifted
    cdef Py_ssize_t start, tap
    cdef int i
    for start in range(0, size, 64):
        shifted = source + start + offsets[0]
        for i in range(RUN):
            sums[i] = weights[0] * shifted[i]
        for tap in range(1, taps):
            shifted = source + start + offsets[tap]
            for i in range(RUN):
                sums[i] += weights[tap] * shifted[i]
        for i in range(RUN):
            out[start + i] = sums[i]


def correlate(floating[::1] out, const floating[::1] source, const Py_ssize_t[::1] offsets,
              const floating[::1] weights):
    """out[i] = sum of weights[j] * source[i + offsets[j]], for increasing offsets."""
    cdef Py_ssize_t size = out.shape[0], taps = offsets.shape[0]
    if size == 0 or size % RUN or taps == 0 or weights.shape[0] != taps:
        raise ValueError("expected whole runs of output, and one weight for each offset")
    if offsets[0] < 0 or size + offsets[taps - 1] > source.shape[0]:
        raise ValueError("a tap lies outside the source")
    with nogil:
        sum_taps(&out[0], &source[0], size, &offsets[0], &weights[0], taps)
