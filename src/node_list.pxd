# A growing list of trellis nodes, each with one value. induction.pyx lists the nodes at which a
# rule's decision changes, and trellis.pyx lists those at which a rule stops.

from libc.stdint cimport int64_t
from libc.stdlib cimport realloc
from libc.string cimport memcmp


cdef struct Node:
    int64_t counts
    int64_t trials
    double value


cdef struct NodeList:
    Node* nodes
    Py_ssize_t size
    Py_ssize_t capacity


cdef inline int append_node(
    NodeList* found, int64_t counts, int64_t trials, double value
) except -1 nogil:
    cdef void* grown
    if found.size == found.capacity:
        found.capacity = 2 * found.capacity + 4096
        grown = realloc(found.nodes, found.capacity * sizeof(Node))
        if grown == NULL:
            raise MemoryError
        found.nodes = <Node*>grown
    found.nodes[found.size] = Node(counts, trials, value)
    found.size += 1
    return 0


cdef inline bytes as_bytes(NodeList* found):
    return (<char*>found.nodes)[:found.size * sizeof(Node)] if found.size else b""


cdef inline int find_difference(
    const double* left, const double* right, int start, int stop
) noexcept nogil:
    """Find the first index from `start` at which two columns differ, or `stop` if there is none."""
    cdef int stride = 256
    while stride > 1:  # the C library compares whole vectors at a time
        while start + stride <= stop and not memcmp(left + start, right + start, 8 * stride):
            start += stride
        stride //= 16
    while start < stop and left[start] == right[start]:
        start += 1
    return start
