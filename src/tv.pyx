"""Iterations for anisotropic total variation on a flat array of up to three dimensions.

Edge i of an axis joins pixels i and i + stride. Each edge has a dual variable, called its flow,
whose size is at most the edge's bound. An edge that would leave the array has a bound of zero.

An iteration has two half-steps. The primal one updates the pixels from the divergence of the flows.
The dual one updates the flows from the differences of the extrapolated image x_bar. Under a blur,
the first also applies the blur's adjoint, and the second applies the blur and updates the dual
variables of the counts.

The array is cut into slabs, thick enough that a half-step reads only neighbouring slabs. Several
iterations then pass through the array together, each a slab or two behind the one before, so that a
slab is read from memory only once for all of them. This is known as wavefront tiling.
"""

from cython cimport floating
from data_terms cimport (
    DataDual, DataTerm, apply_prox, clip, read_data_dual, read_data_term, update_data_dual,
)
from fields cimport BLOCK, Field, align_scratch, get_address, get_block, read_field
from row_filter cimport RowFilter, count_scratch, filter_rows, read_row_filter, round_to_runs
from simd cimport vectorised

FIELD_BLOCK = BLOCK

cdef struct Axis:
    Py_ssize_t stride
    char* flow
    char* flow_bar  # under FISTA, the flow plus momentum; otherwise the flow itself
    Field step, bound

cdef struct Problem:
    Py_ssize_t size, slab, slabs  # pixels in the image, pixels in a slab, and the number of slabs
    int dimensions
    Axis axes[3]
    char* image  # under FISTA, the data; otherwise the current image
    char* x_bar  # the image from whose differences the flows are updated
    char* data   # the data of a least-squares term whose weights are 1 / step, or NULL
    Field step
    double weight
    bint fista, blurred
    DataTerm term  # the data term of the pixels themselves; under a blur it is linear
    RowFilter blur, adjoint
    DataDual counts

cdef struct Coefficients:  # for one iteration; see `make_schedule` in solvers/grid.py
    double primal, dual, relaxation, momentum, data


# The flows out of and into a run of pixels, along each axis. A row function makes its own copy,
# without which clang reloads the pointers for every pixel and does not vectorise the loop.
cdef struct Edges:
    int dimensions
    const char* leaving[3]
    const char* entering[3]


cdef inline Edges get_edges(
    const Problem* problem, Py_ssize_t start, Py_ssize_t itemsize,
) noexcept nogil:
    cdef Edges edges
    cdef int index
    edges.dimensions = problem.dimensions
    for index in range(problem.dimensions):
        edges.leaving[index] = problem.axes[index].flow_bar + start * itemsize
        edges.entering[index] = edges.leaving[index] - problem.axes[index].stride * itemsize
    return edges


cdef inline floating sum_outflow(const Edges* edges, Py_ssize_t i, floating _like) noexcept nogil:
    cdef floating net = (<floating*>edges.leaving[0])[i] - (<floating*>edges.entering[0])[i]
    if edges.dimensions > 1:
        net += (<floating*>edges.leaving[1])[i] - (<floating*>edges.entering[1])[i]
    if edges.dimensions > 2:
        net += (<floating*>edges.leaving[2])[i] - (<floating*>edges.entering[2])[i]
    return net


cdef vectorised add_divergence(
    floating* restrict out, const floating* restrict base, const floating* restrict steps,
    floating scale, const Edges* given, Py_ssize_t n,
) noexcept nogil:
    """out = base + scale * steps * (divergence of the flows)."""
    cdef Edges edges = given[0]
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = base[i] + scale * steps[i] * sum_outflow(&edges, i, scale)


cdef vectorised step_least_squares(
    floating* restrict image, floating* restrict x_bar, const floating* restrict data,
    const floating* restrict steps, floating weight, floating to_x_bar, floating to_image,
    const Edges* given, Py_ssize_t n,
) noexcept nogil:
    """Take the primal step for least squares, towards data + weight * steps * divergence."""
    cdef Edges edges = given[0]
    cdef floating change
    cdef Py_ssize_t i
    for i in range(n):
        change = data[i] + weight * steps[i] * sum_outflow(&edges, i, weight) - image[i]
        x_bar[i] = image[i] + to_x_bar * change
        image[i] += to_image * change


cdef vectorised extrapolate_image(
    floating* restrict image, floating* restrict x_bar, const floating* restrict new,
    floating relaxation, Py_ssize_t n,
) noexcept nogil:
    cdef floating change
    cdef Py_ssize_t i
    for i in range(n):
        change = new[i] - image[i]
        x_bar[i] = new[i] + change
        image[i] = new[i] + (relaxation - <floating>1) * change


cdef vectorised step_flows_fista(
    floating* restrict flow, floating* restrict flow_bar, const floating* restrict x_bar,
    Py_ssize_t stride, const floating* restrict steps, const floating* restrict bound,
    floating momentum, Py_ssize_t n,
) noexcept nogil:
    cdef floating new
    cdef Py_ssize_t i
    for i in range(n):
        new = clip(flow_bar[i] + steps[i] * (x_bar[i + stride] - x_bar[i]), -bound[i], bound[i])
        flow_bar[i] = new + momentum * (new - flow[i])
        flow[i] = new


