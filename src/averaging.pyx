"""The learned prior's averaging: weighted means of the counts, from coarse levels to fine ones.

These are kernels for a stream (see stage.pxd), with the formulas of `averaged` in
training/network.py. k is the counts and e the exposure. A `rate` has one plane for the counts and
one for each further sum, and all are averaged with the same weights.

The network gives 48 planes of `weights`. Planes 0-8 (`near`) are for the 3×3 nearby counts, 9-17
(`wide`) for 3×3 pixels of the coarser level's result, and 18-44 for three smoothing passes. Plane
47 is a factor of the variance. Weights range from exp(−25) to exp(25), so they are normalised
before they multiply the data, to prevent overflow.
"""

from elementary cimport f32
from libc.math cimport sqrtf
from libc.string cimport memcpy
from simd cimport vectorised
from stage cimport (
    COARSE_RATE, LOCAL_EXPOSURE, Stage, get_nearest_row, get_row, get_row_or_zeros, repeat_ends,
    wrap_kernel,
)

cdef enum:
    WIDE_SPACING = 3  # pixels between the taps in the coarser level's result
    VARIANCE = 47


cdef void compute_top_rate(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* _
) noexcept nogil:
    """Compute (k + 10⁻⁴·mean k)/(e + 10⁻⁴·mean e) at the coarsest level.

    arrays[0] holds the means of the data's planes, taken at the next finer level.
    """
    cdef const double* means = <double*>stage.arrays[0]
    cdef const float* data
    cdef float* out
    cdef Py_ssize_t y, plane, x, size = stage.plane_size
    for y in range(first, last):
        data, out = get_row(stage.inputs[0], y), get_row(stage, y)
        for plane in range(stage.planes):
            for x in range(stage.width):
                out[plane * size + x] = (
                    (data[(plane + 1) * size + x] + 1e-4 * means[plane + 1])
                    / (data[x] + 1e-4 * means[0])
                )


cdef vectorised sum_taps(
    float* restrict out, const float* base, const float* weights, const float* scales,
    const float* upper, const float* middle, const float* lower, Py_ssize_t spacing,
    Py_ssize_t size, Py_ssize_t width,
) noexcept nogil:
    """Compute base + Σ scale·weight·pixel over 3×3 taps. The weights' planes are `size` apart."""
    cdef Py_ssize_t x, i, at
    cdef float total
    for x in range(width):
        total = base[x]
        for i in range(3):
            at = x + (i - 1) * spacing
            total += (
                weights[i * size + x] * scales[x] * upper[at]
                + weights[(3 + i) * size + x] * scales[x] * middle[at]
                + weights[(6 + i) * size + x] * scales[x] * lower[at]
            )
        out[x] = total


cdef inline void apply_weights(
    float* out, const float* base, const float* weights, const float* scales, const Stage* source,
    Py_ssize_t plane, Py_ssize_t y, Py_ssize_t spacing, bint repeated,
) noexcept nogil:
    """Apply 3×3 weights around row y of a plane. Beyond its edges it is `repeated`, or else 0."""
    cdef Py_ssize_t at = plane * source.plane_size
    cdef const float* upper = get_row_or_zeros(source, y - spacing)
    cdef const float* lower = get_row_or_zeros(source, y + spacing)
    if repeated:
        upper, lower = get_nearest_row(source, y - spacing), get_nearest_row(source, y + spacing)
    sum_taps(out, base, weights, scales, upper + at, get_row(source, y) + at, lower + at, spacing,
             source.plane_size, source.width)


cdef vectorised invert_totals(
    float* restrict scales, const float* weights, Py_ssize_t size, Py_ssize_t width
) noexcept nogil:
    """Compute the reciprocal of the sum of nine weights."""
    cdef Py_ssize_t x, i
    cdef float total
    for x in range(width):
        total = weights[x]
        for i in range(1, 9):
            total += weights[i * size + x]
        scales[x] = f32(1) / total


