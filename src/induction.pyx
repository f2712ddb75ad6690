"""Backward induction on the trellis, to find the nodes at which a rule should continue.

A node is a count k after m trials. A column holds the nodes of one m, and a row those of one k. The
`gain` of a trial is the expected fall in the posterior risk. The `price` is the Lagrange multiplier
of the budget: the gain that a unit of cost must bring. From the last column to the first, this
computes the `advantage` of continuing over stopping,

    G = gain - price * cost + E[max(G, 0) at the next node].

`chance` is the probability of a detection in the next trial. `estimate` is the posterior mean of
the quantity whose error is the risk: p, or log p under the log loss.
"""

from libc.math cimport sqrt
from libc.stdlib cimport calloc, free

from interrupt cimport check_interrupt
from node_list cimport NodeList, append_node, as_bytes, find_difference
from signal_mean cimport Recurrence, add_count, start_recurrence
from simd cimport vectorised

cdef enum:
    SPARE_ROWS = 64  # extra posterior means, because each step back gives one row fewer


cdef vectorised step_back_conjugate(
    double* restrict advantage, int size, double alpha, double inverse_total, double gain_scale,
    double price, double detection_price,
) noexcept nogil:
    """Go one column back for a Beta posterior, whose gain is gain_scale * chance * (1 - chance)."""
    cdef int k
    cdef double chance
    for k in range(size):
        chance = (alpha + k) * inverse_total
        advantage[k] += chance * (
            gain_scale * (1 - chance) - detection_price + (advantage[k + 1] - advantage[k])
        ) - price


cdef vectorised step_back_posterior(
    double* restrict mean, double* restrict estimate, double* restrict chance,
    double* restrict gain, int size, double background,
) noexcept nogil:
    """Go one column back: a posterior mean is the expectation of its value after one more trial."""
    cdef int k
    cdef double rise, jump
    for k in range(size):
        rise = mean[k + 1] - mean[k]
        mean[k] = (mean[k] + background * rise) / (1 - (1 - background) * rise)
        chance[k] = background + (1 - background) * mean[k]
        jump = estimate[k + 1] - estimate[k]
        estimate[k] += chance[k] * jump
        gain[k] = chance[k] * (1 - chance[k]) * jump * jump


cdef vectorised take_expectation(
    double* restrict values, const double* restrict chance, int size
) noexcept nogil:
    """Replace the values of the next column by their expectation in this one."""
    cdef int k
    for k in range(size):
        values[k] += chance[k] * (values[k + 1] - values[k])


cdef vectorised add_net_gain(
    double* restrict advantage, const double* restrict gain, const double* restrict chance,
    int size, double price, double detection_price,
) noexcept nogil:
    cdef int k
    for k in range(size):
        advantage[k] += gain[k] - price - detection_price * chance[k]


cdef vectorised decide_column(
    double* restrict advantage, double* restrict decision, int size, double look_ahead
) noexcept nogil:
    """Continue (1) where G >= 0, and replace G by max(G, 0) times `look_ahead`, which is 0 or 1."""
    cdef int k
    for k in range(size):
        decision[k] = 1.0 if advantage[k] >= 0 else 0.0
        advantage[k] = look_ahead * max(advantage[k], 0.0)


cdef void fill_posterior(
    double* mean, double* estimate, int size, Recurrence node, bint log_loss
) noexcept nogil:
    cdef int k
    for k in range(size):
        if k:
            add_count(&node)
        mean[k] = node.mean
        estimate[k] = node.log_offset if log_loss else node.mean


def sweep(
    *, double alpha, double beta, double background, bint log_loss, double price,
    double detection_cost, bint look_ahead, int first, int last, int check_every, int latency,
    int rows, double taper,
):
    """List the nodes at which the decision in a row changes, for the rule with this price.

    The result holds unsorted records of (counts, trials, probability of continuing), with the types
    (int64, int64, double). The rule may stop from trial `first` and must stop at `last`, both
    multiples of `check_every`. Column m is solved up to row `rows` + `taper` / (alpha + beta + m).
    Without `look_ahead`, a decision considers only the trials up to the next decision.
    """
    cdef int last_row = <int>min(<double>last, rows + sqrt(taper))
    cdef Py_ssize_t stride = (last_row + latency + SPARE_ROWS + 10) // 8 * 8
    cdef bint conjugate = background == 0 and not log_loss
    cdef int delays = 0 if conjugate else latency + 1
    cdef double* memory = <double*>calloc((6 + delays) * stride + 8, sizeof(double))
    if memory == NULL:
        raise MemoryError
    cdef double* advantage = <double*>((<size_t>memory + 63) // 64 * 64)  # starts on a cache line
    cdef double* decision = advantage + stride
    cdef double* later_decision = advantage + 2 * stride
    cdef double* mean = advantage + 3 * stride
    cdef double* estimate = advantage + 4 * stride
    cdef double* chance = advantage + 5 * stride
    # A decision to continue adds the trial that comes `latency` later. So the expected gains of the
    # next latency + 1 trials are kept, in a ring buffer of columns.
    cdef double* gains = advantage + 6 * stride
    cdef NodeList changes = NodeList(NULL, 0, 0)
    cdef int k, m, slot, size, width, valid_rows = 0
    cdef double total, ceiling, unchecked = 0, detection_price = price * detection_cost
    try:
        with nogil:
            for m in range(last - 1 + (0 if conjugate else latency), first - 1, -1):
                total = alpha + beta + m
                ceiling = min(rows + taper / (alpha + beta + max(m - latency, 0)), last_row)
                size = min(m, <int>ceiling) + 1
                check_interrupt(&unchecked, 50 + (size + delays) * (1.0 + delays))
                if conjugate:
                    step_back_conjugate(
                        advantage, size, alpha, 1 / total,
                        total / ((total + 1) * (total + latency) * (total + latency + 1)),
                        price, detection_price,
                    )
                else:
                    width = min(m + 1, size + latency)
                    if valid_rows <= width:
                        valid_rows = min(m + 2, width + SPARE_ROWS)
                        fill_posterior(
                            mean, estimate, valid_rows,
                            start_recurrence(alpha, beta, background, m + 1), log_loss,
                        )
                    valid_rows -= 1
                    step_back_posterior(
                        mean, estimate, chance, gains + m % delays * stride, valid_rows, background
                    )
                    for slot in range(m + 1, m + delays):
                        take_expectation(gains + slot % delays * stride, chance, width)
                    if m >= last:
                        continue
                    take_expectation(advantage, chance, size)
                    add_net_gain(
                        advantage, gains + (m + latency) % delays * stride, chance, size,
                        price, detection_price,
                    )
                if m % check_every:
                    continue
                decide_column(advantage, decision, size, look_ahead)
                k = find_difference(decision, later_decision, 0, size)
                while k < size:
                    append_node(&changes, k, m + check_every, later_decision[k])
                    later_decision[k] = decision[k]
                    k = find_difference(decision, later_decision, k + 1, size)
            for k in range(last_row + 1):
                append_node(&changes, k, first, later_decision[k])
                if first:
                    append_node(&changes, k, 0, 1)
        return as_bytes(&changes)
    finally:
        free(memory)
        free(changes.nodes)
