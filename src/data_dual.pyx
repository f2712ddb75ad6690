"""The dual step of a data term that sees the image through an operator."""

from cython cimport floating
from data_terms cimport DataTerm, data_term, proximal_block
from fields cimport BLOCK, address
from simd cimport vectorised


cdef vectorised ascend(
    const DataTerm* term, Py_ssize_t start, Py_ssize_t n, floating* restrict dual,
    floating* restrict fitted, const floating* restrict predicted,
    const floating* restrict steps, floating scale, floating relaxation,
) noexcept nogil:
    # Moreau's identity turns the step on the conjugate into one on the term itself.
    cdef floating new[BLOCK]
    cdef Py_ssize_t i
    for i in range(n):
        new[i] = predicted[i] + scale * steps[i] * dual[i]
    proximal_block(term, start, n, &new[0], fitted, steps, scale)
    for i in range(n):
        fitted[i] = new[i]
        dual[i] += relaxation * (predicted[i] - new[i]) / (scale * steps[i])


cdef class DataDual:
    """Updates `dual`, the term's gradient at `fitted`, in place. Its steps are 1 / `steps`."""

    cdef DataTerm term
    cdef Py_ssize_t size, itemsize
    cdef char* dual
    cdef char* fitted
    cdef char* steps
    cdef object arrays

    def __init__(self, dual, fitted, steps, term):
        self.arrays = dual, fitted, steps, term
        self.size, self.itemsize = dual.size, dual.itemsize
        self.term = data_term(term, self.size, self.itemsize)
        self.dual = address(dual, self.size, self.itemsize)
        self.fitted = address(fitted, self.size, self.itemsize)
        self.steps = address(steps, self.size, self.itemsize)

    def ascend(self, predicted, double scale, double relaxation, Py_ssize_t first, Py_ssize_t last):
        """One step of counts [first, last) towards `predicted`, with `steps` times `scale`."""
        cdef char* source = address(predicted, self.size, self.itemsize)
        if not 0 <= first <= last <= self.size:
            raise ValueError("the span leaves the array")
        with nogil:
            if self.itemsize == 4:
                ascend_span(self, <float*>source, scale, relaxation, first, last)
            else:
                ascend_span(self, <double*>source, scale, relaxation, first, last)


cdef void ascend_span(
    DataDual state, floating* predicted, double scale, double relaxation, Py_ssize_t start,
    Py_ssize_t last,
) noexcept nogil:
    while start < last:
        ascend(&state.term, start, min(<Py_ssize_t>BLOCK, last - start),
               <floating*>state.dual + start, <floating*>state.fitted + start, predicted + start,
               <floating*>state.steps + start, <floating>scale, <floating>relaxation)
        start += BLOCK
