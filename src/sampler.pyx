"""Running a stopping rule on pixels, simulated or recorded.

Between detections a pixel stays in one row of the trellis. So it is enough to find, after each
detection, the trial at which the rule will stop unless another detection comes first.

A `rule` is (row_starts, trials, probability, boundary, check_every, latency). These are the
attributes of `Table` in stopping/table.py, which explains them.
"""

from libc.math cimport log
from libc.stdint cimport int64_t, uint8_t, uint64_t

from interrupt cimport check_interrupt
from logarithm cimport MOST_LOGS, ONE_BITS, as_double, take_minus_logs
from simd cimport vectorised

cdef enum:
    LANES = 16  # independent generators, which vector instructions advance together
    BATCH = MOST_LOGS  # how many random numbers are drawn, or pixels prepared, at a time

SEED_WORDS = 3 * LANES

cdef extern from *:  # a C literal, so that a loop need not load it again after every store
    const double LONGEST_GAP "1e15"  # more trials than any rule has, and few enough for an int64


cdef struct Generator:  # NumPy's SFC64, with its three words of state for each lane
    uint64_t a[LANES]
    uint64_t b[LANES]
    uint64_t c[LANES]
    uint64_t counter


cdef struct Rule:
    const int64_t* row_starts
    const int64_t* trials
    const double* probability
    const int64_t* boundary
    int64_t last_row, check_every, latency


cdef struct Randomiser:  # what is needed for the decisions at randomised nodes
    Generator* rng
    double draws[BATCH]  # standard exponentials
    Py_ssize_t used  # how many of the draws have been taken
    # The latest probability of continuing, and -1 / log of it. Most rules have only one.
    double probability, scale


cdef Generator seed_generator(const uint64_t[::1] seed):
    cdef Generator rng
    cdef int lane
    if seed.shape[0] != SEED_WORDS:
        raise ValueError(f"the seed must have {SEED_WORDS} words")
    for lane in range(LANES):
        rng.a[lane] = seed[3 * lane]
        rng.b[lane] = seed[3 * lane + 1]
        rng.c[lane] = seed[3 * lane + 2]
    rng.counter = 0
    return rng


