"""Running a stopping rule on pixels, simulated or recorded.

Between detections a pixel stays in one row of the trellis. So it is enough to ask, after each
detection, at which trial the rule will stop unless another detection comes first.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport log1p
from libc.stdint cimport int64_t, uint8_t

from interrupt cimport heed_interrupt

cdef double NEVER = 2.0**50  # later than any rule stops


cdef packed struct Stretch:  # trials of one row at which the rule may stop
    int64_t start
    int64_t end
    double hazard  # -log of the continuation probability


cdef struct Walk:
    const Stretch* stretches
    const int64_t* row_starts
    int64_t last_row
    int64_t check_every
    const double* draws  # standard exponentials, of which `unused` are left
    Py_ssize_t unused
    Py_ssize_t batch
    void* refill


cdef Walk begin(
    const Stretch[::1] stretches, const int64_t[::1] row_starts, int64_t check_every,
    const double[::1] draws, refill,
):
    return Walk(
        &stretches[0], &row_starts[0], row_starts.shape[0] - 1, check_every,
        &draws[0], 0, draws.shape[0], <void*>refill,
    )


cdef int call(void* refill) except -1 with gil:
    (<object>refill)()
    return PyErr_CheckSignals()


cdef inline double exponential(Walk* walk) except -1 nogil:
    if walk.unused == 0:
        call(walk.refill)
        walk.unused = walk.batch
    walk.unused -= 1
    return walk.draws[walk.unused]


cdef inline int64_t next_stop(Walk* walk, int64_t counts, int64_t trials) except -1 nogil:
    """The first decision to stop at or after `trials`. Every row ends in a certain stop."""
    cdef const Stretch* stretch = walk.stretches + walk.row_starts[min(counts, walk.last_row)]
    cdef int64_t stop, period = walk.check_every
    while True:
        if trials < stretch.end:
            stop = stretch.start
            if stop < trials:
                stop = (trials + period - 1) // period * period
            if stretch.hazard < NEVER:
                stop += period * <int64_t>min(exponential(walk) / stretch.hazard, NEVER / period)
            if stop < stretch.end:
                return stop
        stretch += 1


def simulate(
    const Stretch[::1] stretches, const int64_t[::1] row_starts, int64_t check_every,
    int64_t latency, const double[::1] draws, refill, const double[::1] chances,
    int64_t[::1] counts, int64_t[::1] trials,
):
    """Jump from detection to detection. `refill()` puts new standard exponentials in `draws`."""
    if not chances.shape[0] == counts.shape[0] == trials.shape[0]:
        raise ValueError("the arrays differ in length")
    cdef Walk walk = begin(stretches, row_starts, check_every, draws, refill)
    cdef Py_ssize_t pixel
    cdef int64_t k, m, stop
    cdef double chance = -1, gap_scale = 0
    with nogil:
        for pixel in range(chances.shape[0]):
            if chances[pixel] != chance:
                chance = chances[pixel]
                gap_scale = -1 / log1p(-max(chance, 1e-300))
            k = m = 0
            stop = next_stop(&walk, 0, 0)
            while True:
                m += 1 + <int64_t>min(exponential(&walk) * gap_scale, NEVER)
                if m <= stop:
                    stop = next_stop(&walk, k + 1, m)
                elif m > stop + latency:
                    break
                k += 1
            counts[pixel] = k
            trials[pixel] = stop + latency


def replay(
    const Stretch[::1] stretches, const int64_t[::1] row_starts, int64_t check_every,
    int64_t latency, const double[::1] draws, refill, const uint8_t[:, ::1] frames,
    Py_ssize_t first_pixel, int64_t[::1] counts, int64_t[::1] trials,
):
    """Follow the `frames` from `first_pixel` on. `trials` may come out beyond the last frame."""
    cdef Py_ssize_t m, pixel, size = counts.shape[0]
    if trials.shape[0] != size or not 0 <= first_pixel <= frames.shape[1] - size:
        raise ValueError("the pixels do not fit the frames")
    cdef Walk walk = begin(stretches, row_starts, check_every, draws, refill)
    cdef const uint8_t* frame
    cdef double unchecked = 0
    with nogil:
        for pixel in range(size):
            counts[pixel] = 0
            trials[pixel] = next_stop(&walk, 0, 0) + latency
        for m in range(1, frames.shape[0] + 1):
            frame = &frames[m - 1, first_pixel]
            for pixel in range(size):
                if frame[pixel] and m <= trials[pixel]:
                    counts[pixel] += 1
                    if m <= trials[pixel] - latency:
                        trials[pixel] = next_stop(&walk, counts[pixel], m) + latency
            heed_interrupt(&unchecked, size)
