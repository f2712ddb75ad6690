"""The layers of the learned prior's network, as one kernel for a stream (see stage.pxd).

A pixel's channels lie side by side, and vectors run along them. A 3×3 convolution is Winograd's
F(n×n, 3×3) [1]: with d a patch of (n + 2)² inputs and g a filter, a tile of n² outputs is

    Aᵀ [Σ over input channels of (G g Gᵀ) ⊙ (Bᵀ d B)] A.

That is one product of matrices, (tiles × inputs) @ (inputs × outputs), for each of (n + 2)² pairs
of interpolation points. With n = 4 the points are 0, ±1, ±½ and ∞, which takes a quarter of the
direct sum's multiplications. With n = 6 they are 0, ±1, ±½, ±2 and ∞, which takes a fifth. Rounding
errors stay near 10⁻⁶ of the prior's result. All other layers are matrix products too. Every product
is computed in blocks whose sums fit in the registers [2]. In the code, `side` is n.

This kernel alone is compiled with fused multiply-adds.

References
----------
[1] Lavin and Gray, "Fast algorithms for convolutional neural networks", CVPR 2016,
    doi:10.1109/CVPR.2016.435.
[2] Goto and van de Geijn, "Anatomy of high-performance matrix multiplication", ACM TOMS 2008,
    doi:10.1145/1356052.1356053.
"""

from elementary cimport exp32, f32
from libc.string cimport memcpy, memset
from stage cimport Stage, get_row, get_row_or_zeros, wrap_kernel
from vectors cimport (
    HAS_AVX2, HAS_AVX512, float4, float8, float16, for_avx2, for_avx512, inlined, positive,
    prefetch, registers, vector,
)

# The kinds of stage. "3×3 of x" means a 3×3 convolution of x. A stage's arrays are the weights and
# the bias of each of its convolutions, in the order given here.
cdef enum:
    ENTER  # 3×3 of inputs[0], plus 2×2 with stride 2 of inputs[1] if there is a finer level
    GATED  # relu(3×3) · clamp(1×1, 0, 3) of inputs[0]
    RESIDUAL  # 3×3 of inputs[0], plus inputs[1]
    UP  # transposed 2×2 with stride 2 of inputs[0], plus inputs[1]
    LEAVE  # exp(clamp(1×1, −25, 25)) of inputs[0], with each channel in a plane of its own

VARIANTS = {"enter": ENTER, "gated": GATED, "residual": RESIDUAL, "up": UP, "leave": LEAVE}

