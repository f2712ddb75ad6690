"""Filtering groups of similar patches together, and adding the results back into an image.

A group is a matrix with one patch in each row. Rows are padded with zeros to a multiple of TILE, so
that one small matrix product does nearly all the arithmetic. methods/patch.py has the references.
"""

import numpy as np

from libc.string cimport memcpy, memset
from simd cimport vectorised

cdef enum:
    TILE = 32  # columns that are computed together, in registers
    LINE = 16  # values copied for each line of a patch, of which only the first `side` are used

MATRIX_TILE, PATCH_LINE = TILE, LINE


cdef vectorised multiply(
    float* restrict out, const float* restrict left, const float* restrict right,
    Py_ssize_t rows, Py_ssize_t inner, Py_ssize_t left_width, Py_ssize_t width,
) noexcept nogil:
    """out = left[:, :inner] @ right[:inner], two rows and a tile of columns at a time."""
    cdef float upper[TILE]
    cdef float lower[TILE]
    cdef const float* factors
    cdef const float* line
    cdef Py_ssize_t row, column, k
    cdef int i
    for column in range(0, width, 32):
        for row in range(0, rows, 2):
            for i in range(TILE):
                upper[i] = lower[i] = 0
            for k in range(inner):
                factors, line = left + row * left_width + k, right + k * width + column
                for i in range(TILE):
                    upper[i] += factors[0] * line[i]
                    lower[i] += factors[left_width] * line[i]
            for i in range(TILE):
                out[row * width + column + i] = upper[i]
            for i in range(TILE):
                out[(row + 1) * width + column + i] = lower[i]


cdef vectorised zero_small_values(
    float* restrict values, Py_ssize_t size, float limit, int* restrict kept,
) noexcept nogil:
    """Set to zero the values whose squares are at most `limit`, and count those that are `kept`.

    The first value is always kept, because it is the group's mean.
    """
    cdef float first = values[0], zero = 0
    cdef int count = first * first <= limit
    cdef Py_ssize_t i
    for i in range(size):
        count += values[i] * values[i] > limit
        values[i] = values[i] if values[i] * values[i] > limit else zero
    values[0], kept[0] = first, count


cdef vectorised invert_matrix(float* restrict matrix, Py_ssize_t size) noexcept nogil:
    """Invert a positive definite matrix in place, by Gauss-Jordan elimination.

    After each step the matrix is symmetric up to signs, so the pivot's column is read from its row.
    """
    cdef float column[2 * TILE]
    cdef float scaled[2 * TILE]
    cdef float part[TILE]
    cdef float inverse, factor, sign, one = 1
    cdef Py_ssize_t row, start
    cdef int i, pivot
    for pivot in range(size):
        inverse = one / matrix[pivot * size + pivot]
        for i in range(size):
            sign = -one if i < pivot else one
            factor = matrix[pivot * size + i]
            column[i] = -one if i == pivot else sign * factor
            scaled[i] = inverse * (one if i == pivot else factor)
            matrix[pivot * size + i] = 0
        for row in range(size):
            matrix[row * size + pivot] = 0
        for start in range(0, size, 32):
            for i in range(TILE):
                part[i] = scaled[start + i]
            for row in range(size):
                factor = column[row]
                for i in range(TILE):
                    matrix[row * size + start + i] -= factor * part[i]


cdef vectorised subtract_mean(
    float* restrict group, Py_ssize_t members, Py_ssize_t width, float* restrict mean,
) noexcept nogil:
    """Compute the `mean` of the rows, and subtract it from each."""
    cdef float sums[TILE]
    cdef float share = 1.0 / members
    cdef Py_ssize_t row, start
    cdef int i
    for start in range(0, width, 32):
        for i in range(TILE):
            sums[i] = 0
        for row in range(members):
            for i in range(TILE):
                sums[i] += share * group[row * width + start + i]
        for i in range(TILE):
            mean[start + i] = sums[i]
        for row in range(members):
            for i in range(TILE):
                group[row * width + start + i] -= sums[i]


