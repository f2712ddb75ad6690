"""The total variation of an image, the divergence of its flows, and its regions of constant value.

The duality gap needs all three. Arrays are laid out as in tv.pyx, which also defines the flows.
Sums are in double precision. Each function works on pixels [start, stop), so that threads can share
an image.

At the minimiser, two pixels are equal if the flow between them is strictly within its bounds. So
setting each region of such pixels to its mean removes most of an iterate's error. Regions are found
by union-find, within bands of the first axis by `label_band` and across them by `join_bands`.
"""

import numpy as np

from cython cimport floating
from fields cimport BLOCK, Field, get_address, get_block, read_field
from libc.stdint cimport int32_t
from libc.string cimport memset
from simd cimport vectorised

cdef struct Axis:
    Py_ssize_t stride
    char* flow
    Field bound


cdef vectorised add_differences(
    double* restrict sums, const double* restrict image, Py_ssize_t stride,
    const floating* restrict bound, Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        sums[i] += bound[i] * abs(image[i + stride] - image[i])


def sum_variation(
    const double[::1] image, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t stride, bound
):
    """Sum bound * |difference| along one axis. `bound` is a float32 field; see fields.pxd."""
    cdef Field bounds = read_field(bound, image.shape[0], sizeof(float))
    cdef double[::1] sums = np.zeros(BLOCK)  # partial sums: a single one cannot be vectorised
    if start < 0 or stride < 1:
        raise ValueError("expected pixels of the image, and a positive stride")
    stop = min(stop, image.shape[0] - stride)
    with nogil:
        while start < stop:
            add_differences(&sums[0], &image[start], stride, get_block(bounds, start, <float*>NULL),
                            min(<Py_ssize_t>BLOCK, stop - start))
            start += BLOCK
    return float(sums.base.sum())


cdef vectorised add_outflow(
    double* restrict out, const floating* restrict flow, Py_ssize_t stride, double scale,
    Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] += scale * (<double>flow[i] - flow[i - stride])


cdef vectorised mark_unsaturated(
    unsigned char* restrict links, const floating* restrict flow, const floating* restrict bound,
    int bit, Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        links[i] |= bit if abs(flow[i]) < bound[i] else 0


cdef inline int32_t find_root(int32_t* parent, int32_t member) noexcept nogil:
    while parent[member] != member:
        parent[member] = parent[parent[member]]
        member = parent[member]
    return member


cdef inline void merge_sets(int32_t* parent, int32_t a, int32_t b) noexcept nogil:
    """Merge two sets. The lower root becomes the parent, so parents come before their children."""
    a, b = find_root(parent, a), find_root(parent, b)
    parent[max(a, b)] = min(a, b)


cdef Py_ssize_t join_runs(
    int32_t* runs, int32_t* region, int32_t* pending, const unsigned char* links, Py_ssize_t n,
    const Axis* axes, int dimensions,
) noexcept nogil:
    """Number each pixel's run and each run's region, and return the number of regions.

    A run is a sequence of pixels that are joined along the last axis. Bit 0 of `links` is set if a
    pixel is joined to the next one along that axis, bit 1 for the axis before it, and so on.
    """
    cdef Py_ssize_t i, stride, edges, count = 0
    cdef int32_t run = 0, parent
    cdef int axis, bit, joined
    for i in range(n):
        runs[i], region[run] = run, run
        run += 1 - (links[i] & 1)
    for axis in range(dimensions - 1):
        stride, bit = axes[axis].stride, dimensions - 1 - axis
        pending[0], edges = 0, links[0] >> bit & 1
        # List the joining edges, without branches. Skip one if the edge before joins the same runs.
        for i in range(1, n - stride):
            pending[edges] = <int32_t>i
            joined = links[i - 1] >> bit & links[i - 1] & links[i - 1 + stride]
            edges += links[i] >> bit & ~joined & 1
        for i in range(edges):
            merge_sets(region, runs[pending[i]], runs[pending[i] + stride])
    for i in range(run):
        parent = region[i]
        region[i] = <int32_t>count
        region[i] = region[parent]
        count += parent == i
    return count


cdef void add_to_regions(
    double* sums, int32_t* labels, const int32_t* region, const floating* image, Field steps,
    Py_ssize_t start, Py_ssize_t stop,
) noexcept nogil:
    """Replace each run in `labels` by its region, and sum image / step and 1 / step in each."""
    cdef const floating* step
    cdef double weight
    cdef Py_ssize_t i, label
    while start < stop:
        step = get_block(steps, start, <floating*>image)
        for i in range(min(<Py_ssize_t>BLOCK, stop - start)):
            label, weight = region[labels[start + i]], 1 / step[i]
            labels[start + i] = <int32_t>label
            sums[2 * label] += weight * image[start + i]
            sums[2 * label + 1] += weight
        start += BLOCK


cdef class Edges:
    """The flows on `size` pixels. Each of `axes` is (stride, flow, bound).

    A flow starts with at least a stride of zeros, and ends with the edge of the last pixel.
    """

    cdef Axis axes[3]
    cdef int dimensions
    cdef Py_ssize_t size, itemsize
    cdef object arrays

    def __init__(self, Py_ssize_t size, axes):
        if not 1 <= len(axes) <= 3 or not all([axis[0] > 0 for axis in axes]):
            raise ValueError("expected one to three axes, with positive strides")
        cdef Py_ssize_t itemsize = axes[0][1].itemsize, lead
        self.size, self.itemsize, self.dimensions, self.arrays = size, itemsize, len(axes), axes
        for index, (stride, flow, bound) in enumerate(axes):
            lead = (flow.size - size) * itemsize
            self.axes[index] = Axis(
                stride, get_address(flow, size + stride, itemsize) + lead,
                read_field(bound, size, itemsize))

    cdef check_span(self, Py_ssize_t start, Py_ssize_t stop):
        if not 0 <= start < stop <= self.size:
            raise ValueError("the span leaves the image")

    def compute_divergence(self, double scale, Py_ssize_t start, Py_ssize_t stop):
        """Compute `scale` times the net flow out of each pixel."""
        self.check_span(start, stop)
        cdef double[::1] out = np.empty(stop - start)
        cdef Py_ssize_t n = stop - start
        cdef int axis
        with nogil:
            memset(&out[0], 0, n * sizeof(double))
            for axis in range(self.dimensions):
                if self.itemsize == 4:
                    add_outflow(&out[0], <float*>self.axes[axis].flow + start,
                                self.axes[axis].stride, scale, n)
                else:
                    add_outflow(&out[0], <double*>self.axes[axis].flow + start,
                                self.axes[axis].stride, scale, n)
        return out.base

    cdef void mark_links(
        self, unsigned char* links, int axis, int bit, Py_ssize_t start, Py_ssize_t stop
    ) noexcept nogil:
        """Set `bit` in the `links` of those edges whose flows are within their bounds."""
        cdef Axis* edges = &self.axes[axis]
        cdef Py_ssize_t n
        while start < stop:
            n = min(<Py_ssize_t>BLOCK, stop - start)
            if self.itemsize == 4:
                mark_unsaturated(links, <float*>edges.flow + start,
                                 get_block(edges.bound, start, <float*>NULL), 1 << bit, n)
            else:
                mark_unsaturated(links, <double*>edges.flow + start,
                                 get_block(edges.bound, start, <double*>NULL), 1 << bit, n)
            links += n
            start += n

    def label_band(self, int32_t[::1] labels, image, steps, Py_ssize_t start, Py_ssize_t stop):
        """Number a band's regions from 0. Return the sums of image / step and 1 / step in each."""
        self.check_span(start, stop)
        if labels.shape[0] != self.size:
            raise ValueError("expected a label for each pixel")
        cdef char* values = get_address(image, self.size, self.itemsize)
        cdef Field step = read_field(steps, self.size, self.itemsize)
        cdef Py_ssize_t n = stop - start, count
        cdef unsigned char[::1] links = np.zeros(n, np.uint8)
        cdef int32_t[::1] region = np.empty(n, np.int32), pending = np.empty(n, np.int32)
        cdef int axis
        with nogil:
            for axis in range(self.dimensions):
                self.mark_links(&links[0], axis, self.dimensions - 1 - axis, start,
                                stop - self.axes[axis].stride)
            count = join_runs(&labels[start], &region[0], &pending[0], &links[0], n, self.axes,
                              self.dimensions)
        cdef double[:, ::1] sums = np.zeros((count, 2))
        with nogil:
            if self.itemsize == 4:
                add_to_regions(&sums[0, 0], &labels[0], &region[0], <float*>values, step,
                               start, stop)
            else:
                add_to_regions(&sums[0, 0], &labels[0], &region[0], <double*>values, step,
                               start, stop)
        return sums.base

    def join_bands(
        self, const int32_t[::1] labels, double[:, ::1] sums, const Py_ssize_t[::1] starts,
        const Py_ssize_t[::1] firsts,
    ):
        """Merge the regions that are joined across two bands, and return the mean for every label.

        Band b begins at pixel starts[b], and at row firsts[b] of `sums`, which is overwritten.
        """
        cdef Py_ssize_t count = sums.shape[0], stride = self.axes[0].stride, band, border, i, root
        for band in range(1, starts.shape[0]):
            self.check_span(starts[band] - stride, starts[band] + stride)
        cdef int32_t[::1] parent = np.arange(count, dtype=np.int32)
        cdef unsigned char[::1] links = np.empty(stride, np.uint8)
        cdef double[::1] means = np.empty(count)
        with nogil:
            for band in range(1, starts.shape[0]):
                border = starts[band]
                memset(&links[0], 0, stride)
                self.mark_links(&links[0], 0, 0, border - stride, border)
                for i in range(stride):
                    if links[i]:
                        merge_sets(&parent[0], firsts[band - 1] + labels[border - stride + i],
                                   firsts[band] + labels[border + i])
            for i in range(count):
                if parent[i] != i:
                    root = parent[i] = parent[parent[i]]
                    sums[root, 0] += sums[i, 0]
                    sums[root, 1] += sums[i, 1]
            for i in range(count):
                means[i] = sums[parent[i], 0] / sums[parent[i], 1]
        return means.base
