"""What the flows of a TV solve say about its image, worked out in double precision.

Arrays are laid out as in tv.pyx. `axes` holds (stride, flow, bound) for each axis; each flow starts
with at least a stride of zeros, and ends with the edge of the last pixel.
"""

import numpy as np

from cython cimport floating
from fields cimport BLOCK, Field, address, block_at, field
from libc.stdint cimport int32_t
from libc.string cimport memset
from simd cimport vectorised

cdef struct Edges:
    Py_ssize_t stride
    char* flow
    Field bound


cdef int read_axes(Edges* edges, list axes, Py_ssize_t size, Py_ssize_t itemsize) except -1:
    if len(axes) > 3 or not all([axis[0] > 0 for axis in axes]):
        raise ValueError("expected at most three axes, with positive strides")
    for index, (stride, flow, bound) in enumerate(axes):
        start = address(flow, size + stride, itemsize) + <Py_ssize_t>(flow.size - size) * itemsize
        edges[index] = Edges(stride, start, field(bound, size, itemsize))
    return len(axes)


cdef vectorised add_flow(
    double* restrict out, const floating* restrict flow, Py_ssize_t stride, double scale,
    Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] += scale * (<double>flow[i] - flow[i - stride])


cdef void diverge(
    double* out, const Edges* edges, int dimensions, double scale, Py_ssize_t start, Py_ssize_t n,
    floating* _like,
) noexcept nogil:
    """`scale` times what flows out of each of `n` pixels from `start` on."""
    cdef int axis
    memset(out, 0, n * sizeof(double))
    for axis in range(dimensions):
        add_flow(out, <floating*>edges[axis].flow + start, edges[axis].stride, scale, n)


