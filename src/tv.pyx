"""Iterations for anisotropic total variation on a flat array of up to three dimensions.

An iteration is two half-steps: pixels from the flows on their edges, then flows from the pixels at
their ends. Edge i of an axis joins pixels i and i + stride; an edge that would leave the array has
a bound of zero. Each half-step looks only one slab ahead or behind, so several iterations can
follow one another through the array while its slabs are still in the cache.
"""

from cython cimport floating
from data_terms cimport DataTerm, clip, data_term, proximal_block
from fields cimport BLOCK, Field, address, block_at, field
from simd cimport vectorised

FIELD_BLOCK = BLOCK

cdef struct Axis:
    Py_ssize_t stride
    char* flow
    char* ahead  # FISTA's extrapolated flow; the flow itself for primal-dual
    Field step, bound

cdef struct Problem:
    Py_ssize_t size, slab
    int dimensions
    Axis axes[3]
    char* image  # FISTA's data, or the primal-dual iterate
    char* probe  # the image whose differences drive the flows
    char* data   # of a least-squares term whose masses are 1 / step, or NULL
    Field step
    double weight
    bint fista
    DataTerm term

cdef struct Coefficients:  # one row of a schedule
    double primal, dual, momentum, relaxation


cdef struct Edges:  # the flows out of and into a run of pixels, along each axis
    int dimensions
    const char* leaving[3]
    const char* entering[3]


cdef inline Edges edges_at(
    const Problem* problem, Py_ssize_t start, Py_ssize_t itemsize,
) noexcept nogil:
    cdef Edges edges
    cdef int index
    edges.dimensions = problem.dimensions
    for index in range(problem.dimensions):
        edges.leaving[index] = problem.axes[index].ahead + start * itemsize
        edges.entering[index] = edges.leaving[index] - problem.axes[index].stride * itemsize
    return edges


cdef inline floating outflow(const Edges* edges, Py_ssize_t i, floating _like) noexcept nogil:
    cdef floating net = (<floating*>edges.leaving[0])[i] - (<floating*>edges.entering[0])[i]
    if edges.dimensions > 1:
        net += (<floating*>edges.leaving[1])[i] - (<floating*>edges.entering[1])[i]
    if edges.dimensions > 2:
        net += (<floating*>edges.leaving[2])[i] - (<floating*>edges.entering[2])[i]
    return net


cdef vectorised descend(
    floating* restrict out, const floating* restrict base, const floating* restrict steps,
    floating scale, Edges edges, Py_ssize_t n,
) noexcept nogil:
    """out = base + scale * steps * (divergence of the flows)."""
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = base[i] + scale * steps[i] * outflow(&edges, i, scale)


cdef vectorised approach(
    floating* restrict image, floating* restrict probe, const floating* restrict data,
    const floating* restrict steps, floating weight, floating to_probe, floating to_image,
    Edges edges, Py_ssize_t n,
) noexcept nogil:
    """The whole primal step for least squares: part of the way to the image that flows imply."""
    cdef floating way
    cdef Py_ssize_t i
    for i in range(n):
        way = data[i] + weight * steps[i] * outflow(&edges, i, weight) - image[i]
        probe[i] = image[i] + to_probe * way
        image[i] += to_image * way


cdef vectorised extrapolate(
    floating* restrict image, floating* restrict probe, const floating* restrict new,
    floating momentum, floating relaxation, Py_ssize_t n,
) noexcept nogil:
    cdef floating change
    cdef Py_ssize_t i
    for i in range(n):
        change = new[i] - image[i]
        probe[i] = new[i] + momentum * change
        image[i] = new[i] + (relaxation - <floating>1) * change


cdef vectorised ascend_fista(
    floating* restrict flow, floating* restrict ahead, const floating* restrict probe,
    Py_ssize_t stride, const floating* restrict steps, const floating* restrict bound,
    floating momentum, Py_ssize_t n,
) noexcept nogil:
    cdef floating new
    cdef Py_ssize_t i
    for i in range(n):
        new = clip(ahead[i] + steps[i] * (probe[i + stride] - probe[i]), -bound[i], bound[i])
        ahead[i] = new + momentum * (new - flow[i])
        flow[i] = new


cdef vectorised ascend_relaxed(
    floating* restrict flow, const floating* restrict probe, Py_ssize_t stride,
    const floating* restrict steps, const floating* restrict bound, floating scale,
    floating relaxation, Py_ssize_t n,
) noexcept nogil:
    cdef floating new
    cdef Py_ssize_t i
    for i in range(n):
        new = clip(flow[i] + scale * steps[i] * (probe[i + stride] - probe[i]), -bound[i], bound[i])
        flow[i] = new + (relaxation - <floating>1) * (new - flow[i])


cdef inline void update_pixels(
    const Problem* problem, const Coefficients* now, Py_ssize_t slab, floating* scratch,
) noexcept nogil:
    cdef Py_ssize_t start = slab * problem.slab, stop = min(start + problem.slab, problem.size), n
    cdef floating* image = <floating*>problem.image
    cdef floating* probe = <floating*>problem.probe
    cdef floating* steps
    cdef floating scale = now.primal, pull = now.primal * problem.weight
    cdef floating momentum = now.momentum, relaxation = now.relaxation, weight = problem.weight
    cdef floating part = now.primal / (1 + now.primal)
    cdef floating to_probe = part * (1 + momentum), to_image = part * relaxation
    cdef Edges edges
    while start < stop:
        n = min(<Py_ssize_t>BLOCK, stop - start)
        steps = block_at(problem.step, start, scratch)
        edges = edges_at(problem, start, sizeof(floating))
        if problem.fista:
            descend(probe + start, image + start, steps, pull, edges, n)
        elif problem.data != NULL:
            approach(image + start, probe + start, <floating*>problem.data + start, steps, weight,
                     to_probe, to_image, edges, n)
        else:
            descend(scratch, image + start, steps, pull, edges, n)
            proximal_block(&problem.term, start, n, scratch, image + start, steps, scale)
            extrapolate(image + start, probe + start, scratch, momentum, relaxation, n)
        start += n


