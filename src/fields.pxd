# A field is a coefficient for each pixel, which is either stored in full or repeats with a period.
#
# Kernels work on flat arrays, BLOCK pixels at a time. A constant, or a pattern such as "zero at
# the end of each row", is stored as one period and BLOCK more values. The same loop then works for
# uniform and per-pixel coefficients, and the uniform ones are small enough to stay in the cache.

from cython cimport floating

cdef enum:
    BLOCK = 1024

cdef struct Field:
    char* data
    Py_ssize_t period


cdef inline char* get_address(object array, Py_ssize_t size, Py_ssize_t itemsize) except NULL:
    """Point to a contiguous array of at least `size` floats. The caller must keep a reference."""
    if array.dtype.kind != "f" or array.itemsize != itemsize or array.size < max(size, 1):
        raise ValueError(f"expected {size} floats of {itemsize} bytes")
    cdef const unsigned char[::1] view = array.view("B")
    return <char*>&view[0]


cdef inline char* align_scratch(bytearray scratch) except NULL:
    """Find the first multiple of 64 bytes in `scratch`, where vector loads are fastest."""
    cdef char* start = scratch
    return start + -<size_t>start % 64


cdef inline Field read_field(object array, Py_ssize_t size, Py_ssize_t itemsize) except *:
    cdef Py_ssize_t stored = array.size
    return Field(get_address(array, min(size, BLOCK + 1), itemsize),
                 size if stored >= size else stored - BLOCK)


cdef inline floating* get_block(Field values, Py_ssize_t start, floating* _like) noexcept nogil:
    """Point to the values from pixel `start` on. `_like` only selects float or double."""
    return <floating*>values.data + (start if start < values.period else start % values.period)
