"""The learned prior's image pyramid: the data at six resolutions, and the network's inputs.

These are kernels for a stream (see stage.pxd, which also names the planes of a `context`). The
planes of `data` are the exposure e, the counts k and any further sums. The formulas are those of
`pyramid` in training/network.py. Level 0 is the finest, and each level halves the resolution.
"""

import numpy as np

from elementary cimport asinh32, f32, log32
from libc.math cimport sqrtf
from libc.string cimport memcpy
from simd cimport vectorised
from stage cimport (
    COARSE_RATE, COARSER_RATE, LOCAL_EXPOSURE, RATE, Stage, get_nearest_row, get_row,
    get_row_or_zeros, repeat_ends, wrap_kernel,
)

cdef enum:
    FEATURES = 8
    EDGE = 16  # four poolings lose nothing from a pixel that is EDGE - 1 or more from every edge
    RUN = 256  # pixels whose features are computed, and then interleaved, at a time

cdef double PADDING = 1e-12
LEAST_EXPOSURE = PADDING  # every pixel must have at least this, so that no mean is 0/0


cdef void load_data(const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* _) noexcept nogil:
    """Copy arrays[0], of shape (rows, planes, columns), padded with almost unexposed pixels."""
    cdef const float* source = <float*>stage.arrays[0]
    cdef Py_ssize_t y, plane, x, columns
    cdef float* out
    cdef float missing
    for y in range(first, last):
        columns = stage.image_width if y < stage.image_height else 0
        for plane in range(stage.planes):
            out, missing = get_row(stage, y) + plane * stage.plane_size, 0 if plane else PADDING
            for x in range(columns):
                out[x] = source[(y * stage.planes + plane) * columns + x]
            for x in range(columns, stage.width):
                out[x] = missing