cdef vectorised add_noise_to_gram(
    float* restrict matrix, const float* restrict noise, float constant, Py_ssize_t size,
) noexcept nogil:
    """Add `constant` to every entry, and `noise` to the diagonal.

    The diagonal also gets 10⁻⁵ of the trace, so that single precision is enough for the inverse.
    """
    cdef float trace = 0
    cdef Py_ssize_t i
    for i in range(size):
        trace += matrix[i * size + i]
    for i in range(size * size):
        matrix[i] += constant
    for i in range(size):
        matrix[i * size + i] += noise[i] + <float>1e-5 * trace


cdef vectorised convert_to_weights(
    float* restrict matrix, const float* restrict noise, float* restrict energy, Py_ssize_t size,
) noexcept nogil:
    """Turn a symmetric M into the weights I − diag(noise) M.

    `energy` gets each row's sum of squares, the factor by which it scales the noise variance.
    """
    cdef Py_ssize_t row, i
    for i in range(size):
        energy[i] = 0
    for row in range(size):
        for i in range(size):
            energy[i] += matrix[row * size + i] * matrix[row * size + i]
            matrix[row * size + i] *= -noise[row]
    for i in range(size):
        energy[i] = noise[i] * noise[i] * energy[i] + 2 * matrix[i * size + i] + 1
        energy[i] = max(energy[i], <float>1 / size)
        matrix[i * size + i] += 1


cdef struct Patch:
    const Py_ssize_t* lines  # where each line starts, from the patch's first pixel
    const float* window      # LINE values for each line: its taper, then zeros
    Py_ssize_t line_count, side, pixels, width


cdef vectorised gather_patches(
    float* restrict group, const float* restrict image, const Py_ssize_t* origins,
    Py_ssize_t members, const Patch* patch,
) noexcept nogil:
    # Each copy writes past the end of its line, and the next copy overwrites those values.
    cdef Py_ssize_t row, line
    for row in range(members):
        for line in range(patch.line_count):
            memcpy(group + row * patch.width + line * patch.side,
                   image + origins[row] + patch.lines[line], LINE * sizeof(float))
        memset(group + row * patch.width + patch.pixels, 0, TILE * sizeof(float))


cdef vectorised add_patch(
    float* restrict total, const float* restrict values, const float* restrict mean, float weight,
    const Patch* patch,
) noexcept nogil:
    cdef const float* restrict window = patch.window
    cdef Py_ssize_t line, source, target
    cdef int i
    for line in range(patch.line_count):
        source, target = line * patch.side, patch.lines[line]
        for i in range(LINE):
            total[target + i] += (
                weight * window[line * LINE + i] * (values[source + i] + mean[source + i]))


