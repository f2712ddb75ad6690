"""Probabilities of trellis nodes, and the posterior of the signal at each.

A log binomial probability is computed as its maximum over the chance of a detection, minus half the
deviance. Sums of log-gamma values would lose nine digits at a few hundred thousand trials.

References
----------
Loader (2000), "Fast and accurate computation of binomial probabilities", unpublished report.
"""

from libc.math cimport INFINITY, M_PI, exp, fabs, lgamma, log, log1p
from libc.stdint cimport int64_t

from interrupt cimport check_interrupt
from signal_mean cimport Recurrence, add_count, detection_chance, start_recurrence

cdef double NEGLIGIBLE_LOG = 80  # half a deviance above this gives a probability below 1e-34


cdef inline double stirling_remainder(double n) noexcept nogil:
    """log n! - n log n + n."""
    if n < 16:
        return lgamma(n + 1) - n * log(n) + n if n > 0 else 0
    cdef double x = 1 / (n * n)
    return 0.5 * log(2 * M_PI * n) + (
        1 / 12. - x * (1 / 360. - x * (1 / 1260. - x * (1 / 1680. - x / 1188.)))
    ) / n


cdef inline double log_peak(double hits, double misses) noexcept nogil:
    """The log binomial probability at its maximum, where the chance is hits / (hits + misses)."""
    return stirling_remainder(hits + misses) - stirling_remainder(hits) - stirling_remainder(misses)


cdef inline double kl_term(double seen, double expected) noexcept nogil:
    """seen log(seen / expected) - seen + expected, without cancellation where the two are close."""
    cdef double excess = seen - expected
    if seen == 0:
        return expected
    if expected == 0:
        return INFINITY
    if fabs(excess) < 0.5 * expected:
        return seen * log1p(excess / expected) - excess
    return seen * log(seen / expected) - excess


cdef inline double half_deviance(
    double hits, double misses, double chance, double complement
) noexcept nogil:
    """How far the log binomial probability lies below its peak."""
    cdef double trials = hits + misses
    return kl_term(hits, trials * chance) + kl_term(misses, trials * complement)


cdef inline double log_beta_binomial(
    double hits, double misses, double alpha, double beta, double log_prior_peak
) noexcept nogil:
    """The log evidence, from likelihood * prior / posterior density at the posterior mean."""
    cdef double a = alpha + hits, b = beta + misses, chance = a / (a + b), complement = b / (a + b)
    return (
        log_peak(hits, misses) - half_deviance(hits, misses, chance, complement)
        + log_prior_peak - half_deviance(alpha, beta, chance, complement)
        - log_peak(a, b) - log(a * complement)
    )


def fill_log_evidence(
    const int64_t[::1] counts, const int64_t[::1] trials, double alpha, double beta,
    double[::1] out,
):
    """Fill `out` with the log beta-binomial probability of each of the `counts`."""
    if not counts.shape[0] == trials.shape[0] == out.shape[0]:
        raise ValueError("the arrays differ in length")
    cdef Py_ssize_t i
    cdef double unchecked = 0, prior_peak = log_peak(alpha, beta) - log(1 / alpha + 1 / beta)
    with nogil:
        for i in range(counts.shape[0]):
            out[i] = log_beta_binomial(counts[i], trials[i] - counts[i], alpha, beta, prior_peak)
            check_interrupt(&unchecked, 100)


def fill_with_background(
    const int64_t[::1] counts, const int64_t[::1] trials, const double[::1] background,
    double alpha, double beta, double[:, ::1] out,
):
    """Fill the four rows of `out` with the posterior under a background; see signal_mean.pxd.

    They get the mean, the variance, E[log p] and the log evidence. The last two are relative to
    their values at k = 0. The recurrence continues from the previous node if that has the same
    trials and background and no more counts, so sorted nodes are fastest.
    """
    cdef Py_ssize_t i, size = counts.shape[0]
    if not (size == trials.shape[0] == background.shape[0] == out.shape[1] and out.shape[0] == 4):
        raise ValueError("the arrays differ in shape")
    cdef Recurrence node = start_recurrence(alpha, beta, -1, 0), after_miss = node
    cdef double odds, evidence = 0, unchecked = 0
    with nogil:
        for i in range(size):
            if (
                node.trials != trials[i] or node.background != background[i]
                or node.counts > counts[i]
            ):
                node = start_recurrence(alpha, beta, background[i], trials[i])
                after_miss = start_recurrence(alpha, beta, background[i], trials[i] + 1)
                evidence = 0
            while node.counts < counts[i]:
                odds = detection_chance(&node) * (node.trials - node.counts)
                add_count(&node)
                add_count(&after_miss)
                evidence += log(odds / (node.counts * (1 - node.background) * node.complement))
                check_interrupt(&unchecked, 20)
            out[0, i] = node.mean
            # A miss multiplies the posterior by 1 - p, which gives E[p (1 - p)].
            out[1, i] = node.complement * max(node.mean - after_miss.mean, 0.0)
            out[2, i] = node.log_offset
            out[3, i] = evidence


def sum_over_nodes(
    const int64_t[::1] counts, const int64_t[::1] trials, const double[::1] fraction,
    const double[::1] values, const double[::1] chances, const double[::1] weights,
    const double[::1] centres, double[::1] mixed, double[:, ::1] moments,
):
    """Sum the probability of each stopping node at each chance of a detection, over either index.

    That probability is the binomial one times the `fraction` of paths that stop at the node.
    `mixed` gets, for each node, the sum over the chances with their `weights`. `moments` gains, for
    each chance, the sums over the nodes of probability * (value - centre)^n, for n = 0, 1 and 2.
    """
    cdef Py_ssize_t i, j, nodes = counts.shape[0], points = chances.shape[0]
    if not (
        nodes == trials.shape[0] == fraction.shape[0] == values.shape[0] == mixed.shape[0]
        and points == weights.shape[0] == centres.shape[0] == moments.shape[0]
        and moments.shape[1] == 3
    ):
        raise ValueError("the arrays differ in shape")
    cdef double hits, misses, peak, expected, probability, offset, unchecked = 0
    with nogil:
        for i in range(nodes):
            hits, misses = counts[i], trials[i] - counts[i]
            peak = log_peak(hits, misses)
            mixed[i] = 0
            for j in range(points):
                expected = trials[i] * chances[j]
                if (hits - expected) * (hits - expected) > 2 * NEGLIGIBLE_LOG * max(hits, expected):
                    continue  # a lower bound on the deviance shows that the node is negligible
                probability = fraction[i] * exp(
                    peak - half_deviance(hits, misses, chances[j], 1 - chances[j])
                )
                offset = values[i] - centres[j]
                mixed[i] += weights[j] * probability
                moments[j, 0] += probability
                moments[j, 1] += probability * offset
                moments[j, 2] += probability * offset * offset
            check_interrupt(&unchecked, 50 + 10 * points)
