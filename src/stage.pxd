# One stage of a stream (see stream.pyx): a kernel, its inputs, and the latest rows of its output.
#
# A row has `planes` planes, each of `width` pixels, each of `depth` floats. The network's layers
# have one plane, with a pixel's channels side by side. All other stages have a depth of 1. Each
# plane of a row has a margin of at least one pixel before it and six after, initially zero.

from cpython.pycapsule cimport PyCapsule_New

cdef enum:
    INPUTS = 4
    ARRAYS = 4
    SCRATCH = 340000  # a kernel's scratch space has this many floats, and three for each column

# The planes of a level's context: the rough estimates from which the network's inputs are computed.
cdef enum:
    RATE  # this level's rough estimate of the rate
    COARSE_RATE  # that of the next coarser level, interpolated to this level's pixels
    COARSER_RATE  # that of the level two steps coarser, likewise
    LOCAL_EXPOSURE  # the mean exposure around the pixel

# Fills rows [first, last) of a stage. Scratch starts on a cache line.
ctypedef void (*Kernel)(
    const Stage* stage, Py_ssize_t first, Py_ssize_t last, float* scratch
) noexcept nogil

cdef struct Stage:
    Kernel kernel
    Stage* inputs[INPUTS]  # NULL where there is none
    void* arrays[ARRAYS]  # weights, constants or whole images, as the kernel defines them
    int variant  # selects among the operations of a kernel that has several
    Py_ssize_t image_height, image_width  # of the whole images, which have no padding
    Py_ssize_t height, width, planes, depth
    Py_ssize_t plane_size, row_size  # in floats
    Py_ssize_t tile  # the side of this level's tiles in a convolution; it divides a band's height
    Py_ssize_t lag  # bands, and tiles, start at the rows -lag + a multiple of their height
    float* ring  # a ring buffer of the latest rows: row y is at ring + y % ring_rows * row_size
    Py_ssize_t ring_rows
    const float* zeros  # as long as any row


cdef inline object wrap_kernel(Kernel kernel):
    """Wrap a kernel in the Python object that `Stream.add` takes."""
    return PyCapsule_New(<void*>kernel, NULL, NULL)


cdef inline float* get_row(const Stage* stage, Py_ssize_t y) noexcept nogil:
    return stage.ring + y % stage.ring_rows * stage.row_size


cdef inline const float* get_row_or_zeros(const Stage* stage, Py_ssize_t y) noexcept nogil:
    if 0 <= y < stage.height:
        return get_row(stage, y)
    return stage.zeros


cdef inline const float* get_nearest_row(const Stage* stage, Py_ssize_t y) noexcept nogil:
    return get_row(stage, max(0, min(y, stage.height - 1)))


cdef inline void repeat_ends(float* line, Py_ssize_t width) noexcept nogil:
    """Copy the pixel at each end of a row of one plane into four pixels of the margin beside it."""
    cdef int i
    for i in range(4):
        line[-1 - i] = line[0]
        line[width + i] = line[width - 1]
