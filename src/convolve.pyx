"""Convolution by rows; see row_filter.pxd."""

from fields cimport align_scratch, get_address
from row_filter cimport RowFilter, count_scratch, filter_rows, read_row_filter


def convolve_rows(tables, out, source, Py_ssize_t first, Py_ssize_t last):
    """Fill rows [first, last) of the flat array `out`."""
    cdef Py_ssize_t itemsize = source.itemsize
    cdef RowFilter plan = read_row_filter(tables, itemsize)
    if not 0 <= first <= last <= plan.rows:
        raise ValueError("the rows leave the array")
    cdef char* read = get_address(source, plan.rows * plan.width, itemsize)
    cdef char* write = get_address(out, plan.rows * plan.width, itemsize)
    write += first * plan.width * itemsize
    scratch = bytearray(count_scratch(&plan) * itemsize + 64)
    cdef char* space = align_scratch(scratch)
    with nogil:
        if itemsize == 4:
            filter_rows(&plan, <float*>write, <float*>read, first, last, <float*>space)
        else:
            filter_rows(&plan, <double*>write, <double*>read, first, last, <double*>space)
