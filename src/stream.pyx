"""Runs a graph of image filters from the top of an image down, in bounded memory.

Each stage computes its rows once, a band of rows at a time, into a ring buffer. That holds only the
rows which later stages have yet to read. So the result is that of filtering whole images, while
memory grows with the width alone.

A stage is ready when its input rows exist and its ring has room, and any thread may then run it.
Even-numbered threads take the last ready stage, so that data are used while they are in the cache.
Odd-numbered threads take the first, so that few rows pass from one core's cache to another's. Bands
depend only on the image's shape, so the number of threads cannot change a result. stage.pxd
describes what a kernel is given.
"""

from math import lcm

import numpy as np

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock, PyThread_type_lock,
)
from libc.string cimport memset
from stage cimport ARRAYS, INPUTS, SCRATCH, Kernel, Stage, get_row

cdef enum:
    NODES = 128  # the most stages in a stream
    READERS = 8  # the most stages that read from one stage
    LINE = 16  # floats in a cache line
    BAND_TILES = 32  # with fewer tiles in a band, fetching a layer's weights takes too long
    # A convolution needs one input row below its own. If its tiles line up with those of its input,
    # that is a whole row of tiles. So from this image height on, each layer's tiles are shifted by
    # one row. That halves the memory, at the cost of one more row of tiles in each layer.
    STAGGERED_FROM = 640
    FLOATS_PER_CALL = 2000000  # output between returns to Python: some tens of milliseconds


cdef struct Link:
    Node* source
    Node* reader
    Py_ssize_t reach  # how many more of the source's rows are read, above and below the band


cdef struct Node:  # a stage, with what is needed to schedule it
    Stage stage
    int level, sources, readers
    Link links[INPUTS]
    Link* read_by[READERS]
    Py_ssize_t band  # rows that are computed at a time
    Py_ssize_t margin  # floats before each plane of a row
    Py_ssize_t done, next  # rows [0, done) are finished, and the next band is [done, next)
    bint busy


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t step) noexcept nogil:
    return (size + step - 1) // step * step


cdef inline Py_ssize_t count_needed_rows(const Link* link) noexcept nogil:
    """Count the rows that the source must have finished for the reader's next band."""
    cdef Py_ssize_t end = ((link.reader.next << link.reader.level) - 1 >> link.source.level) + 1
    return min(end + link.reach, link.source.stage.height)


cdef inline Py_ssize_t count_live_rows(const Node* node) noexcept nogil:
    """Count the rows that the ring must hold, so that the next band overwrites none in use."""
    cdef Py_ssize_t oldest = node.done
    cdef const Link* link
    cdef int i
    for i in range(node.readers):
        link = node.read_by[i]
        oldest = min(oldest, (link.reader.done << link.reader.level >> node.level) - link.reach)
    return node.next - max(oldest, 0)


cdef inline void set_progress(Node* node, Py_ssize_t done) noexcept nogil:
    node.done = done
    node.next = min(done + node.band - (done + node.stage.lag) % node.band, node.stage.height)
    if node.band >= node.stage.height:
        node.next = node.stage.height


cdef void size_rings(Node* node, Py_ssize_t rows) noexcept nogil:
    """Find the ring sizes needed for `rows`, by a dry run with each band as late as possible."""
    cdef int i
    while node.done < rows:
        for i in range(node.sources):
            size_rings(node.links[i].source, count_needed_rows(&node.links[i]))
        node.stage.ring_rows = max(node.stage.ring_rows, count_live_rows(node))
        set_progress(node, node.next)


cdef inline bint is_ready(const Node* node) noexcept nogil:
    cdef int i
    if node.busy or node.done == node.next:
        return False
    for i in range(node.sources):
        if node.links[i].source.done < count_needed_rows(&node.links[i]):
            return False
    return count_live_rows(node) <= node.stage.ring_rows


cdef void run_band(const Node* node, float* scratch) noexcept nogil:
    cdef const Stage* stage = &node.stage
    cdef Py_ssize_t y, plane, size = stage.width * stage.depth
    cdef float* run
    for y in range(node.done, min(node.next, stage.ring_rows)):  # zero the margins at first use
        for plane in range(stage.planes):
            run = get_row(stage, y) + plane * stage.plane_size
            memset(run - node.margin, 0, node.margin * sizeof(float))
            memset(run + size, 0, (stage.plane_size - node.margin - size) * sizeof(float))
    stage.kernel(stage, node.done, node.next, scratch)