cdef vectorised normalise_scales(
    float* restrict near_scales, float* restrict wide_scales, const float* totals,
    const float* local_exposure, Py_ssize_t width,
) noexcept nogil:
    """Set the scales to 1/D and local_exposure/D, where D = Σ near·e + local_exposure·Σ wide.

    On entry `wide_scales` holds 1/Σ wide, and `totals` holds D/Σ wide.
    """
    cdef Py_ssize_t x
    for x in range(width):
        near_scales[x] = wide_scales[x] / totals[x]
        wide_scales[x] = near_scales[x] * local_exposure[x]


cdef void average_counts(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scratch
) noexcept nogil:
    """Compute (Σ near·k + local_exposure·Σ wide·coarse)/(Σ near·e + local_exposure·Σ wide).

    The inputs are the weights, the data, the coarser level's enlarged rate, and the context.
    """
    cdef const Stage* data = stage.inputs[1]
    cdef Py_ssize_t y, plane, size = stage.plane_size
    cdef float* near_scales = scratch + size
    cdef float* wide_scales = scratch + 2 * size
    cdef const float* near
    cdef const float* local_exposure
    cdef float* out
    for y in range(first, last):
        near = get_row(stage.inputs[0], y)
        local_exposure = get_row(stage.inputs[3], y) + LOCAL_EXPOSURE * size
        invert_totals(wide_scales, near + 9 * size, size, stage.width)
        apply_weights(scratch, local_exposure, near, wide_scales, data, 0, y, 1, False)
        normalise_scales(near_scales, wide_scales, scratch, local_exposure, stage.width)
        for plane in range(stage.planes):
            out = get_row(stage, y) + plane * size
            apply_weights(scratch, stage.zeros, near, near_scales, data, plane + 1, y, 1, False)
            apply_weights(out, scratch, near + 9 * size, wide_scales, stage.inputs[2], plane, y,
                          WIDE_SPACING, True)
            repeat_ends(out, stage.width)


cdef void smooth_rate(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scales
) noexcept nogil:
    """Run smoothing pass 0, 1 or 2, as given by `variant`, whose taps are 4, 2 or 1 pixels apart.

    The inputs are the weights and the rate.
    """
    cdef Py_ssize_t y, plane, size = stage.plane_size, spacing = 4 >> stage.variant
    cdef const float* weights
    cdef float* out
    for y in range(first, last):
        weights = get_row(stage.inputs[0], y) + (18 + 9 * stage.variant) * size
        invert_totals(scales, weights, size, stage.width)
        for plane in range(stage.planes):
            out = get_row(stage, y) + plane * size
            apply_weights(out, stage.zeros, weights, scales, stage.inputs[1], plane, y, spacing,
                          True)
            repeat_ends(out, stage.width)


cdef vectorised compute_error(
    float* restrict out, const float* factor, const float* rate, const float* coarse_rate,
    const float* local_exposure, Py_ssize_t width,
) noexcept nogil:
    """Compute the standard error, s·√(factor/(1 + s·local_exposure)). Its square could overflow."""
    cdef Py_ssize_t x
    cdef float s
    for x in range(width):
        s = rate[x] + f32(0.05) * coarse_rate[x]
        out[x] = s * sqrtf(factor[x] / (f32(1) + s * local_exposure[x]))


cdef void store_results(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* _
) noexcept nogil:
    """Write the results into arrays[0], of shape (rows, planes, columns).

    Its first plane gets the standard error of the first rate, and the others get the rates. The
    inputs are the finest level's weights, rate and context.
    """
    cdef const Stage* rate = stage.inputs[1]
    cdef Py_ssize_t y, plane, size = rate.plane_size, width = stage.image_width
    cdef const float* context
    cdef float* out
    for y in range(first, min(last, stage.image_height)):
        out = <float*>stage.arrays[0] + y * (1 + rate.planes) * width
        context = get_row(stage.inputs[2], y)
        compute_error(out, get_row(stage.inputs[0], y) + VARIANCE * size, get_row(rate, y),
                      context + COARSE_RATE * size, context + LOCAL_EXPOSURE * size, width)
        for plane in range(rate.planes):
            memcpy(out + (1 + plane) * width, get_row(rate, y) + plane * size,
                   width * sizeof(float))


TOP_RATE = wrap_kernel(compute_top_rate)
AVERAGE = wrap_kernel(average_counts)
SMOOTH = wrap_kernel(smooth_rate)
STORE = wrap_kernel(store_results)