cdef enum:
    LINE = 16  # floats in a cache line
    OUTPUTS = 48  # channels of the last layer
    CHUNK = 32  # tiles, or pixels, that are multiplied at a time; the last chunk may have 48 tiles
    # The scratch space holds a matrix (tiles × channels) for each of up to 64 pairs of points, and
    # a spare one. Each is split into strips of 16 channels, so that all offsets are constants. A
    # strip has one unused cache line, so that strips do not all map to the same sets of the cache.
    SLOT = (CHUNK * 3 // 2 + 1) * LINE  # floats from a strip to the same strip of the next matrix
    STRIP = 65 * SLOT  # floats to a matrix's next strip; SCRATCH fits six, and a row of tiles


cdef struct Span:
    const float* start
    const float* stop


# (rows × outputs) = source (rows × inputs) @ weights (inputs × outputs) + bias + addend. The result
# and the source are either both contiguous, or both in strips and without an addend.
cdef struct Product:
    const float* source
    const float* weights
    const float* bias
    const float* addend  # or NULL
    size_t rows, inputs, outputs  # multiples of 2, 8 and 16
    Span upcoming[2]  # memory that is needed next, and is prefetched during the product


cdef inline Span make_span(const float* start, Py_ssize_t size) noexcept nogil:
    return Span(start, start + size)


cdef inline size_t index_strips(size_t tile, size_t channel) noexcept nogil:
    return channel // LINE * STRIP + tile * LINE + channel % LINE


cdef inline inlined multiply_block(
    vector* out, Product* p, size_t top, size_t left, size_t rows, size_t vectors, bint strips
) noexcept nogil:
    """Compute a block of the product. The last three arguments are constants once inlined."""
    cdef size_t lanes = sizeof(vector) // sizeof(float), across = p.outputs // lanes, part, k
    cdef size_t step = LINE if strips else p.inputs
    cdef const vector* weights = <vector*>p.weights + left
    cdef const float* source
    cdef vector sums[8][3]
    cdef size_t i, j, lines = rows * vectors * lanes // 22  # one prefetch in about 12 cycles
    for i in range(rows):
        for j in range(vectors):
            sums[i][j] = (<vector*>p.bias)[left + j]
    for part in range((p.inputs + LINE - 1) // LINE):
        for i in range(2):
            if p.upcoming[i].start < p.upcoming[i].stop:
                for j in range(lines * (2 + i) // 2):
                    prefetch(p.upcoming[i].start + j * LINE)
                p.upcoming[i].start += lines * (2 + i) // 2 * LINE
        source = p.source + top * step + part * (STRIP if strips else LINE)
        for k in range(min(p.inputs, <size_t>LINE)):
            for i in range(rows):
                for j in range(vectors):
                    sums[i][j] += source[i * step + k] * weights[j]
            weights += across
    if not strips and p.addend != NULL:
        for i in range(rows):
            for j in range(vectors):
                sums[i][j] += (<vector*>p.addend)[(top + i) * across + left + j]
    for i in range(rows):
        for j in range(vectors):
            if strips:
                (<vector*>(<float*>out + index_strips(top + i, (left + j) * lanes)))[0] = sums[i][j]
            else:
                out[(top + i) * across + left + j] = sums[i][j]


cdef inline inlined multiply_panel(
    vector* out, Product* p, size_t left, size_t vectors, bint strips
) noexcept nogil:
    cdef size_t top = 0, most = 8 if vector is float16 else 6
    while top + most <= p.rows and (most == 8 or p.rows - top != 8):  # 4 + 4 is faster than 6 + 2
        multiply_block[vector](out, p, top, left, most, vectors, strips)
        top += most
    while top + 4 <= p.rows:
        multiply_block[vector](out, p, top, left, 4, vectors, strips)
        top += 4
    if top < p.rows:
        multiply_block[vector](out, p, top, left, 2, vectors, strips)


cdef inline inlined multiply_panels(vector* out, Product p, bint strips) noexcept nogil:
    """Split the columns into panels of 2 vectors, or of 3 if there are 32 registers.

    The last panels have 2 where panels of 3 would leave a single vector.
    """
    cdef size_t left = 0, across = p.outputs * sizeof(float) // sizeof(vector)
    while left < across:
        if registers(out[0]) == 32 and across - left != 2 and across - left != 4:
            multiply_panel[vector](out, &p, left, 3, strips)
            left += 3
        else:
            multiply_panel[vector](out, &p, left, 2, strips)
            left += 2


cdef inline inlined multiply_either(vector* out, const Product* p, bint strips) noexcept nogil:
    if strips:
        multiply_panels[vector](out, p[0], True)
    else:
        multiply_panels[vector](out, p[0], False)


# These are not inlined, so that all the registers are free for the product.
cdef for_avx512 multiply_avx512(void* out, const Product* p, bint strips) noexcept nogil:
    multiply_either[float16](<float16*>out, p, strips)


cdef for_avx2 multiply_avx2(void* out, const Product* p, bint strips) noexcept nogil:
    multiply_either[float8](<float8*>out, p, strips)


cdef void multiply_baseline(void* out, const Product* p, bint strips) noexcept nogil:
    multiply_either[float4](<float4*>out, p, strips)


cdef inline inlined multiply(vector* out, const Product* p, bint strips) noexcept nogil:
    if vector is float16:
        multiply_avx512(out, p, strips)
    elif vector is float8:
        multiply_avx2(out, p, strips)
    else:
        multiply_baseline(out, p, strips)


cdef inline Product make_product(
    const float* weights, const float* bias, size_t inputs, size_t outputs
) noexcept nogil:
    """Describe a product with no addend and no prefetching. The caller sets its source and rows."""
    cdef Product p
    p.weights, p.bias, p.addend, p.inputs, p.outputs = weights, bias, NULL, inputs, outputs
    p.source, p.rows = NULL, 0
    p.upcoming[0] = p.upcoming[1] = make_span(weights, 0)
    return p


cdef inline inlined apply_b(vector* out, size_t step, const vector* d, size_t side) noexcept nogil:
    """Compute Bᵀ d. A point's row of Bᵀ has the coefficients of Π(x − q) over other finite q."""
    cdef vector even, odd
    if side == 4:
        out[0] = d[4] + f32(0.25) * d[0] - f32(1.25) * d[2]
        even, odd = d[4] - f32(0.25) * d[2], d[3] - f32(0.25) * d[1]
        out[step], out[2 * step] = even + odd, even - odd
        even, odd = d[4] - d[2], d[3] - d[1]
        out[3 * step], out[4 * step] = even + f32(0.5) * odd, even - f32(0.5) * odd
        out[5 * step] = d[5] + f32(0.25) * d[1] - f32(1.25) * d[3]
    else:
        out[0] = d[6] - d[0] + f32(5.25) * (d[2] - d[4])
        even, odd = d[6] + d[2] - f32(4.25) * d[4], d[5] + d[1] - f32(4.25) * d[3]
        out[step], out[2 * step] = even + odd, even - odd
        even, odd = d[6] + f32(4) * d[2] - f32(5) * d[4], d[5] + f32(4) * d[1] - f32(5) * d[3]
        out[3 * step], out[4 * step] = even + f32(0.5) * odd, even - f32(0.5) * odd
        even = d[6] + f32(0.25) * d[2] - f32(1.25) * d[4]
        odd = d[5] + f32(0.25) * d[1] - f32(1.25) * d[3]
        out[5 * step], out[6 * step] = even + f32(2) * odd, even - f32(2) * odd
        out[7 * step] = d[7] - d[1] + f32(5.25) * (d[3] - d[5])


cdef inline inlined apply_a(vector* out, const vector* m, size_t step, size_t side) noexcept nogil:
    """Compute Aᵀ m: out[i] = Σ pointⁱ·m[point]. The point ∞ adds only to the last output."""
    cdef vector pairs[2][3]  # sums and differences over ±1, ±½ and ±2, for even and odd powers
    cdef size_t i
    for i in range(side // 2):
        pairs[0][i] = m[(2 * i + 1) * step] + m[(2 * i + 2) * step]
        pairs[1][i] = m[(2 * i + 1) * step] - m[(2 * i + 2) * step]
    for i in range(side):
        out[i] = pairs[i % 2][0] + f32(1. / (1 << i)) * pairs[i % 2][1]
        if side == 6:
            out[i] += f32(1 << i) * pairs[i % 2][2]
    out[0] += m[0]
    out[side - 1] += m[(side + 1) * step]


cdef struct Run:  # consecutive tiles in one row, starting at pixel (y, x)
    Py_ssize_t y, x, tiles


cdef inline Run locate_run(
    const Stage* stage, Py_ssize_t top, Py_ssize_t tile, Py_ssize_t stop
) noexcept nogil:
    """Locate the run from `tile` to `stop` or its row's end. Tile 0 starts at pixel (top, 0)."""
    cdef Py_ssize_t side = stage.tile, across = (stage.width + side - 1) // side
    cdef Py_ssize_t column = tile % across
    return Run(top + tile // across * side, column * side, min(stop - tile, across - column))


cdef inline inlined transform_inputs(
    vector* strips, const Stage* source, Run run, size_t side
) noexcept nogil:
    """Compute Bᵀ d B for each tile of a run."""
    cdef size_t lanes = sizeof(vector) // sizeof(float), slot = SLOT // lanes, points = side + 2
    cdef size_t depth = source.depth, tile, channel, i, j, at
    cdef const float* rows[8]
    cdef vector line[8]
    cdef vector half[8][8]
    cdef vector* out
    for i in range(points):
        rows[i] = get_row_or_zeros(source, run.y - 1 + <Py_ssize_t>i) + (run.x - 1) * source.depth
    for tile in range(<size_t>run.tiles):
        # A vector that is wider than a pixel also loads the next pixel, but those lanes are unused.
        channel = 0
        while channel < depth:
            at = side * tile * depth + channel
            for j in range(points):
                for i in range(points):
                    line[i] = (<vector*>(rows[i] + at))[0]
                apply_b[vector](&half[0][j], 8, line, side)
                at += depth
            out = <vector*>(<float*>strips + index_strips(tile, channel))
            for i in range(points):
                apply_b[vector](out + points * i * slot, slot, half[i], side)
            channel += lanes


cdef inline inlined transform_outputs(
    vector** rows, const vector** others, const vector* strips, const Stage* stage, size_t tiles,
    size_t side, bint gated,
) noexcept nogil:
    """Write Aᵀ m A into `rows`: plus `others`, or if `gated`, as relu(it)·clamp(others, 0, 3)."""
    cdef size_t lanes = sizeof(vector) // sizeof(float), slot = SLOT // lanes, points = side + 2
    cdef size_t across = stage.depth // lanes, tile, part, i, j, at
    cdef const vector* products
    cdef vector half[6][8]
    cdef vector line[6]
    cdef vector headroom
    for tile in range(tiles):
        for part in range(across):
            products = <vector*>(<float*>strips + index_strips(tile, part * lanes))
            for i in range(points):
                apply_a[vector](line, products + points * i * slot, slot, side)
                for j in range(side):
                    half[j][i] = line[j]
            at = side * tile * across + part
            for j in range(side):
                apply_a[vector](line, half[j], 1, side)
                for i in range(side):
                    if gated:
                        headroom = f32(3) - positive(others[i][at])
                        rows[i][at] = positive(line[i]) * (f32(3) - positive(headroom))
                    else:
                        rows[i][at] = line[i] + others[i][at]
                at += across


cdef inline inlined apply_side_layer(
    vector* out, const Stage* stage, Py_ssize_t y, Py_ssize_t x, Py_ssize_t pixels
) noexcept nogil:
    """Apply the gate (1×1), or the downsampling of the finer level (2×2), to a run of pixels."""
    cdef Py_ssize_t i, stride = 1 if stage.variant == GATED else 2
    cdef const Stage* source = stage.inputs[stride - 1]
    cdef Product p = make_product(
        <float*>stage.arrays[2], <float*>stage.arrays[3], stride * source.depth, stage.depth
    )
    for i in range(stride):
        p.source, p.rows = get_row(source, stride * y + i) + x * p.inputs, pixels
        multiply[vector](out, &p, False)
        p.weights, p.bias, p.addend = p.weights + p.inputs * p.outputs, stage.zeros, <float*>out


cdef inline inlined finish_run(
    const vector* strips, const Stage* stage, Run run, vector* spare, Py_ssize_t side
) noexcept nogil:
    """Write a run's pixels. Rows beyond the image go to `spare`."""
    cdef Py_ssize_t i, y, at = run.x * stage.depth
    cdef Py_ssize_t pixels = min(side * run.tiles, stage.width - run.x)
    cdef vector* rows[6]
    cdef const vector* others[6]
    for i in range(side):
        y, rows[i], others[i] = run.y + i, spare, <vector*>stage.zeros
        if 0 <= y < stage.height:
            rows[i] = <vector*>(get_row(stage, y) + at)
            if stage.variant == RESIDUAL:
                others[i] = <vector*>(get_row(stage.inputs[1], y) + at)
            elif stage.arrays[2] != NULL:
                apply_side_layer[vector](rows[i], stage, y, run.x, pixels)
                others[i] = rows[i]
    if stage.variant == GATED:
        transform_outputs[vector](rows, others, strips, stage, run.tiles, side, True)
    else:
        transform_outputs[vector](rows, others, strips, stage, run.tiles, side, False)
    cdef Py_ssize_t overrun = side * run.tiles - pixels  # into the margin, which must stay zero
    for i in range(side if overrun else 0):
        memset(<float*>rows[i] + pixels * stage.depth, 0, overrun * stage.depth * sizeof(float))


cdef inline Span choose_prefetch(
    const Stage* stage, Run now, Run after, Py_ssize_t point, Py_ssize_t side
) noexcept nogil:
    """Choose what to prefetch during the product for one `point`.

    Together the pieces cover this chunk's output and addend, and the next chunk's input.
    """
    cdef Py_ssize_t pieces = side // 2, i = point // pieces, y = now.y + i % side, x = now.x
    if i >= 2 * side:
        stage, y, x = stage.inputs[0], after.y - 1 + i - 2 * side, after.x
    elif i >= side and stage.variant == RESIDUAL:
        stage = stage.inputs[1]
    cdef Py_ssize_t size = now.tiles * side * stage.depth // pieces if i < 3 * side + 2 else 0
    return make_span(get_row_or_zeros(stage, y) + x * stage.depth + point % pieces * size, size)


cdef inline inlined convolve_band(
    vector* scratch, const Stage* stage, Py_ssize_t first, Py_ssize_t last, Py_ssize_t side
) noexcept nogil:
    """Convolve the tiles of a band, row by row and a chunk at a time."""
    cdef Py_ssize_t line = LINE * sizeof(float) // sizeof(vector), slot = SLOT // LINE * line
    cdef Py_ssize_t top = first - (first + stage.lag) % side
    cdef Py_ssize_t tiles = (last - top + side - 1) // side * ((stage.width + side - 1) // side)
    cdef Py_ssize_t start = 0, stop, tile, size = stage.inputs[0].depth * stage.depth
    cdef const float* weights = <float*>stage.arrays[0]
    cdef Product p = make_product(weights, stage.zeros, stage.inputs[0].depth, stage.depth)
    cdef Run run, after
    cdef size_t part
    cdef Py_ssize_t point, points = (side + 2) * (side + 2)
    while start < tiles:
        stop = start + CHUNK if tiles - start > CHUNK * 3 // 2 else tiles
        tile = start
        while tile < stop:
            run = locate_run(stage, top, tile, stop)
            transform_inputs[vector](scratch + slot + (tile - start) * line, stage.inputs[0], run,
                                     side)
            tile += run.tiles
        run, after = locate_run(stage, top, start, stop), locate_run(stage, top, stop, stop)
        p.rows = (stop - start + 1) // 2 * 2
        if (stop - start) % 2:  # stale values in the extra row could be denormal, which is slow
            for part in range((p.inputs + LINE - 1) // LINE):
                for point in range(1, points + 1):
                    memset(<float*>(scratch + point * slot)
                           + index_strips(stop - start, part * LINE), 0, LINE * sizeof(float))
        for point in range(points):  # each product overwrites the inputs of the one before
            p.source, p.weights = <float*>(scratch + (point + 1) * slot), weights + point * size
            # The bias goes in at the point (1, 1), which adds equally to all of a tile's pixels.
            p.bias = <float*>stage.arrays[1] if point == side + 3 else <float*>stage.zeros
            p.upcoming[0] = make_span(weights + (point + 1) % points * size, size)
            p.upcoming[1] = choose_prefetch(stage, run, after, point, side)
            multiply[vector](scratch + point * slot, &p, True)
        tile = start
        while tile < stop:
            run = locate_run(stage, top, tile, stop)
            finish_run[vector](scratch + (tile - start) * line, stage, run,
                               <vector*>(<float*>scratch + index_strips(0, stage.depth)), side)
            tile += run.tiles
        start = stop


cdef inline inlined upsample_row(vector* out, const Stage* stage, Py_ssize_t y) noexcept nogil:
    """Compute row y. Each coarser pixel gives two, with the weights for even or for odd rows."""
    cdef const Stage* source = stage.inputs[0]
    cdef Py_ssize_t run, outputs = 2 * stage.depth, size = CHUNK * outputs
    cdef Product p = make_product(
        <float*>stage.arrays[0] + y % 2 * source.depth * outputs, <float*>stage.arrays[1],
        source.depth, outputs,
    )
    for run in range((source.width + CHUNK - 1) // CHUNK):
        p.source = get_row(source, y // 2) + run * CHUNK * source.depth
        p.rows = min(CHUNK, source.width - run * CHUNK)
        p.addend = get_row(stage.inputs[1], y) + run * size
        p.upcoming[0] = make_span(p.addend + size, size)
        p.upcoming[1] = make_span(<float*>out + (run + 1) * size, size)
        multiply[vector](<vector*>(<float*>out + run * size), &p, False)


cdef inline inlined exponentiate(float* out, Py_ssize_t size, const float* logits) noexcept nogil:
    """Write exp of 16 pixels × 16 channels into planes `size` apart. The transpose vectorises."""
    cdef float square[LINE * LINE]
    cdef float transposed[LINE * LINE]
    cdef Py_ssize_t i, j
    for i in range(LINE):
        for j in range(LINE):
            square[i * LINE + j] = exp32(logits[i * OUTPUTS + j])
    for i in range(LINE):
        for j in range(LINE):
            transposed[j * LINE + i] = square[i * LINE + j]
    for j in range(LINE):
        prefetch(out + j * size + CHUNK)
        memcpy(out + j * size, transposed + j * LINE, LINE * sizeof(float))


cdef inline inlined compute_weights(
    vector* scratch, const Stage* stage, Py_ssize_t y
) noexcept nogil:
    cdef const Stage* source = stage.inputs[0]
    cdef float* logits = <float*>scratch
    cdef float* out = get_row(stage, y)
    cdef Py_ssize_t run, x, pixels, i, group, size = stage.plane_size
    cdef Product p = make_product(
        <float*>stage.arrays[0], <float*>stage.arrays[1], source.depth, OUTPUTS
    )
    for run in range((stage.width + CHUNK - 1) // CHUNK):
        x = run * CHUNK
        pixels = min(CHUNK, stage.width - x)
        p.source, p.rows = get_row(source, y) + x * source.depth, pixels
        p.upcoming[0] = make_span(p.source + CHUNK * source.depth, CHUNK * source.depth)
        multiply[vector](scratch, &p, False)
        for i in range(pixels * OUTPUTS):
            logits[i] = min(max(logits[i], f32(-25)), f32(25))
        for i in range((pixels + LINE - 1) // LINE):  # the last may write into the unread margin
            for group in range(OUTPUTS // LINE):
                exponentiate(out + x + (group * size + i) * LINE, size,
                             logits + (i * OUTPUTS + group) * LINE)


cdef inline inlined run_layer(
    vector* scratch, const Stage* stage, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    cdef Py_ssize_t y
    if stage.variant == UP:
        for y in range(first, last):
            upsample_row[vector](<vector*>get_row(stage, y), stage, y)
    elif stage.variant == LEAVE:
        for y in range(first, last):
            compute_weights[vector](scratch, stage, y)
    elif stage.tile == 4:
        convolve_band[vector](scratch, stage, first, last, 4)
    else:
        convolve_band[vector](scratch, stage, first, last, 6)


cdef for_avx512 run_layer_avx512(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scratch
) noexcept nogil:
    run_layer[float16](<float16*>scratch, stage, first, last)


cdef for_avx2 run_layer_avx2(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scratch
) noexcept nogil:
    run_layer[float8](<float8*>scratch, stage, first, last)


cdef void run_layer_baseline(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scratch
) noexcept nogil:
    run_layer[float4](<float4*>scratch, stage, first, last)


# The kernel for each instruction set that this processor has, the fastest last.
LAYERS = {"baseline": wrap_kernel(run_layer_baseline)}
if HAS_AVX2:
    LAYERS["avx2"] = wrap_kernel(run_layer_avx2)
if HAS_AVX512:
    LAYERS["avx512"] = wrap_kernel(run_layer_avx512)
