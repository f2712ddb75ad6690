"""What the flows of a TV solve say about its image, worked out in double precision.

Arrays are laid out as in tv.pyx. `axes` holds (stride, flow, bound) for each axis, with each flow
starting at the edge of pixel 0.
"""

import numpy as np

from cython cimport floating
from fields cimport BLOCK, Field, address, block_at, field
from libc.stdint cimport int32_t
from simd cimport vectorised

cdef struct Edges:
    Py_ssize_t stride
    char* flow
    Field bound


cdef int read_axes(Edges* edges, list axes, Py_ssize_t size, Py_ssize_t itemsize) except -1:
    if len(axes) > 3 or not all([axis[0] > 0 for axis in axes]):
        raise ValueError("expected at most three axes, with positive strides")
    for index, (stride, flow, bound) in enumerate(axes):
        edges[index] = Edges(stride, address(flow, size, itemsize), field(bound, size, itemsize))
    return len(axes)


cdef vectorised add_flow(
    double* restrict out, const floating* restrict flow, double scale, Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] += scale * flow[i]


def add_divergence(double[::1] out, const floating[::1] flow, Py_ssize_t stride, double scale):
    """Add `scale` times what flows out of each pixel along one axis."""
    cdef Py_ssize_t size = out.shape[0], start = 0, stop, entered
    if flow.shape[0] != size or not 0 < stride <= size:
        raise ValueError("the flow does not fit the image")
    with nogil:
        while start < size:
            stop, entered = min(start + <Py_ssize_t>BLOCK, size), max(start, stride)
            add_flow(&out[start], &flow[start], scale, stop - start)
            if entered < stop:
                add_flow(&out[entered], &flow[entered - stride], -scale, stop - entered)
            start = stop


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