cdef vectorised step_flows_relaxed(
    floating* restrict flow, const floating* restrict x_bar, Py_ssize_t stride,
    const floating* restrict steps, const floating* restrict bound, floating scale,
    floating relaxation, Py_ssize_t n,
) noexcept nogil:
    cdef floating new
    cdef Py_ssize_t i
    for i in range(n):
        new = clip(flow[i] + scale * steps[i] * (x_bar[i + stride] - x_bar[i]), -bound[i], bound[i])
        flow[i] = new + (relaxation - <floating>1) * (new - flow[i])


cdef inline void filter_slab(
    const Problem* problem, const RowFilter* plan, const floating* source, Py_ssize_t start,
    Py_ssize_t stop, floating* out,
) noexcept nogil:
    """Filter pixels [start, stop) into `out`. The filter's scratch space follows that slab."""
    filter_rows(plan, out, source, start // plan.width, stop // plan.width,
                out + round_to_runs(problem.slab))


cdef inline void update_pixels(
    const Problem* problem, const Coefficients* now, Py_ssize_t slab, floating* scratch,
) noexcept nogil:
    cdef Py_ssize_t start = slab * problem.slab, stop = min(start + problem.slab, problem.size), n
    cdef floating* image = <floating*>problem.image
    cdef floating* x_bar = <floating*>problem.x_bar
    cdef floating* steps
    cdef floating scale = now.primal, outflow_scale = now.primal * problem.weight
    cdef floating relaxation = now.relaxation, weight = problem.weight
    cdef floating fraction = now.primal / (1 + now.primal)
    cdef floating to_x_bar = 2 * fraction, to_image = fraction * relaxation
    cdef Edges edges
    cdef DataTerm term = problem.term
    cdef floating* gradient = scratch + <Py_ssize_t>BLOCK
    if problem.blurred:
        filter_slab(problem, &problem.adjoint, <floating*>problem.counts.dual, start, stop,
                    gradient)
        term.counts = Field(<char*>(gradient - start), problem.size)
    while start < stop:
        n = min(<Py_ssize_t>BLOCK, stop - start)
        steps = get_block(problem.step, start, scratch)
        edges = get_edges(problem, start, sizeof(floating))
        if problem.fista:
            add_divergence(x_bar + start, image + start, steps, outflow_scale, &edges, n)
        elif problem.data != NULL:
            step_least_squares(image + start, x_bar + start, <floating*>problem.data + start, steps,
                               weight, to_x_bar, to_image, &edges, n)
        else:
            add_divergence(scratch, image + start, steps, outflow_scale, &edges, n)
            apply_prox(&term, start, n, scratch, image + start, steps, scale)
            extrapolate_image(image + start, x_bar + start, scratch, relaxation, n)
        start += n


cdef inline void update_duals(
    const Problem* problem, const Coefficients* now, Py_ssize_t slab, floating* scratch,
) noexcept nogil:
    cdef Py_ssize_t start, stop, n
    cdef floating* x_bar = <floating*>problem.x_bar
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
            steps = get_block(axis.step, start, x_bar)
            bound = get_block(axis.bound, start, x_bar)
            if problem.fista:
                step_flows_fista(<floating*>axis.flow + start, <floating*>axis.flow_bar + start,
                                 x_bar + start, axis.stride, steps, bound, momentum, n)
            else:
                step_flows_relaxed(<floating*>axis.flow + start, x_bar + start, axis.stride,
                                   steps, bound, scale, relaxation, n)
            start += n
    cdef floating* predicted = scratch + <Py_ssize_t>BLOCK
    if problem.blurred:
        start, stop = slab * problem.slab, min((slab + 1) * problem.slab, problem.size)
        filter_slab(problem, &problem.blur, x_bar, start, stop, predicted)
        update_data_dual(&problem.counts, predicted, start, stop, now.data, now.relaxation)


