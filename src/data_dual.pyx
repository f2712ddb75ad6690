"""The dual step of a data term whose signal is an operator times the image."""

from data_terms cimport DataDual, read_data_dual, update_data_dual
from fields cimport get_address


def update_duals(
    state, predicted, double scale, double relaxation, Py_ssize_t first, Py_ssize_t last
):
    """Update the duals of counts [first, last) in place, given the `predicted` signal."""
    cdef Py_ssize_t size = predicted.size, itemsize = predicted.itemsize
    cdef DataDual data = read_data_dual(state, size, itemsize)
    if not 0 <= first <= last <= size:
        raise ValueError("the span leaves the array")
    cdef char* signal = get_address(predicted, size, itemsize) + first * itemsize
    with nogil:
        if itemsize == 4:
            update_data_dual(&data, <float*>signal, first, last, scale, relaxation)
        else:
            update_data_dual(&data, <double*>signal, first, last, scale, relaxation)
