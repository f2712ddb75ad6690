"""Running a stopping rule on pixels, simulated or recorded.

Between detections a pixel stays in one row of the trellis. So it is enough to ask, after each
detection, at which trial the rule will stop unless another detection comes first.
"""

from libc.math cimport log1p
from libc.stdint cimport int64_t, uint8_t, uint64_t

from interrupt cimport heed_interrupt
from logarithm cimport ONE, as_double, minus_log
from simd cimport vectorised

cdef enum:
    LANES = 16
    BATCH = 512

SEED_WORDS = 3 * LANES

cdef extern from *:  # as literals, which cannot alias what a loop writes
    const double NEVER "1e15"  # later than any rule stops


cdef packed struct Stretch:  # trials of one row at which the rule may stop
    int64_t start
    int64_t end
    double hazard  # -log of the continuation probability


cdef struct Stream:  # NumPy's SFC64 generator, once in each vector lane
    uint64_t a[LANES]
    uint64_t b[LANES]
    uint64_t c[LANES]
    uint64_t counter
    double draws[BATCH]
    double unchecked
    void* poll  # a Python function that raises if the caller has given up


cdef struct Walk:
    const Stretch* stretches
    const int64_t* row_starts
    int64_t last_row
    int64_t check_every
    Stream* stream
    int used  # of the stream's draws


cdef vectorised refill(Stream* stream) noexcept nogil:
    """A new batch of standard exponentials, several times as fast as NumPy makes them."""
    cdef Py_ssize_t i, lane
    cdef uint64_t bits
    for i in range(BATCH // LANES):
        stream.counter += 1
        for lane in range(LANES):
            bits = stream.a[lane] + stream.b[lane] + stream.counter
            stream.a[lane] = stream.b[lane] ^ stream.b[lane] >> 11
            stream.b[lane] = stream.c[lane] + (stream.c[lane] << 3)
            stream.c[lane] = (stream.c[lane] << 24 | stream.c[lane] >> 40) + bits
            stream.draws[i * LANES + lane] = 2 - as_double(bits >> 12 | ONE)
    for i in range(BATCH):
        stream.draws[i] = minus_log(stream.draws[i])


cdef Stream seeded(const uint64_t[::1] seed, object poll):
    cdef Stream stream
    cdef int lane
    if seed.shape[0] != SEED_WORDS:
        raise ValueError(f"the seed must have {SEED_WORDS} words")
    for lane in range(LANES):
        stream.a[lane] = seed[3 * lane]
        stream.b[lane] = seed[3 * lane + 1]
        stream.c[lane] = seed[3 * lane + 2]
    stream.counter = 0
    stream.unchecked = 0
    stream.poll = <void*>poll
    return stream


cdef int heed_caller(Stream* stream, double work) except -1 nogil:
    """A worker thread hears of Ctrl-C only by asking."""
    if heed_interrupt(&stream.unchecked, work):
        with gil:
            (<object>stream.poll)()
    return 0


cdef inline double exponential(Walk* walk) except -1 nogil:
    if walk.used == BATCH:
        refill(walk.stream)
        heed_caller(walk.stream, 5 * BATCH)
        walk.used = 0
    walk.used += 1
    return walk.stream.draws[walk.used - 1]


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


def exponentials(const uint64_t[::1] seed, Py_ssize_t batches):
    """The first draws that a seed gives, for checking the generator."""
    cdef Stream stream = seeded(seed, None)
    draws = []
    for _ in range(batches):
        refill(&stream)
        draws += stream.draws
    return draws


def simulate(
    const Stretch[::1] stretches, const int64_t[::1] row_starts, int64_t check_every,
    int64_t latency, const uint64_t[::1] seed, object poll, const double[::1] chances,
    int64_t[::1] counts, int64_t[::1] trials,
):
    """Jump from detection to detection."""
    if not chances.shape[0] == counts.shape[0] == trials.shape[0]:
        raise ValueError("the arrays differ in length")
    cdef Stream stream = seeded(seed, poll)
    cdef Walk walk = Walk(
        &stretches[0], &row_starts[0], row_starts.shape[0] - 1, check_every, &stream, BATCH
    )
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
    int64_t latency, const uint64_t[::1] seed, object poll, const uint8_t[:, ::1] frames,
    Py_ssize_t first_pixel, int64_t[::1] counts, int64_t[::1] trials,
):
    """Follow the `frames` from `first_pixel` on. `trials` may come out beyond the last frame."""
    cdef Py_ssize_t m, pixel, size = counts.shape[0]
    if trials.shape[0] != size or not 0 <= first_pixel <= frames.shape[1] - size:
        raise ValueError("the pixels do not fit the frames")
    cdef Stream stream = seeded(seed, poll)
    cdef Walk walk = Walk(
        &stretches[0], &row_starts[0], row_starts.shape[0] - 1, check_every, &stream, BATCH
    )
    cdef const uint8_t* frame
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
            heed_caller(&stream, size)