cdef vectorised add_dual(
    double* restrict sums, const double* restrict outflow, const double* restrict data,
    const double* restrict inverse_masses, Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        sums[i] -= outflow[i] * (data[i] + 0.5 * outflow[i] * inverse_masses[i])


def divergence(double[::1] out, list axes, double scale):
    """Set `out` to `scale` times what flows out of each pixel."""
    cdef Py_ssize_t size = out.shape[0], itemsize = axes[0][1].itemsize, block, start, n
    cdef Edges edges[3]
    cdef int dimensions = read_axes(edges, axes, size, itemsize)
    with nogil:
        for block in range((size + BLOCK - 1) // BLOCK):
            start = block * BLOCK
            n = min(<Py_ssize_t>BLOCK, size - start)
            if itemsize == 4:
                diverge(&out[start], edges, dimensions, scale, start, n, <float*>NULL)
            else:
                diverge(&out[start], edges, dimensions, scale, start, n, <double*>NULL)


def dual_value(const double[::1] data, inverse_masses, list axes, double weight):
    """The lower bound that the flows put on sum(masses (x - data)^2) / 2 + weight TV(x)."""
    cdef Py_ssize_t size = data.shape[0], itemsize = axes[0][1].itemsize, block, start, n
    cdef Edges edges[3]
    cdef int dimensions = read_axes(edges, axes, size, itemsize)
    cdef Field inverses = field(inverse_masses, size, sizeof(double))
    cdef double[::1] sums = np.zeros(BLOCK), outflow = np.empty(BLOCK)
    with nogil:
        for block in range((size + BLOCK - 1) // BLOCK):
            start = block * BLOCK
            n = min(<Py_ssize_t>BLOCK, size - start)
            if itemsize == 4:
                diverge(&outflow[0], edges, dimensions, weight, start, n, <float*>NULL)
            else:
                diverge(&outflow[0], edges, dimensions, weight, start, n, <double*>NULL)
            add_dual(&sums[0], &outflow[0], &data[start],
                     block_at(inverses, start, <double*>NULL), n)
    return float(sums.base.sum())


cdef vectorised add_squares(
    double* restrict sums, const double* restrict image, const double* restrict data,
    const double* restrict masses, Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        sums[i] += masses[i] * (image[i] - data[i]) * (image[i] - data[i])


def misfit(const double[::1] image, const double[::1] data, masses):
    """sum(masses (image - data)^2) / 2."""
    cdef Py_ssize_t size = image.shape[0], block, start
    cdef Field mass = field(masses, size, sizeof(double))
    cdef double[::1] sums = np.zeros(BLOCK)
    if data.shape[0] != size:
        raise ValueError("the data do not fit the image")
    with nogil:
        for block in range((size + BLOCK - 1) // BLOCK):
            start = block * BLOCK
            add_squares(&sums[0], &image[start], &data[start], block_at(mass, start, <double*>NULL),
                        min(<Py_ssize_t>BLOCK, size - start))
    return float(sums.base.sum()) / 2


cdef vectorised add_jumps(
    double* restrict sums, const double* restrict image, Py_ssize_t stride,
    const floating* restrict bound, Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        sums[i] += bound[i] * abs(image[i + stride] - image[i])


def variation(const double[::1] image, Py_ssize_t stride, const floating[::1] bound):
    """The sum of bound * |difference| along one axis."""
    cdef Py_ssize_t size = image.shape[0], start = 0, n
    cdef Field bounds = field(bound.base, size, sizeof(floating))
    cdef double[::1] sums = np.zeros(BLOCK)  # a sum for each lane: one running sum stays scalar
    with nogil:
        while 0 < stride < size - start:
            n = min(<Py_ssize_t>BLOCK, size - stride - start)
            add_jumps(&sums[0], &image[start], stride, block_at(bounds, start, <floating*>NULL), n)
            start += n
    return float(sums.base.sum())


cdef vectorised mark_open(
    unsigned char* restrict links, const floating* restrict flow, const floating* restrict bound,
    int bit, Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        links[i] |= bit if abs(flow[i]) < bound[i] else 0


cdef inline int32_t find(int32_t* parent, int32_t pixel) noexcept nogil:
    while parent[pixel] != pixel:
        parent[pixel] = parent[parent[pixel]]
        pixel = parent[pixel]
    return pixel


cdef Py_ssize_t label_regions(
    int32_t* parent, unsigned char* links, Py_ssize_t size, const Edges* edges, int dimensions,
    floating* like,
) noexcept nogil:
    """Number the regions that unsaturated edges join, by union-find; returns how many there are."""
    cdef Py_ssize_t start, n, i, stride, count = 0
    cdef int axis, along = dimensions - 1
    cdef int32_t run = 0, a, b
    for axis in range(dimensions):
        start = 0
        while start < size - edges[axis].stride:
            n = min(<Py_ssize_t>BLOCK, size - edges[axis].stride - start)
            mark_open(links + start, <floating*>edges[axis].flow + start,
                      block_at(edges[axis].bound, start, like), 1 << (along - axis), n)
            start += n
    for i in range(size):  # the last axis has a stride of 1, and joins pixels into runs
        parent[i] = run
        run = run if links[i] & 1 else <int32_t>(i + 1)
    for axis in range(along):
        stride = edges[axis].stride
        for i in range(size - stride):
            if not links[i] >> (along - axis) & 1:
                continue
            if i > 0 and links[i - 1] >> (along - axis) & links[i - 1] & links[i - 1 + stride] & 1:
                continue  # the edge before joined the same two runs
            a, b = find(parent, <int32_t>i), find(parent, <int32_t>(i + stride))
            parent[max(a, b)] = min(a, b)
    for i in range(size):  # a parent comes before its children, so it is already numbered
        a = parent[i]
        parent[i] = <int32_t>count
        parent[i] = parent[a]
        count += a == i
    return count


def flatten(double[::1] image, masses, list axes):
    """Set each region that unsaturated edges join to its mean, weighted by the field `masses`.

    The minimiser is constant on such regions, so this removes most of an iterate's error.
    """
    cdef Py_ssize_t size = image.shape[0], itemsize = axes[0][1].itemsize, count, start = 0, i
    cdef Edges edges[3]
    cdef int dimensions = read_axes(edges, axes, size, itemsize)
    cdef Field mass = field(masses, size, sizeof(double))
    cdef int32_t[::1] labels = np.empty(size, np.int32)
    cdef unsigned char[::1] links = np.zeros(size, np.uint8)
    with nogil:
        if itemsize == 4:
            count = label_regions(&labels[0], &links[0], size, edges, dimensions, <float*>NULL)
        else:
            count = label_regions(&labels[0], &links[0], size, edges, dimensions, <double*>NULL)
    cdef double[:, ::1] sums = np.zeros((count, 2))
    cdef const double* weights
    with nogil:
        while start < size:
            weights = block_at(mass, start, <double*>NULL)
            for i in range(min(<Py_ssize_t>BLOCK, size - start)):
                sums[labels[start + i], 0] += weights[i] * image[start + i]
                sums[labels[start + i], 1] += weights[i]
            start += BLOCK
        for i in range(count):
            sums[i, 0] /= sums[i, 1]
        for i in range(size):
            image[i] = sums[labels[i], 0]