cdef void run_wavefront(
    const Problem* problem, const Coefficients* schedule, Py_ssize_t done, Py_ssize_t until,
    Py_ssize_t first, Py_ssize_t last, floating* scratch,
) noexcept nogil:
    """Run iterations [done, until) on slabs [first, last), as far as they need no slab outside.

    The pixels' update reads the previous slab, and the flows' update reads the next. Under a blur
    each reads both. So half-step number `half` depends on `before` earlier and `after` later slabs
    of the starting state. It is left undone on that many slabs where two threads' strips meet.
    The undone updates form a wedge around that point, which a call with first == last completes.
    """
    cdef Py_ssize_t lag = 1 + problem.blurred, front, half, before, after, begin, end, slab
    cdef bint wedge = first == last
    for front in range(first if wedge else first + lag * done, last + (1 + wedge) * lag * until):
        for half in range(2 * done, 2 * until):
            before, after = (half, half) if problem.blurred else (half // 2, (half + 1) // 2)
            if wedge:
                begin, end = first - after, first + before
            else:
                begin = first + before if first > 0 else 0
                end = last - after if last < problem.slabs else last
            slab = front - after
            if not begin <= slab < end:
                continue
            if half % 2:
                update_duals(problem, &schedule[half // 2], slab, scratch)
            else:
                update_pixels(problem, &schedule[half // 2], slab, scratch)


cdef class Sweep:
    """Iterations that update the given arrays in place.

    Given `data`, they are primal-dual steps for least squares. Given a `term`, they are primal-dual
    steps for that data term. Given neither, they are FISTA's steps for denoising `image`.

    Each of `axes` is (stride, flow, extrapolated flow, step, bound). A flow array starts with at
    least a stride of zeros, which stand for the edges that enter the first pixels. `blur` is None,
    or the tables of a convolution, those of its adjoint, and the counts' `DataDual`.
    """

    cdef Problem problem
    cdef Py_ssize_t itemsize, space
    cdef object arrays
    cdef readonly Py_ssize_t size, slabs
    cdef readonly Py_ssize_t lag  # how many slabs an iteration is behind the one before
    cdef readonly Py_ssize_t iteration_bytes  # the cache needed by each iteration in a wavefront

    def __init__(self, image, x_bar, step, axes, double weight, data, term, blur):
        cdef Py_ssize_t size = image.size, itemsize = image.itemsize, lead
        cdef Problem* problem = &self.problem
        if not 1 <= len(axes) <= 3 or not all([0 < axis[0] <= axes[0][0] for axis in axes]):
            raise ValueError("expected one to three axes, with the longest stride first")
        self.arrays, self.itemsize = (image, x_bar, step, tuple(axes), data, term, blur), itemsize
        problem.size, problem.dimensions = size, len(axes)
        problem.image = get_address(image, size, itemsize)
        problem.x_bar = get_address(x_bar, size, itemsize)
        problem.step = read_field(step, size, itemsize)
        problem.weight, problem.fista = weight, data is None and term is None
        if data is not None:
            problem.data = get_address(data, size, itemsize)
        if term is not None:
            problem.term = read_data_term(term, size, itemsize)
        for index, (stride, flow, flow_bar, edge_step, bound) in enumerate(axes):
            lead = (flow.size - size) * itemsize
            problem.axes[index] = Axis(
                stride, get_address(flow, size + stride, itemsize) + lead,
                get_address(flow_bar, flow.size, itemsize) + lead,
                read_field(edge_step, size, itemsize), read_field(bound, size, itemsize))
        problem.slab = max((problem.axes[0].stride + 15) // 16 * 16, <Py_ssize_t>BLOCK)
        self.space, arrays = BLOCK, 2 + 2 * len(axes)
        if blur is not None:
            self.add_blur(blur[0], blur[1], blur[2])
            arrays += 5
        problem.slabs = (size + problem.slab - 1) // problem.slab
        self.size, self.slabs, self.lag = size, problem.slabs, 1 + problem.blurred
        self.iteration_bytes = arrays * self.lag * problem.slab * itemsize

    cdef add_blur(self, forward, adjoint, counts):
        cdef Problem* problem = &self.problem
        if not forward.rows * forward.width == adjoint.rows * adjoint.width == problem.size:
            raise ValueError("the blur does not fit the image")
        problem.blurred, problem.counts = True, read_data_dual(counts, problem.size, self.itemsize)
        problem.blur = read_row_filter(forward, self.itemsize)
        problem.adjoint = read_row_filter(adjoint, self.itemsize)
        rows = (max(problem.axes[0].stride, <Py_ssize_t>BLOCK) - 1) // problem.blur.width + 1
        problem.slab = max(rows, forward.margin) * problem.blur.width
        self.space += round_to_runs(problem.slab) + count_scratch(&problem.blur)

    def run(self, const double[:, ::1] schedule, Py_ssize_t depth, Py_ssize_t first,
            Py_ssize_t last):
        """Run one iteration per row of `schedule`, `depth` at a time, on slabs [first, last)."""
        cdef Py_ssize_t done = 0, count = schedule.shape[0], until
        cdef const Coefficients* rows = <const Coefficients*>&schedule[0, 0]
        if schedule.shape[1] != 5 or depth < 1 or not 0 <= first <= last <= self.slabs:
            raise ValueError("expected five coefficients an iteration, and slabs in the array")
        if first == last and not self.lag * count <= first <= self.slabs - self.lag * count:
            raise ValueError("the wedge does not fit in the array")
        space = bytearray(self.space * self.itemsize + 64)
        cdef char* scratch = align_scratch(space)
        with nogil:
            while done < count:
                until = min(done + depth, count)
                if self.itemsize == 4:
                    run_wavefront(&self.problem, rows, done, until, first, last, <float*>scratch)
                else:
                    run_wavefront(&self.problem, rows, done, until, first, last, <double*>scratch)
                done = until
