# The posterior of the signal p ~ Beta(alpha, beta), after k detections in m trials, when a
# background also gives detections with probability b.
#
# This is not a Beta distribution, but integration by parts gives its mean from the mean u after
# k - 1 detections in the same m trials:
#     mean = (alpha + t) / (alpha + t + beta + m - k),   t = k (1 - b) u / (b + (1 - b) u).
# This recurrence in k is stable. E[log p] is the derivative of the log evidence with respect to
# alpha, so it follows from the derivative of the mean.

cdef struct Recurrence:
    double alpha
    double beta
    double background
    double trials
    double counts
    double mean
    double complement  # 1 - mean, computed separately so that it is accurate for means near 1
    double slope  # the derivative of the mean with respect to alpha
    double log_offset  # E[log p] minus its value at k = 0


cdef inline Recurrence start_recurrence(
    double alpha, double beta, double background, double trials
) noexcept nogil:
    """Start from the posterior after no detection in `trials`."""
    cdef double total = alpha + beta + trials, complement = (beta + trials) / total
    return Recurrence(
        alpha, beta, background, trials, 0, alpha / total, complement, complement / total, 0
    )


cdef inline double detection_chance(const Recurrence* node) noexcept nogil:
    return node.background + (1 - node.background) * node.mean


cdef inline void add_count(Recurrence* node) noexcept nogil:
    """Move to one more detection in the same number of trials."""
    node.counts += 1
    cdef double inverse_chance = 1 / detection_chance(node)
    cdef double ratio = (1 - node.background) * inverse_chance
    cdef double hits = node.alpha + node.counts * ratio * node.mean
    cdef double hits_slope = 1 + node.counts * ratio * node.background * inverse_chance * node.slope
    cdef double misses = node.beta + (node.trials - node.counts)
    cdef double inverse_total = 1 / (hits + misses)
    node.log_offset += ratio * node.slope + hits_slope * inverse_total
    node.mean = hits * inverse_total
    node.complement = misses * inverse_total
    node.slope = hits_slope * inverse_total * node.complement