cdef vectorised draw_exponentials(Generator* restrict rng, double* restrict out) noexcept nogil:
    """Draw a batch of standard exponentials, as -log u for uniform u in (0, 1]."""
    cdef double uniform[BATCH]
    cdef Py_ssize_t i, lane
    cdef uint64_t bits
    for i in range(BATCH // LANES):
        rng.counter += 1
        for lane in range(LANES):
            bits = rng.a[lane] + rng.b[lane] + rng.counter
            rng.a[lane] = rng.b[lane] ^ rng.b[lane] >> 11
            rng.b[lane] = rng.c[lane] + (rng.c[lane] << 3)
            rng.c[lane] = (rng.c[lane] << 24 | rng.c[lane] >> 40) + bits
            uniform[i * LANES + lane] = 2 - as_double(bits >> 12 | ONE_BITS)
    take_minus_logs(out, uniform, BATCH)


def list_exponentials(const uint64_t[::1] seed, Py_ssize_t batches):
    """List the first draws that a seed gives, so that the generator can be tested."""
    cdef Generator rng = seed_generator(seed)
    cdef double batch[BATCH]
    draws = []
    for _ in range(batches):
        draw_exponentials(&rng, batch)
        draws += batch
    return draws


cdef inline Rule read_rule(tuple rule) except *:
    cdef const int64_t[::1] row_starts = rule[0], trials = rule[1], boundary = rule[3]
    cdef const double[::1] probability = rule[2]
    cdef Py_ssize_t rows = boundary.shape[0]
    if row_starts.shape[0] != rows + 1 or not (
        row_starts[rows] == trials.shape[0] == probability.shape[0]
    ):
        raise ValueError("the columns of the table do not fit its rows")
    return Rule(
        &row_starts[0], &trials[0], &probability[0], &boundary[0], rows - 1, rule[4], rule[5]
    )


cdef inline Randomiser make_randomiser(Generator* rng) noexcept:
    cdef Randomiser randomiser
    randomiser.rng, randomiser.used, randomiser.probability, randomiser.scale = rng, BATCH, 0, 0
    return randomiser


cdef inline double draw_continuations(Randomiser* randomiser, double probability) noexcept nogil:
    """Draw the number of decisions to continue before one to stop, as the result's whole part."""
    if probability != randomiser.probability:
        randomiser.probability, randomiser.scale = probability, -1 / log(probability)
    if randomiser.used == BATCH:
        draw_exponentials(randomiser.rng, randomiser.draws)
        randomiser.used = 0
    randomiser.used += 1
    return randomiser.draws[randomiser.used - 1] * randomiser.scale


cdef inline int64_t find_stop(
    const Rule* rule, Randomiser* randomiser, int64_t counts, int64_t trials
) noexcept nogil:
    """Find the first decision to stop at or after `trials`. Every row ends in a certain stop."""
    cdef int64_t row = min(counts, rule.last_row)
    if trials <= rule.boundary[row]:
        return rule.boundary[row]
    cdef int64_t entry = rule.row_starts[row], last = rule.row_starts[row + 1] - 1
    cdef int64_t stop, period = rule.check_every
    cdef double probability
    while True:
        probability = rule.probability[entry]
        if probability < 1 and (entry == last or trials < rule.trials[entry + 1]):
            stop = rule.trials[entry]
            if trials > stop:
                stop = (trials + period - 1) // period * period
            if entry == last:
                return stop
            if probability > 0:
                stop += period * <int64_t>min(
                    draw_continuations(randomiser, probability), LONGEST_GAP / period)
            if entry + 1 == last:  # the usual case, which then needs no branch on a random number
                return min(stop, rule.trials[last])
            if stop < rule.trials[entry + 1]:
                return stop
        entry += 1


cdef vectorised compute_gap_scales(
    double* restrict out, const double* restrict chances, Py_ssize_t n
) noexcept nogil:
    """Compute -1 / log(1 - chance). The whole part of this times an exponential is geometric."""
    cdef double misses[BATCH]
    cdef double scale
    cdef Py_ssize_t i
    for i in range(n):
        misses[i] = max(1 - chances[i], 1e-300)
    take_minus_logs(out, misses, n)
    for i in range(n):
        # The second term restores the digits of a small chance that 1 - chance has lost.
        scale = 1 / max(out[i] + (chances[i] - (1 - misses[i])), 1e-300)
        out[i] = scale if chances[i] < 1 else 0


def simulate(
    tuple rule, const uint64_t[::1] seed, const double[::1] chances,
    int64_t[::1] counts, int64_t[::1] trials,
):
    """Fill `counts` and `trials`, by drawing the geometric gaps between detections."""
    cdef Py_ssize_t pixel, i, n, size = chances.shape[0], used = BATCH
    if not size == counts.shape[0] == trials.shape[0]:
        raise ValueError("the arrays differ in length")
    cdef Generator rng = seed_generator(seed)
    cdef Randomiser randomiser = make_randomiser(&rng)
    cdef Rule table = read_rule(rule)
    cdef int64_t k, m, stop
    cdef double scale, unchecked = 0
    cdef double scales[BATCH]
    cdef double draws[BATCH]
    with nogil:
        for pixel in range(size):
            if pixel % BATCH == 0:
                n = min(<Py_ssize_t>BATCH, size - pixel)
                compute_gap_scales(scales, &chances[pixel], n)
                for i in range(pixel, pixel + n):
                    trials[i] = find_stop(&table, &randomiser, 0, 0)
            scale, stop = scales[pixel % BATCH], trials[pixel]
            k = m = 0
            while True:
                if used == BATCH:
                    draw_exponentials(&rng, draws)
                    check_interrupt(&unchecked, 5 * BATCH)
                    used = 0
                m += 1 + <int64_t>min(draws[used] * scale, LONGEST_GAP)
                used += 1
                if m > stop + table.latency:
                    break
                k += 1
                if m <= stop:  # a detection during the latency is counted, but changes no decision
                    stop = find_stop(&table, &randomiser, k, m)
            counts[pixel] = k
            trials[pixel] = stop + table.latency


def replay(
    tuple rule, const uint64_t[::1] seed, const uint8_t[:, ::1] frames,
    Py_ssize_t first_pixel, int64_t[::1] counts, int64_t[::1] trials,
):
    """Apply the rule to the `frames` from `first_pixel` on. `trials` may exceed the frames."""
    cdef Py_ssize_t m, pixel, size = counts.shape[0]
    if trials.shape[0] != size or not 0 <= first_pixel <= frames.shape[1] - size:
        raise ValueError("the pixels do not fit the frames")
    cdef Generator rng = seed_generator(seed)
    cdef Randomiser randomiser = make_randomiser(&rng)
    cdef Rule table = read_rule(rule)
    cdef const uint8_t* frame
    cdef int64_t latency = table.latency
    cdef double unchecked = 0
    with nogil:
        for pixel in range(size):
            counts[pixel] = 0
            trials[pixel] = find_stop(&table, &randomiser, 0, 0) + latency
        for m in range(1, frames.shape[0] + 1):
            frame = &frames[m - 1, first_pixel]
            for pixel in range(size):
                if frame[pixel] and m <= trials[pixel]:
                    counts[pixel] += 1
                    if m <= trials[pixel] - latency:
                        trials[pixel] = find_stop(&table, &randomiser, counts[pixel], m) + latency
            check_interrupt(&unchecked, size)
