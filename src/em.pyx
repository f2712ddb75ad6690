"""The pixelwise parts of an accelerated EM step: after the operator, and after its adjoint."""

from cython cimport floating
from simd cimport vectorised


cdef vectorised divide_run(
    floating* restrict signal, const floating* restrict counts, const floating* restrict offset,
    Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        signal[i] = counts[i] / (max(signal[i], <floating>0) + offset[i])


cdef vectorised update_run(
    floating* restrict image, floating* restrict ahead, const floating* restrict ratios,
    const floating* restrict scale, const floating* restrict base, const floating* restrict lower,
    floating momentum, Py_ssize_t n,
) noexcept nogil:
    cdef floating new, change, one = 1, half = 0.5
    cdef Py_ssize_t i
    for i in range(n):
        new = ahead[i] * max(ratios[i], <floating>0) * scale[i] + base[i]
        new = max(new, lower[i])
        change = min(max(new / image[i], half), one + one) - one
        ahead[i] = new + momentum * change * new
        image[i] = new


def divide(floating[::1] signal, const floating[::1] counts, const floating[::1] offset):
    """Replace `signal` by counts/(signal + offset). Its negative rounding errors count as 0."""
    cdef Py_ssize_t n = signal.shape[0]
    if not 0 < n == counts.shape[0] == offset.shape[0]:
        raise ValueError("expected arrays of one size")
    with nogil:
        divide_run(&signal[0], &counts[0], &offset[0], n)


def update(
    floating[::1] image, floating[::1] ahead, const floating[::1] ratios,
    const floating[::1] scale, const floating[::1] base, const floating[::1] lower,
    double momentum,
):
    """Set `image` to ahead·ratios·scale + base, but at least `lower`, and extrapolate `ahead`.

    The step is extrapolated as a factor, between 1/2 and 2, so that pixels stay positive.
    """
    cdef Py_ssize_t n = image.shape[0]
    if n == 0 or {len(ahead), len(ratios), len(scale), len(base), len(lower)} != {n}:
        raise ValueError("expected arrays of one size")
    with nogil:
        update_run(&image[0], &ahead[0], &ratios[0], &scale[0], &base[0], &lower[0],
                   <floating>momentum, n)
