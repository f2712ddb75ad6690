# Ctrl-C in a long loop that has released the GIL.

from cpython.exc cimport PyErr_CheckSignals
from cpython.module cimport PyImport_ImportModule


cdef inline int check_interrupt(double* unchecked, double work) except -1 nogil:
    """Add `work`, in rough nanoseconds, to `unchecked`. Every 20 ms, raise if interrupted.

    Python handles signals only in the main thread. So a worker thread also checks whether the call
    that started it has been interrupted or has failed.
    """
    unchecked[0] += work
    if unchecked[0] <= 2e7:
        return 0
    unchecked[0] = 0
    with gil:
        PyErr_CheckSignals()
        PyImport_ImportModule("pybernstop._threads").check_abandoned()
    return 0
