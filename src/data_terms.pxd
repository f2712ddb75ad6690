# Proximal steps of the data terms. In each pixel the data term phi is the negative log-likelihood
# of the signal z. Its proximal point is the z that minimises phi(z) + (z - target)^2 / (2 step).
#
# The binomial term has two logarithms. One is kept exact, and the other is replaced by its Taylor
# expansion to second order about the previous z. That needs only one square root, and has the same
# fixed points as the exact step.

from cython cimport floating
from fields cimport BLOCK, Field, get_address, get_block, read_field
from libc.math cimport sqrt, sqrtf
from simd cimport vectorised

cdef enum:
    LINEAR = 0    # phi = counts z, where `counts` holds the slope
    GAUSSIAN = 1  # phi = exposure z^2 / 2 - counts z
    POISSON = 2   # phi = exposure z - counts log(z + offset)
    BINOMIAL = 3  # phi = -counts log(z + offset) - exposure log(1 - z); exposure holds the misses

cdef struct DataTerm:
    int kind
    Field counts, exposure, offset
    double upper  # the signal z lies in [0, upper]

cdef struct DataDual:  # the dual variables of a term whose signal is an operator times the image
    DataTerm term
    char* dual      # the term's gradient at `fitted`
    char* fitted    # the signal at the latest proximal point
    char* variance  # of each signal's estimate; the dual's step is 1 / (scale * variance)


cdef inline DataTerm read_data_term(object term, Py_ssize_t size, Py_ssize_t itemsize) except *:
    return DataTerm(
        term.kind, read_field(term.counts, size, itemsize),
        read_field(term.exposure, size, itemsize), read_field(term.offset, size, itemsize),
        term.upper)


cdef inline DataDual read_data_dual(object state, Py_ssize_t size, Py_ssize_t itemsize) except *:
    cdef DataDual data
    data.term = read_data_term(state.term, size, itemsize)
    data.dual = get_address(state.dual, size, itemsize)
    data.fitted = get_address(state.fitted, size, itemsize)
    data.variance = get_address(state.variance, size, itemsize)
    return data


cdef inline floating clip(floating value, floating lower, floating upper) noexcept nogil:
    return min(max(value, lower), upper)


cdef inline floating solve_quadratic(floating a, floating b, floating c) noexcept nogil:
    """Find the root w >= 0 of a w^2 = b w + c, by whichever formula has no cancellation."""
    cdef floating half = 0.5, four = 4, tiny = 1e-37, larger
    if floating is float:
        larger = half * (abs(b) + sqrtf(b * b + four * a * c))
    else:
        larger = half * (abs(b) + sqrt(b * b + four * a * c))
    return (larger if b > 0 else c) / (a if b > 0 else max(larger, tiny))


cdef inline floating step_binomial(
    floating target, floating step, floating previous, floating hits, floating misses,
    floating offset,
) noexcept nogil:
    # phi is singular at z = -offset and at z = 1. The unknown is the distance from the nearer of
    # these two, and that one's logarithm is kept exact.
    cdef floating one = 1, above = previous + offset, below = one - previous
    cdef floating low_target = target + offset, high_target = one - target
    cdef floating far = max(above, below), square = far * far
    cdef floating far_weight = step * (misses if above < below else hits)
    cdef floating distance = solve_quadratic(
        square + far_weight,
        (low_target if above < below else high_target) * square - far_weight * abs(above - below),
        step * (hits if above < below else misses) * square)
    return distance - offset if above < below else one - distance


cdef inline vectorised apply_prox(
    const DataTerm* term, Py_ssize_t start, Py_ssize_t n, floating* restrict z,
    const floating* restrict previous, const floating* restrict steps, floating scale,
) noexcept nogil:
    """Replace the targets `z` by their proximal points, for steps of `scale * steps`."""
    cdef const floating* restrict counts = get_block(term.counts, start, z)
    cdef const floating* restrict exposure = get_block(term.exposure, start, z)
    cdef const floating* restrict offset = get_block(term.offset, start, z)
    cdef floating lower = 0, upper = term.upper, one = 1, step, root
    cdef Py_ssize_t i
    if term.kind == LINEAR:
        for i in range(n):
            z[i] = clip(z[i] - scale * steps[i] * counts[i], lower, upper)
    elif term.kind == GAUSSIAN:
        for i in range(n):
            step = scale * steps[i]
            z[i] = clip((z[i] + step * counts[i]) / (one + step * exposure[i]), lower, upper)
    elif term.kind == POISSON:
        for i in range(n):
            step = scale * steps[i]
            root = solve_quadratic(one, z[i] + offset[i] - step * exposure[i], step * counts[i])
            z[i] = clip(root - offset[i], lower, upper)
    else:
        for i in range(n):
            z[i] = clip(step_binomial(z[i], scale * steps[i], clip(previous[i], lower, upper),
                                      counts[i], exposure[i], offset[i]), lower, upper)


cdef inline vectorised update_block(
    const DataTerm* term, Py_ssize_t start, Py_ssize_t n, floating* restrict dual,
    floating* restrict fitted, const floating* restrict predicted,
    const floating* restrict steps, floating scale, floating relaxation,
) noexcept nogil:
    # By Moreau's identity, the proximal step of phi's convex conjugate follows from that of phi.
    cdef floating new[BLOCK]
    cdef Py_ssize_t i
    for i in range(n):
        new[i] = predicted[i] + scale * steps[i] * dual[i]
    apply_prox(term, start, n, &new[0], fitted, steps, scale)
    for i in range(n):
        fitted[i] = new[i]
        dual[i] += relaxation * (predicted[i] - new[i]) / (scale * steps[i])


cdef inline void update_data_dual(
    const DataDual* data, const floating* predicted, Py_ssize_t start, Py_ssize_t stop,
    double scale, double relaxation,
) noexcept nogil:
    """Update the duals of counts [start, stop). `predicted` points to the signal at `start`."""
    while start < stop:
        update_block(&data.term, start, min(<Py_ssize_t>BLOCK, stop - start),
                     <floating*>data.dual + start, <floating*>data.fitted + start, predicted,
                     <floating*>data.variance + start, <floating>scale, <floating>relaxation)
        start += BLOCK
        predicted += BLOCK