cdef inline void update_flows(
    const Problem* problem, const Coefficients* now, Py_ssize_t slab, floating* _like,
) noexcept nogil:
    cdef Py_ssize_t start, stop, n
    cdef floating* probe = <floating*>problem.probe
    cdef floating scale = now.dual, momentum = now.momentum, relaxation = now.relaxation
    cdef floating* steps
    cdef floating* bound
    cdef const Axis* axis
    cdef int index
    for index in range(problem.dimensions):
        axis = &problem.axes[index]
        start = slab * problem.slab
        stop = min(start + problem.slab, problem.size - axis.stride)
        while start < stop:
            n = min(<Py_ssize_t>BLOCK, stop - start)
            steps = block_at(axis.step, start, probe)
            bound = block_at(axis.bound, start, probe)
            if problem.fista:
                ascend_fista(<floating*>axis.flow + start, <floating*>axis.ahead + start,
                             probe + start, axis.stride, steps, bound, momentum, n)
            else:
                ascend_relaxed(<floating*>axis.flow + start, probe + start, axis.stride,
                               steps, bound, scale, relaxation, n)
            start += n


cdef void wavefront(
    const Problem* problem, const Coefficients* schedule, Py_ssize_t done, Py_ssize_t until,
    Py_ssize_t first, Py_ssize_t last, floating* scratch,
) noexcept nogil:
    """Iterations [done, until) on slabs [first, last), as far as they need no slab outside.

    At an end inside the array, each iteration stops one slab shorter than the one before. The
    wedge that this leaves between two strips is finished by a call with first == last.
    """
    cdef Py_ssize_t slabs = (problem.size + problem.slab - 1) // problem.slab
    cdef bint wedge = first == last
    cdef Py_ssize_t front, t, slab, begin, end
    for front in range(first, last + (2 * until if wedge else until)):
        for t in range(done, until):
            if wedge:
                begin, end = first - t, last + t
            else:
                begin, end = first + t if first > 0 else 0, last - t if last < slabs else slabs
            slab = front - t
            if begin <= slab < end:
                update_pixels(problem, &schedule[t], slab, scratch)
            if begin - wedge < slab < end + (wedge or end == slabs):
                update_flows(problem, &schedule[t], slab - 1, scratch)


cdef class Sweep:
    """Primal-dual steps on least squares about `data` or on a `term`; with neither, FISTA.

    It works in place. Each of `axes` is (stride, flow, ahead, step, bound). A flow array starts
    with `slab` zeros, which stand for the edges that enter the first pixels.
    """

    cdef Problem problem
    cdef Py_ssize_t itemsize
    cdef object arrays

    def __init__(self, image, probe, step, axes, double weight, Py_ssize_t slab, data, term):
        cdef Py_ssize_t size = image.size, itemsize = image.itemsize, lead = slab * itemsize
        cdef Problem* problem = &self.problem
        if not 1 <= len(axes) <= 3 or not all([0 < axis[0] <= slab for axis in axes]):
            raise ValueError("expected one to three axes, with strides no longer than a slab")
        self.arrays, self.itemsize = (image, probe, step, tuple(axes), data, term), itemsize
        problem.size, problem.slab, problem.dimensions = size, slab, len(axes)
        problem.image = address(image, size, itemsize)
        problem.probe = address(probe, size, itemsize)
        problem.step = field(step, size, itemsize)
        problem.weight, problem.fista = weight, data is None and term is None
        if data is not None:
            problem.data = address(data, size, itemsize)
        if term is not None:
            problem.term = data_term(term, size, itemsize)
        for index, (stride, flow, ahead, edge_step, bound) in enumerate(axes):
            problem.axes[index] = Axis(
                stride, address(flow, slab + size, itemsize) + lead,
                address(ahead, slab + size, itemsize) + lead,
                field(edge_step, size, itemsize), field(bound, size, itemsize))

    def run(self, const double[:, ::1] schedule, Py_ssize_t depth, Py_ssize_t first,
            Py_ssize_t last):
        """One iteration for each row of `schedule`, `depth` at a time, on slabs [first, last)."""
        cdef Py_ssize_t done = 0, count = schedule.shape[0], until
        cdef Py_ssize_t slabs = (self.problem.size + self.problem.slab - 1) // self.problem.slab
        cdef double space[BLOCK + 8]
        cdef double* scratch = space + (-<size_t>space % 64) // sizeof(double)
        cdef const Coefficients* rows = <const Coefficients*>&schedule[0, 0]
        if schedule.shape[1] != 4 or depth < 1 or not 0 <= first <= last <= slabs:
            raise ValueError("expected four coefficients an iteration, and slabs in the array")
        if first == last and not count <= first <= slabs - count:
            raise ValueError("the wedge does not fit in the array")
        with nogil:
            while done < count:
                until = min(done + depth, count)
                if self.itemsize == 4:
                    wavefront(&self.problem, rows, done, until, first, last, <float*>scratch)
                else:
                    wavefront(&self.problem, rows, done, until, first, last, scratch)
                done = until
