"""A forward pass through the trellis, to find the nodes at which a rule stops.

Of the C(m, k) sequences of trials that lead to k counts in m trials, it computes the fraction that
the rule has not stopped. This does not depend on p. Only rows `low` to `high` of a column are
stored: the fraction is 0 below them, and above them it is the same as at `high`. For most rules
that leaves a narrow band along the stopping boundary.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from interrupt cimport check_interrupt
from node_list cimport NodeList, append_node, as_bytes, find_difference
from simd cimport vectorised

cdef double NEGLIGIBLE = 1e-200  # a node's probability is at most its fraction


cdef vectorised advance_column(
    double* restrict new, const double* restrict old, int low, int size, int trials
) noexcept nogil:
    """Compute the fractions one trial later. Both pointers are to row `low`.

    Of the paths to (k, m), a fraction k / m end in a detection, and so come from row k - 1.
    """
    cdef int i
    cdef double row = low, inverse = 1.0 / trials
    for i in range(size):
        new[i] = old[i] + (row + i) * inverse * (old[i - 1] - old[i])


cdef vectorised multiply_columns(
    double* restrict out, const double* restrict left, const double* restrict right, int size
) noexcept nogil:
    cdef int i
    for i in range(size):
        out[i] = left[i] * right[i]


cdef int list_stops(
    NodeList* stops, double* fraction, double* spare, int low, int high, int trials, int latency
) except -1 nogil:
    """List where the paths that stop in rows `low` to `high` end, `latency` trials later."""
    cdef int k, m
    for m in range(trials + 1, trials + latency + 1):
        high += 1
        fraction[low - 1] = fraction[high] = 0
        advance_column(spare + low, fraction + low, low, high - low + 1, m)
        fraction, spare = spare, fraction
    for k in range(low, high + 1):
        if fraction[k] > NEGLIGIBLE:
            append_node(stops, k, trials + latency, fraction[k])
    return 0


def find_stopping_nodes(
    const int64_t[::1] counts, const int64_t[::1] trials, const double[::1] probability,
    int last_row, int check_every, int latency, int top_row, Py_ssize_t max_nodes, double max_work,
):
    """List records of (counts, trials, fraction), as (int64, int64, double), by trials then counts.

    The first three arguments are the rule's table, sorted by trials. Paths that rise above
    `top_row` are left out. The result is None if `max_nodes` or `max_work` is exceeded.
    """
    cdef Py_ssize_t changes = counts.shape[0], change = 0
    if not 0 < changes == trials.shape[0] == probability.shape[0]:
        raise ValueError("the columns of the table differ in length")
    cdef int depth = trials[changes - 1]
    cdef Py_ssize_t stride = max(min(depth, top_row) + latency, last_row) + 4
    cdef double* memory = <double*>calloc(5 * stride, sizeof(double))
    if memory == NULL:
        raise MemoryError
    cdef double* arrived = memory + 1  # the fraction of paths that reach each node
    cdef double* continued = arrived + stride  # and the fraction that continue from it
    cdef double* decision = arrived + 2 * stride  # each row's probability of continuing
    cdef double* stopped = arrived + 3 * stride
    cdef double* spare = arrived + 4 * stride
    cdef NodeList stops = NodeList(NULL, 0, 0)
    cdef int k, m, start, end, low = 0, high = 0
    cdef int uniform_from = 0  # every row from this one up has the same continuation probability
    cdef double effort, work = 0, unchecked = 0
    arrived[0] = 1
    try:
        with nogil:
            for m in range(depth + 1):
                effort = 20 + high - low
                if m % check_every:
                    arrived, continued = continued, arrived
                else:
                    while change < changes and trials[change] <= m:
                        decision[counts[change]] = probability[change]
                        uniform_from = max(uniform_from, min(counts[change] + 1, last_row))
                        change += 1
                    while uniform_from and decision[uniform_from - 1] == decision[last_row]:
                        uniform_from -= 1
                        effort += 1
                    if arrived[high] > 0:  # store the rows above `high` that may now differ
                        end = min(m, top_row, m if decision[last_row] < 1 else uniform_from)
                        while high < end:
                            arrived[high + 1] = arrived[high]
                            high += 1
                    for k in range(last_row + 1, high + 1):
                        decision[k] = decision[last_row]
                    multiply_columns(continued + low, arrived + low, decision + low, high - low + 1)
                    k = find_difference(arrived, continued, low, high + 1)
                    while k <= high:  # group the rows whose paths can meet during the latency
                        start = end = k
                        while k <= min(high, end + latency + 1):
                            stopped[k] = arrived[k] - continued[k]
                            if stopped[k] > 0:
                                end = k
                            k += 1
                        list_stops(&stops, stopped, spare, start, end, m, latency)
                        effort += (latency + 1.0) * (end - start + latency)
                        k = find_difference(arrived, continued, k, high + 1)
                if continued[high] == 0 or decision[last_row] == 1:
                    end = max(low, uniform_from) if continued[high] else low
                    while high > end and continued[high - 1] == continued[high]:
                        high -= 1
                while low < high and continued[low] < NEGLIGIBLE:
                    low += 1
                work += effort
                if work > max_work or stops.size > max_nodes:
                    with gil:
                        return None
                if low == high and continued[low] == 0:
                    break
                check_interrupt(&unchecked, effort)
                continued[low - 1] = 0
                continued[high + 1] = continued[high]
                high = min(high + 1, top_row)
                advance_column(arrived + low, continued + low, low, high - low + 1, m + 1)
        return as_bytes(&stops)
    finally:
        free(memory)
        free(stops.nodes)
