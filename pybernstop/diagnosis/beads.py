"""Point-spread functions from images of beads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, as_finite, as_shape, check_size
from pybernstop.model.psf import MAX_PSF_PIXELS, measure_core

_MOST_BEADS = 100  # more would take memory, and hardly lower the noise
_WIDEST_BEAD = 1.2  # times the usual width; a wider spot is a pair of beads, or is saturated
_DEFAULT_RADIUS = 12  # of the PSF's array, in σ of a bead


def psf_from_beads(stack: ArrayLike, *, shape: Sequence[int] | None = None) -> Floats:
    """The PSF that an image or a stack of sub-resolution beads shows, for `reconstruct`.

    The floor, which is the camera's offset plus any uniform background, is subtracted. Each bead is
    centred to a fraction of a pixel and scaled to the same brightness, and the PSF is their median.
    It is 0 where its wings are below the noise.

    Beads are left out if they touch the edge, have under a fifth of the brightest one's height, or
    are a fifth wider than most, as pairs and saturated beads are. The size of the beads themselves
    stays in the PSF, so use beads that are well below the resolution.

    Parameters
    ----------
    stack
        (Y, X) or (Z, Y, X), with the same pixel size as the data. Most of it must be background.
    shape
        That of the PSF. By default it reaches 12 σ from the centre, if the stack is that large.

    Returns
    -------
    psf
        Centred at index ``size // 2``, with a sum of 1.

    Examples
    --------
    >>> y, x = np.indices((40, 40))
    >>> bead = 100 + 5000 * np.exp(-((y - 12.3) ** 2 + (x - 25) ** 2) / 4)
    >>> psf = psf_from_beads(np.random.default_rng(0).poisson(bead), shape=(9, 9))
    >>> round(float(psf[4, 4]), 2)
    0.08
    """
    from scipy import ndimage

    values: Floats = as_finite("stack", stack)
    if values.ndim not in (2, 3) or (shape is not None and len(shape) != values.ndim):
        raise ValueError("stack must have the axes (Y, X) or (Z, Y, X), and shape the same ones")
    values = _subtract_floor(values)
    centres, widths, heights = _find_beads(values)
    usual_width = np.median(widths, axis=0)
    relative_widths = (widths / usual_width).max(axis=1)
    single = np.flatnonzero(relative_widths < _WIDEST_BEAD * relative_widths.min())[:_MOST_BEADS]
    reach = np.minimum(
        np.ceil(_DEFAULT_RADIUS * usual_width).astype(int), (np.array(values.shape) - 1) // 2
    )
    sides = as_shape((2 * reach + 1).tolist() if shape is None else shape)
    check_size("the psf", sides, MAX_PSF_PIXELS)
    spline = ndimage.spline_filter(values)
    beads = [_cut_out(spline, centres[i], sides, np.nan) / heights[i] for i in single]
    return _remove_noise(np.nanmedian(np.where(np.isnan(beads).all(axis=0), 0, beads), axis=0))


def centre_bead(bead: Floats) -> Floats:
    """The raw image of one `bead` as a PSF of the same shape: centred, and without its floor."""
    from scipy.ndimage import spline_filter

    values = _subtract_floor(bead)
    centre, _ = measure_core(_remove_noise(values))
    return _remove_noise(_cut_out(spline_filter(values), centre, bead.shape, 0))


def _subtract_floor(values: Floats) -> Floats:
    """The values less the median of each plane, after a little smoothing.

    A camera's offset drifts from plane to plane, but by less than its noise. A larger rise
    in a plane's median is light from out of focus, and is not subtracted.
    """
    from scipy.ndimage import uniform_filter

    plane = (-2, -1)[-values.ndim :]
    smooth = uniform_filter(values, 5, axes=plane)
    levels = np.median(smooth, plane, keepdims=True)
    return np.asarray(values - np.minimum(levels, levels.min() + _measure_noise(values - levels)))


def _measure_noise(values: Floats) -> float:
    """The standard deviation of noise about 0, from the negative values, where no bead is."""
    return float(np.sqrt(np.sum(np.minimum(values, 0) ** 2) / max(np.sum(values < 0), 1)))


def _find_beads(values: Floats) -> tuple[Floats, Floats, Floats]:
    """The centre, the σ along each axis, and the height of each bead that is clear of the edge."""
    from scipy import ndimage

    smooth = ndimage.uniform_filter(values, 3)
    without_hot_pixels = ndimage.grey_opening(values, (2,) * values.ndim)
    spots = ndimage.uniform_filter(without_hot_pixels, 3)
    # A bead has at least a fifth of the brightest one's height, and six times the noise.
    labels, _ = ndimage.label(spots > max(spots.max() / 5, 6 * _measure_noise(smooth)))
    boxes = [[(side.start, side.stop) for side in box] for box in ndimage.find_objects(labels)]
    first, last = np.reshape(boxes, (-1, values.ndim, 2)).transpose(2, 0, 1)
    inside = np.all((first > 0) & (last < values.shape), axis=1)
    if not inside.any():
        raise ValueError("stack shows no bead that stands out of the noise, away from its edges")
    # All are measured in windows of one size, so that a close neighbour makes a bead seem wide.
    reach = np.median(last - first, axis=0).astype(int)
    found = []
    for middle in (first + last)[inside] // 2:
        corner = np.maximum(middle - reach, 0)
        window = smooth[tuple(map(slice, corner, middle + reach + 1))]
        centre, width = measure_core(window)
        found.append((corner + centre, width, window.max()))
    centres, widths, heights = map(np.array, zip(*found, strict=True))
    return centres, widths, heights


def _cut_out(spline: Floats, centre: Floats, shape: tuple[int, ...], outside: float) -> Floats:
    """The values around a fractional `centre`, from their cubic `spline`'s coefficients."""
    from scipy.ndimage import map_coordinates

    places = (np.indices(shape).T + centre - np.array(shape) // 2).T
    return np.asarray(map_coordinates(spline, places, cval=outside, prefilter=False))


def _remove_noise(bead: Floats) -> Floats:
    """The part of a `bead` that is significant and joined to its peak, with a sum of 1.

    Clipping at 0 alone would leave the positive half of the noise as a new floor. Faint wings are
    significant only when they are averaged more widely, and are kept as that average.
    """
    from scipy.ndimage import label, uniform_filter

    fine = uniform_filter(bead, 3)
    threshold = 3 * _measure_noise(fine)
    bright = fine > threshold
    wings = uniform_filter(bead * ~bright, 7)
    wing_threshold = threshold * (3 / 7) ** (bead.ndim / 2)  # the wider mean has less noise
    light = np.where(bright, bead, wings * (wings > wing_threshold))
    parts, _ = label(bright | (light > 0))
    light = np.maximum(light, 0) * (parts == parts.flat[fine.argmax()])
    return np.asarray(light / light.sum())