cdef vectorised pool_row(
    float* restrict out, float* restrict line, const float* restrict a, const float* restrict b,
    const float* restrict c, const float* restrict d, Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t x
    for x in range(2 * width):
        line[x] = (a[x] + d[x]) * f32(0.25) + (b[x] + c[x]) * f32(0.75)
    (line - 1)[0] = line[2 * width] = 0
    for x in range(width):
        out[x] = (
            (line[2 * x - 1] + line[2 * x + 2]) * f32(0.25)
            + (line[2 * x] + line[2 * x + 1]) * f32(0.75)
        )


cdef void pool_data(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scratch
) noexcept nogil:
    """Halve the input's size, with weights (1, 3, 3, 1)/4 along each axis."""
    cdef const Stage* finer = stage.inputs[0]
    cdef const float* rows[4]
    cdef Py_ssize_t y, i, plane, at
    for y in range(first, last):
        for i in range(4):
            rows[i] = get_row_or_zeros(finer, 2 * y - 1 + i)
        for plane in range(stage.planes):
            at = plane * finer.plane_size
            pool_row(get_row(stage, y) + plane * stage.plane_size, scratch + 16,
                     rows[0] + at, rows[1] + at, rows[2] + at, rows[3] + at, stage.width)


cdef vectorised enlarge_row(
    float* restrict out, const Stage* coarser, Py_ssize_t plane, Py_ssize_t y,
    float* restrict scratch,
) noexcept nogil:
    """Compute row y of a plane at twice its resolution, by bilinear interpolation."""
    cdef Py_ssize_t x, width = coarser.width, at = plane * coarser.plane_size
    cdef const float* near = get_row(coarser, y // 2) + at
    cdef const float* far = get_nearest_row(coarser, y // 2 + (1 if y % 2 else -1)) + at
    cdef float* line = scratch + 16
    for x in range(width):
        line[x] = near[x] * f32(0.75) + far[x] * f32(0.25)
    repeat_ends(line, width)
    for x in range(width):
        out[2 * x] = line[x] * f32(0.75) + line[x - 1] * f32(0.25)
        out[2 * x + 1] = line[x] * f32(0.75) + line[x + 1] * f32(0.25)


cdef void enlarge_rate(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scratch
) noexcept nogil:
    """Double the input's size, and repeat its ends into the margins."""
    cdef Py_ssize_t y, plane
    cdef float* out
    for y in range(first, last):
        for plane in range(stage.planes):
            out = get_row(stage, y) + plane * stage.plane_size
            enlarge_row(out, stage.inputs[0], plane, y, scratch)
            repeat_ends(out, stage.width)


cdef vectorised estimate_rate(
    float* restrict rate, const float* restrict e, const float* restrict k,
    const float* restrict coarse_rate, Py_ssize_t width,
) noexcept nogil:
    """Compute the posterior mean of the rate, under an exponential prior of mean `coarse_rate`."""
    cdef Py_ssize_t x
    for x in range(width):
        rate[x] = (k[x] + f32(1)) / (e[x] + f32(1) / coarse_rate[x])


cdef void compute_context(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scratch
) noexcept nogil:
    """Compute the planes of a level's context, which stage.pxd lists.

    The inputs are this level's data and, if there is a coarser level, its data and its context.
    arrays[0] holds the whole image's mean exposure and mean count, as doubles.
    """
    cdef const Stage* data = stage.inputs[0]
    cdef double mean_exposure = (<double*>stage.arrays[0])[0]
    cdef float mean_rate = ((<double*>stage.arrays[0])[1] + 1e-5) / mean_exposure
    cdef float least = 1e-6 * mean_exposure
    cdef Py_ssize_t y, x, size = stage.plane_size, width = stage.width
    cdef float* out
    for y in range(first, last):
        out = get_row(stage, y)
        if stage.inputs[1] == NULL:
            for x in range(width):
                out[COARSE_RATE * size + x] = mean_rate
        else:
            enlarge_row(out + COARSE_RATE * size, stage.inputs[2], RATE, y, scratch)
            enlarge_row(out + COARSER_RATE * size, stage.inputs[2], COARSE_RATE, y, scratch)
            enlarge_row(out + LOCAL_EXPOSURE * size, stage.inputs[1], 0, y, scratch)
            for x in range(width):
                out[LOCAL_EXPOSURE * size + x] = out[LOCAL_EXPOSURE * size + x] * f32(0.25) + least
        estimate_rate(out + RATE * size, get_row(data, y), get_row(data, y) + size,
                      out + COARSE_RATE * size, width)


cdef vectorised compute_feature_run(
    float* restrict out, const float* restrict data, const float* restrict context,
    Py_ssize_t size, Py_ssize_t count,
) noexcept nogil:
    cdef float planar[FEATURES][RUN]
    cdef float e, k, coarse_rate, expected, residual
    cdef Py_ssize_t x, i
    for x in range(count):
        e, k, coarse_rate = data[x], data[size + x], context[COARSE_RATE * size + x]
        expected = e * coarse_rate
        residual = f32(2) * (sqrtf(k + f32(0.25)) - sqrtf(expected + f32(0.25)))
        planar[0][x] = f32(3) * asinh32(residual * f32(1 / 12.))
        planar[1][x] = asinh32(residual) * f32(0.5)
        planar[2][x] = asinh32((k - expected) / (expected + f32(1)))
        planar[3][x] = log32(context[RATE * size + x] / coarse_rate)
        planar[4][x] = log32(coarse_rate / context[COARSER_RATE * size + x])
        planar[5][x] = log32(expected + f32(0.01)) * f32(0.25)
        planar[6][x] = log32(k + f32(1)) * f32(0.25)
        planar[7][x] = log32((e / context[LOCAL_EXPOSURE * size + x] + f32(0.05)) * f32(1 / 1.05))
    for x in range(count):
        for i in range(FEATURES):
            out[FEATURES * x + i] = planar[i][x]


cdef void compute_features(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* _
) noexcept nogil:
    """Compute the network's eight dimensionless inputs, from a level's data and context."""
    cdef const Stage* data = stage.inputs[0]
    cdef Py_ssize_t y, run, x
    for y in range(first, last):
        for run in range((stage.width + RUN - 1) // RUN):
            x = run * RUN
            compute_feature_run(get_row(stage, y) + FEATURES * x, get_row(data, y) + x,
                                get_row(stage.inputs[1], y) + x, data.plane_size,
                                min(RUN, stage.width - x))


cdef void store_coarse_rate(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* _
) noexcept nogil:
    """Copy the plane COARSE_RATE of a context into arrays[0]."""
    cdef const Stage* source = stage.inputs[0]
    cdef Py_ssize_t y, width = stage.image_width
    for y in range(first, min(last, stage.image_height)):
        memcpy(<float*>stage.arrays[0] + y * width,
               get_row(source, y) + COARSE_RATE * source.plane_size, width * sizeof(float))


cdef inline Py_ssize_t measure_to_edge(Py_ssize_t i, Py_ssize_t size) noexcept nogil:
    return min(i, size - 1 - i, EDGE - 1)


def compute_means(const float[:, :, ::1] data, Py_ssize_t height, Py_ssize_t width):
    """Compute the mean of each plane, padded to this size, before and after four poolings.

    The result has the shape (2, planes).
    """
    cdef double[:, :, ::1] columns = np.zeros((2, data.shape[1], data.shape[2]))
    cdef Py_ssize_t y, plane, x
    cdef double fraction
    with nogil:
        for y in range(data.shape[0]):
            fraction = RETAINED[measure_to_edge(y, height)]
            for plane in range(data.shape[1]):
                for x in range(data.shape[2]):
                    columns[0, plane, x] += data[y, plane, x]
                    columns[1, plane, x] += data[y, plane, x] * fraction
        for plane in range(data.shape[1]):
            for x in range(data.shape[2]):
                columns[1, plane, x] *= RETAINED[measure_to_edge(x, width)] * 4**4
    columns[0, 0, 0] += PADDING * (height * width - data.shape[0] * data.shape[2])
    return np.sum(columns, axis=2) / (height * width)


# Pooling loses part of each pixel near an edge. The fraction that is left after four poolings, as a
# function of the distance from the edge, is the adjoint of those poolings applied to ones.
fractions = np.ones(2)
for _ in range(4):
    fractions = np.convolve(np.repeat(fractions, 2), [0.25, 0.5, 0.25], "same")
cdef double RETAINED[EDGE]
RETAINED[:] = fractions[:EDGE].tolist()

LOAD = wrap_kernel(load_data)
POOL = wrap_kernel(pool_data)
ENLARGE = wrap_kernel(enlarge_rate)
CONTEXT = wrap_kernel(compute_context)
INPUTS = wrap_kernel(compute_features)
STORE_COARSE_RATE = wrap_kernel(store_coarse_rate)
