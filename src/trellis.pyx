"""The forward sweep of the trellis: where does a rule stop?

It follows the fraction of the C(m, k) paths to each node that the rule has not stopped, which does
not depend on p. Only rows `low` to `high` of a column are held: the fraction is 0 below them, and
the same as at `high` above. For most rules that leaves a narrow band along the boundary.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from interrupt cimport heed_interrupt
from node_list cimport NodeList, append, as_bytes, next_difference
from simd cimport vectorised

cdef double NEGLIGIBLE = 1e-200  # a node's probability is at most its fraction


cdef vectorised advance(
    double* restrict new, const double* restrict old, int low, int size, int trials
) noexcept nogil:
    """Of the paths to (k, m), the share k / m ends in a detection. Pointers are to row `low`."""
    cdef int i
    cdef double row = low, inverse = 1.0 / trials
    for i in range(size):
        new[i] = old[i] + (row + i) * inverse * (old[i - 1] - old[i])


cdef vectorised multiply(
    double* restrict out, const double* restrict left, const double* restrict right, int size
) noexcept nogil:
    cdef int i
    for i in range(size):
        out[i] = left[i] * right[i]


cdef int report(
    NodeList* stops, double* fraction, double* spare, int low, int high, int trials, int latency
) except -1 nogil:
    """List a run of stopped rows, as it stands after the trials of the latency."""
    cdef int k, m
    for m in range(trials + 1, trials + latency + 1):
        high += 1
        fraction[low - 1] = fraction[high] = 0
        advance(spare + low, fraction + low, low, high - low + 1, m)
        fraction, spare = spare, fraction
    for k in range(low, high + 1):
        if fraction[k] > NEGLIGIBLE:
            append(stops, k, trials + latency, fraction[k])
    return 0


def stopping_nodes(
    const int64_t[::1] counts, const int64_t[::1] trials, const double[::1] probability,
    int last_row, int check_every, int latency, int top_row, Py_ssize_t max_nodes, double max_work,
):
    """(int64, int64, double) records of counts, trials and fraction, by trials and then counts.

    The change points come sorted by trials. Paths that rise above `top_row` are not followed.
    Returns None once either limit is passed.
    """
    cdef Py_ssize_t changes = counts.shape[0], change = 0
    if not 0 < changes == trials.shape[0] == probability.shape[0]:
        raise ValueError("the columns of the table differ in length")
    cdef int depth = trials[changes - 1]
    cdef Py_ssize_t stride = max(min(depth, top_row) + latency, last_row) + 4
    cdef double* memory = <double*>calloc(5 * stride, sizeof(double))
    if memory == NULL:
        raise MemoryError
    cdef double* arrived = memory + 1
    cdef double* going = arrived + stride
    cdef double* go_on = arrived + 2 * stride
    cdef double* stopped = arrived + 3 * stride
    cdef double* spare = arrived + 4 * stride
    cdef NodeList stops = NodeList(NULL, 0, 0)
    cdef int k, m, start, end, low = 0, high = 0
    cdef int level_from = 0  # every row from this one up has the same continuation probability
    cdef double effort, work = 0, unchecked = 0
    arrived[0] = 1
    try:
        with nogil:
            for m in range(depth + 1):
                effort = 20 + high - low
                if m % check_every:
                    arrived, going = going, arrived
                else:
                    while change < changes and trials[change] <= m:
                        go_on[counts[change]] = probability[change]
                        level_from = max(level_from, min(counts[change] + 1, last_row))
                        change += 1
                    while level_from and go_on[level_from - 1] == go_on[last_row]:
                        level_from -= 1
                        effort += 1
                    if arrived[high] > 0:  # spell out the rows that are about to be told apart
                        end = min(m, top_row, m if go_on[last_row] < 1 else level_from)
                        while high < end:
                            arrived[high + 1] = arrived[high]
                            high += 1
                    for k in range(last_row + 1, high + 1):
                        go_on[k] = go_on[last_row]
                    multiply(going + low, arrived + low, go_on + low, high - low + 1)
                    k = next_difference(arrived, going, low, high + 1)
                    while k <= high:  # rows that the latency can merge make one run
                        start = end = k
                        while k <= min(high, end + latency + 1):
                            stopped[k] = arrived[k] - going[k]
                            if stopped[k] > 0:
                                end = k
                            k += 1
                        report(&stops, stopped, spare, start, end, m, latency)
                        effort += (latency + 1.0) * (end - start + latency)
                        k = next_difference(arrived, going, k, high + 1)
                if going[high] == 0 or go_on[last_row] == 1:
                    end = max(low, level_from) if going[high] else low
                    while high > end and going[high - 1] == going[high]:
                        high -= 1
                while low < high and going[low] < NEGLIGIBLE:
                    low += 1
                work += effort
                if work > max_work or stops.size > max_nodes:
                    with gil:
                        return None
                if low == high and going[low] == 0:
                    break
                heed_interrupt(&unchecked, effort)
                going[low - 1] = 0
                going[high + 1] = going[high]
                high = min(high + 1, top_row)
                advance(arrived + low, going + low, low, high - low + 1, m + 1)
        return as_bytes(&stops)
    finally:
        free(memory)
        free(stops.nodes)