@cython.final
cdef class Stream:
    """Stages over an image of this `shape`, padded to `padded`. Add them, `start`, then `advance`.

    `tiles` are the sides of each level's tiles. The last stage writes the results, and the stream
    has finished when that has covered the image.
    """

    cdef Node nodes[NODES]
    cdef char ready[NODES]
    cdef int count, running
    cdef Py_ssize_t image_height, image_width, height, width, scratch_size
    cdef float* scratch
    cdef tuple tiles
    cdef list references  # references that keep the stages' pointers valid
    cdef PyThread_type_lock lock

    def __cinit__(self, shape, padded, tiles):
        self.image_height, self.image_width = shape
        self.height, self.width = padded
        self.tiles, self.references = tiles, []
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    def add(
        self, kernel, int level, inputs, arrays=(), *, Py_ssize_t planes=1, Py_ssize_t depth=1,
        int variant=0, bint tiled=False,
    ):
        """Add a stage whose pixels are 2**level wide, and return its number.

        Each input is a pair: a stage's number, and how many of its rows the kernel reads above and
        below a band. A `tiled` stage computes whole tiles. `arrays` must be contiguous.
        """
        if self.count == NODES or len(inputs) > INPUTS or len(arrays) > ARRAYS:
            raise ValueError("too many stages, inputs or arrays")
        cdef Node* node = &self.nodes[self.count]
        cdef Stage* stage = &node.stage
        cdef Py_ssize_t i, number, reach, tile = self.tiles[level]
        stage.kernel = <Kernel>PyCapsule_GetPointer(kernel, NULL)
        stage.image_height, stage.image_width = self.image_height, self.image_width
        stage.height, stage.width = self.height >> level, self.width >> level
        stage.planes, stage.depth, stage.variant = planes, depth, variant
        node.level, node.margin = level, round_up(depth, LINE)
        node.band = stage.tile = tile
        stage.plane_size = node.margin + round_up((stage.width + 6) * depth, LINE)
        stage.row_size = planes * stage.plane_size
        while node.band * round_up(stage.width, tile) < BAND_TILES * tile * tile:
            node.band *= 2
        for number, reach in inputs:
            if not 0 <= number < self.count or self.nodes[number].readers == READERS:
                raise ValueError("an input must be an earlier stage, with room for a reader")
            self.connect(&self.nodes[number], node, reach)
        if tiled and self.height < STAGGERED_FROM:
            stage.lag = round_up(stage.lag, tile)
        for i in range(len(arrays)):
            stage.arrays[i] = get_address(arrays[i])
        self.references.append(arrays)
        self.count += 1
        return self.count - 1

    cdef void connect(self, Node* source, Node* reader, Py_ssize_t reach) noexcept:
        cdef Link* link = &reader.links[reader.sources]
        link.source, link.reader, link.reach = source, reader, reach
        reader.stage.inputs[reader.sources] = &source.stage
        source.read_by[source.readers] = link
        reader.sources += 1
        source.readers += 1
        # With this lag, the last row that a band needs is no later than the end of a source's band.
        cdef Py_ssize_t lag = (source.stage.lag + reach) << source.level
        reader.stage.lag = max(reader.stage.lag, (lag + (1 << reader.level) - 1) >> reader.level)

    def start(self, int workers):
        """Size and allocate the rings, and scratch for so many threads."""
        cdef Node* node
        cdef Node* last = &self.nodes[self.count - 1]
        cdef Py_ssize_t period = 1, longest = 0, size = 0
        cdef int i
        for i in range(self.count):
            node = &self.nodes[i]
            set_progress(node, 0)
            period = lcm(period, node.band << node.level)
        # Once every stage is past the top of the image, the order of the bands is periodic.
        size_rings(last, min(self.image_height, last.stage.lag + 2 * period))
        for i in range(self.count):
            node = &self.nodes[i]
            set_progress(node, 0)
            # One more band lets a stage run at the same time as its reader.
            node.stage.ring_rows = min(
                node.stage.ring_rows + node.band * (workers > 1), node.stage.height)
            size += node.stage.ring_rows * node.stage.row_size
            longest = max(longest, node.stage.row_size)
        self.scratch_size = round_up(SCRATCH + 3 * self.width, LINE)
        # A single block gets huge pages from NumPy, and the allocator can reuse it next time.
        block = np.empty(LINE + workers * self.scratch_size + longest + size, np.float32)
        self.references.append(block)
        self.scratch = <float*>get_address(block)
        self.scratch += -<size_t>self.scratch // sizeof(float) % LINE
        cdef float* zeros = self.scratch + workers * self.scratch_size
        cdef float* free = zeros + longest
        memset(zeros, 0, longest * sizeof(float))
        for i in range(self.count):
            node = &self.nodes[i]
            node.stage.ring, node.stage.zeros = free + node.margin, zeros + node.margin
            free += node.stage.ring_rows * node.stage.row_size
            self.update_ready(node)

    @property
    def finished(self):
        return self.nodes[self.count - 1].done >= self.image_height

    def advance(self, int worker):
        """Run bands for some milliseconds. Return False if none is ready until others finish."""
        cdef float* scratch = self.scratch + worker * self.scratch_size
        cdef Node* node = NULL
        cdef Py_ssize_t work = 0
        cdef bint stuck
        with nogil:
            PyThread_acquire_lock(self.lock, WAIT_LOCK)
            while work < FLOATS_PER_CALL:
                node = self.take_node(worker % 2)
                if node == NULL:
                    break
                work += (node.next - node.done) * node.stage.row_size
                PyThread_release_lock(self.lock)
                run_band(node, scratch)
                PyThread_acquire_lock(self.lock, WAIT_LOCK)
                self.finish_band(node)
            stuck = node == NULL and not self.running
            PyThread_release_lock(self.lock)
        if stuck and not self.finished:
            raise RuntimeError("the stream's rings are too small")
        return node != NULL or self.finished

    cdef Node* take_node(self, bint first) noexcept nogil:
        """Return the `first` ready node, or else the last, and mark it busy. NULL means none."""
        cdef int i, step
        if self.nodes[self.count - 1].done < self.image_height:
            for step in range(self.count):
                i = step if first else self.count - 1 - step
                if self.ready[i]:
                    self.ready[i], self.nodes[i].busy = False, True
                    self.running += 1
                    return &self.nodes[i]
        return NULL

    cdef void finish_band(self, Node* node) noexcept nogil:
        cdef int i
        set_progress(node, node.next)
        node.busy = False
        self.running -= 1
        self.update_ready(node)
        for i in range(node.sources):
            self.update_ready(node.links[i].source)
        for i in range(node.readers):
            self.update_ready(node.read_by[i].reader)

    cdef void update_ready(self, const Node* node) noexcept nogil:
        self.ready[node - &self.nodes[0]] = is_ready(node)


cdef void* get_address(array) except NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef void* start = view.buf
    PyBuffer_Release(&view)
    return start