cdef class Filter:
    """Filters `groups` of patches of `noisy`, adding each result times a weight into `total`.

    `variance` and `weights` are indexed by a patch's first pixel. They are the patch's mean noise
    variance, and the sum of the weights with which it has been added. A patch consists of `side`
    consecutive pixels from each of the offsets in `lines`.
    """

    cdef const float[::1] noisy, variance
    cdef const Py_ssize_t[:, ::1] groups
    cdef float[::1] total, weights
    cdef float* scratch[4]
    cdef Patch patch
    cdef object arrays  # references that keep the pointers valid

    def __init__(self, noisy, variance, groups, const Py_ssize_t[::1] lines, Py_ssize_t side,
                 const float[:, ::1] window, total, weights):
        self.noisy, self.variance, self.groups = noisy, variance, groups
        self.total, self.weights = total, weights
        if len({len(array) for array in (noisy, variance, total, weights)}) > 1:
            raise ValueError("expected arrays of one length")
        if not 0 < side <= LINE or np.shape(window) != (len(lines), LINE) or np.min(lines) < 0:
            raise ValueError("expected short lines that follow the origin, and a window for each")
        if groups.shape[1] % 4 or not 0 < groups.shape[1] <= 2 * TILE:
            raise ValueError("expected 4, 8, ... or 64 patches in a group")
        if groups.min() < 0 or groups.max() + np.max(lines) + LINE > len(noisy):
            raise ValueError("a patch leaves the array")
        cdef Py_ssize_t pixels = side * len(lines), width = (pixels + TILE - 1) // TILE * TILE, i
        self.patch = Patch(&lines[0], &window[0, 0], len(lines), side, pixels, width)
        cdef float[:, ::1] space = np.zeros((4, (2 * TILE + 2) * max(width, 2 * TILE)), np.float32)
        self.arrays = lines, window, space
        for i in range(4):
            self.scratch[i] = &space[i, 0] + (-<size_t>&space[i, 0] % 64) // sizeof(float)

    def threshold(self, const float[:, :, ::1] within, const float[:, :, ::1] across):
        """Transform each group, and keep the coefficients whose squares exceed its mean `variance`.

        `within` is the transform of a patch's pixels, and `across` is that over a group's patches.
        Each holds an orthonormal basis, and then its transpose.
        """
        cdef Py_ssize_t members = self.groups.shape[1], group, row, origin
        cdef Py_ssize_t width = self.patch.width, pixels = self.patch.pixels
        if np.shape(within) != (2, width, width) or np.shape(across) != (2, members, members):
            raise ValueError("the bases do not fit the groups")
        cdef float* values = self.scratch[0]
        cdef float* partial = self.scratch[1]
        cdef float* zeros = self.scratch[2]
        cdef float variance
        cdef int kept
        with nogil:
            for group in range(self.groups.shape[0]):
                gather_patches(values, &self.noisy[0], &self.groups[group, 0], members, &self.patch)
                multiply(partial, values, &within[1, 0, 0], members, pixels, width, width)
                multiply(values, &across[0, 0, 0], partial, members, members, members, width)
                variance = 0
                for row in range(members):
                    variance += self.variance[self.groups[group, row]] / members
                zero_small_values(values, members * width, variance, &kept)
                multiply(partial, &across[1, 0, 0], values, members, members, members, width)
                multiply(values, partial, &within[0, 0, 0], members, pixels, width, width)
                for row in range(members):
                    origin = self.groups[group, row]
                    add_patch(&self.total[origin], values + row * width, zeros,
                              <float>1 / kept, &self.patch)
                    self.weights[origin] += <float>1 / kept

    def regress(self, const float[::1] pilot):
        """Replace each patch by the weighted mean of its group that would be best for `pilot`.

        Let Y be the noisy patches and X the pilot's, each minus the group's mean patch. Let D be
        diagonal, with each patch's noise variance summed over its pixels. The result is the mean
        patch plus Y − D (X Xᵀ + D)⁻¹ Y. A constant is added to X Xᵀ, so that the weights for each
        patch sum to nearly 1.
        """
        cdef Py_ssize_t members = self.groups.shape[1], group, row, origin, i
        cdef Py_ssize_t width = self.patch.width, pixels = self.patch.pixels
        if members % TILE or pilot.shape[0] != self.noisy.shape[0]:
            raise ValueError("expected whole tiles of patches, and a pilot as long as the image")
        cdef float* values = self.scratch[0]
        cdef float* other = self.scratch[1]
        cdef float* mixing = self.scratch[2]
        cdef float* mean = self.scratch[3]
        cdef float noise[2 * TILE]
        cdef float energy[2 * TILE]
        cdef float constant
        with nogil:
            for group in range(self.groups.shape[0]):
                gather_patches(values, &pilot[0], &self.groups[group, 0], members, &self.patch)
                subtract_mean(values, members, width, mean)
                constant = 0
                for row in range(members):
                    noise[row] = pixels * self.variance[self.groups[group, row]]
                    constant += noise[row]
                for i in range(pixels):
                    for row in range(members):
                        other[i * members + row] = values[row * width + i]
                multiply(mixing, values, other, members, pixels, width, members)
                add_noise_to_gram(mixing, noise, constant, members)
                invert_matrix(mixing, members)
                convert_to_weights(mixing, noise, energy, members)
                gather_patches(values, &self.noisy[0], &self.groups[group, 0], members, &self.patch)
                subtract_mean(values, members, width, mean)
                multiply(other, mixing, values, members, members, members, width)
                for row in range(members):
                    origin = self.groups[group, row]
                    add_patch(&self.total[origin], other + row * width, mean,
                              1 / energy[row], &self.patch)
                    self.weights[origin] += 1 / energy[row]
