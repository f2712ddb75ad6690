# Convolution, one output row at a time so that the data stay in the cache.
#
# The PSF is a sum of terms, each separable into a filter across rows and a filter along them. For
# each term, a weighted sum of source rows is formed, called the line. The line, padded with zeros,
# is then convolved with the term's taps. A reflecting boundary adds some extra products near the
# two ends. model/row_filter.py makes the tables, and ensures that their offsets lie in the source.

from cython cimport floating
from fields cimport get_address
from libc.string cimport memcpy, memset
from simd cimport vectorised

cdef enum:
    RUN = 64  # how many outputs are summed together, in registers, over all the taps

cdef struct RowFilter:
    Py_ssize_t rows, width, terms, length, lead, extra_count
    const Py_ssize_t* starts   # term t of row r sums the entries from starts[r * terms + t] on
    const Py_ssize_t* offsets  # for each entry, where its row starts in the source
    const char* weights        # for each entry, the weight of that row
    const char* taps           # (terms, length); tap j reads the line at i + j - lead
    const Py_ssize_t* shifts   # 0, 1, ..., length - 1
    const Py_ssize_t* extras   # (i, j, position): output i gains tap j times the line at position


cdef inline const Py_ssize_t* get_indices(const Py_ssize_t[::1] values) noexcept:
    return &values[0] if values.shape[0] else NULL


cdef inline RowFilter read_row_filter(object tables, Py_ssize_t itemsize) except *:
    terms, length = tables.taps.size // tables.shifts.size, tables.shifts.size
    if tables.starts.size != tables.rows * terms + 1 or not 0 <= tables.lead < length:
        raise ValueError("expected a start for each row and term, and a lead within the taps")
    return RowFilter(
        tables.rows, tables.width, terms, length, tables.lead, tables.extras.size // 3,
        get_indices(tables.starts), get_indices(tables.offsets),
        get_address(tables.weights, tables.offsets.size, itemsize),
        get_address(tables.taps, terms * length, itemsize), get_indices(tables.shifts),
        get_indices(tables.extras))


cdef inline Py_ssize_t round_to_runs(Py_ssize_t size) noexcept nogil:
    return (size + RUN - 1) // RUN * RUN


cdef inline Py_ssize_t count_scratch(const RowFilter* plan) noexcept nogil:
    """Count the values of scratch space that `filter_rows` needs. They must start as zeros."""
    return 2 * (round_to_runs(plan.length) + round_to_runs(plan.width))


cdef inline vectorised sum_shifted(
    floating* restrict out, const floating* restrict source, Py_ssize_t size,
    const Py_ssize_t* offsets, const floating* weights, Py_ssize_t taps, bint add,
) noexcept nogil:
    """Set out[i] to the sum over j of weights[j] * source[i + offsets[j]], or `add` that to it.

    To `add`, the size must be a multiple of RUN.
    """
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
        # If the first or last loop were a plain fill or copy, gcc would keep the sums in memory.
        for i in range(RUN):
            sums[i] = weights[0] * source[start + offsets[0] + i]
        for tap in range(1, taps):
            shifted = source + start + offsets[tap]
            for i in range(RUN):
                sums[i] += weights[tap] * shifted[i]
        for i in range(RUN):
            out[start + i] = sums[i] + (out[start + i] if add else zero)


cdef inline void filter_rows(
    const RowFilter* plan, floating* out, const floating* source, Py_ssize_t first,
    Py_ssize_t last, floating* space,
) noexcept nogil:
    """Write rows [first, last) of the filtered `source`, the first of them at `out`."""
    cdef Py_ssize_t width = plan.width, padded = round_to_runs(width), row, term, begin, end, k
    cdef floating* line = space + round_to_runs(plan.length)  # with zeros before and after it
    cdef floating* total
    cdef const floating* taps
    cdef const Py_ssize_t* extra
    cdef bint begun
    for row in range(first, last):
        begun = False
        # Whole runs are written, so a row of any other width is first summed in the scratch space.
        total = out if width == padded else line + padded + round_to_runs(plan.length)
        for term in range(plan.terms):
            begin = plan.starts[row * plan.terms + term]
            end = plan.starts[row * plan.terms + term + 1]
            if begin == end:
                continue
            taps = <const floating*>plan.taps + term * plan.length
            sum_shifted(line, source, width, plan.offsets + begin,
                        <const floating*>plan.weights + begin, end - begin, False)
            sum_shifted(total, line - plan.lead, padded, plan.shifts, taps, plan.length, begun)
            begun = True
            for k in range(plan.extra_count):
                extra = plan.extras + 3 * k
                total[extra[0]] += taps[extra[1]] * line[extra[2]]
        if not begun:
            memset(out, 0, width * sizeof(floating))
        elif width != padded:
            memcpy(out, total, width * sizeof(floating))
        out += width
