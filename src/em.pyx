"""The pixelwise parts of an EM step with momentum, which solvers/em.py explains."""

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
    floating* restrict image, floating* restrict extrapolated, const floating* restrict ratios,
    const floating* restrict scale, const floating* restrict base, const floating* restrict lower,
    floating momentum, Py_ssize_t n,
) noexcept nogil:
    cdef floating new, change, one = 1, half = 0.5
    cdef Py_ssize_t i
    for i in range(n):
        new = extrapolated[i] * max(ratios[i], <floating>0) * scale[i] + base[i]
        new = max(new, lower[i])
        change = min(max(new / image[i], half), one + one) - one
        extrapolated[i] = new + momentum * change * new
        image[i] = new


def divide_counts(floating[::1] signal, const floating[::1] counts, const floating[::1] offset):
    """Replace `signal` by counts/(signal + offset). A signal that rounded below 0 counts as 0."""
    cdef Py_ssize_t n = signal.shape[0]
    if not 0 < n == counts.shape[0] == offset.shape[0]:
        raise ValueError("expected arrays of one size")
    with nogil:
        divide_run(&signal[0], &counts[0], &offset[0], n)


def update_image(
    floating[::1] image, floating[::1] extrapolated, const floating[::1] ratios,
    const floating[::1] scale, const floating[::1] base, const floating[::1] lower,
    double momentum,
):
    """Set `image` to extrapolated·ratios·scale + base, but at least `lower`.

    Then set `extrapolated` to image·(1 + momentum·(f − 1)). f is the new image over the old one,
    clipped to [1/2, 2] so that pixels stay positive.
    """
    cdef Py_ssize_t n = image.shape[0]
    if n == 0 or {len(extrapolated), len(ratios), len(scale), len(base), len(lower)} != {n}:
        raise ValueError("expected arrays of one size")
    with nogil:
        update_run(&image[0], &extrapolated[0], &ratios[0], &scale[0], &base[0], &lower[0],
                   <floating>momentum, n)
