"""`diagnose`, which gives the bad pixels, the noise and the PSF that `reconstruct` would use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Seed
from pybernstop._threads import with_one_blas_thread
from pybernstop.diagnosis.examining import apply_findings, diagnose_signals, screen_pixels
from pybernstop.diagnosis.findings import Diagnosis
from pybernstop.inputs.axes import Stack
from pybernstop.inputs.noise import Noise
from pybernstop.inputs.preparation import Axes
from pybernstop.reconstruction import prepare_call


@with_one_blas_thread
def diagnose(
    counts: ArrayLike,
    trials: ArrayLike | None = None,
    *,
    noise: Noise | str = "auto",
    dispersion: float | str = "auto",
    exposure: ArrayLike | None = None,
    background: ArrayLike = 0.0,
    psf: ArrayLike | None = None,
    boundary: str = "reflect",
    operator: Any = None,
    shape: int | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    axes: Axes = None,
    workers: int | None = None,
    rng: Seed = 0,
) -> Diagnosis:
    """Find the bad pixels and the noise model of a data set, and check its PSF.

    These are the findings that `reconstruct` uses by default. The frames and planes of a channel
    share one model,

        variance = gain·(μ − offset) + read² + (μ − offset)²/dispersion,

    which is fitted to the differences between successive frames, or else to the finest detail of
    one. Whole numbers are taken for photon counts unless their variance clearly rules that out.

    Parameters
    ----------
    counts, trials, exposure, background, mask, axes
        As for `reconstruct`. Only a sample of a Dask array is read now, and its mask is lazy.
    noise, dispersion, psf, boundary, operator, shape, workers, rng
        As for `reconstruct`. A noise or a dispersion that is given is kept.

    Returns
    -------
    Diagnosis
        Print it, plot it with `plots.plot_diagnosis`, or pass its `options` on.

    Examples
    --------
    >>> photons = np.random.default_rng(0).poisson(np.linspace(1, 30, 64), (6, 64, 64))
    >>> frames = np.rint(100 + 4.3 * photons + np.random.default_rng(1).normal(0, 2, photons.shape))
    >>> frames[:, :, 20] = 0
    >>> found = diagnose(frames)
    >>> round(found.noise.gain), bool(found.mask[:, :, 20].all()), sorted(found.options)
    (4, True, ['mask', 'noise'])
    """
    data, options = prepare_call(
        counts,
        trials,
        noise=noise,
        dispersion=dispersion,
        exposure=exposure,
        background=background,
        psf=psf,
        boundary=boundary,
        operator=operator,
        shape=shape,
        mask=mask,
        axes=axes,
        workers=workers,
        rng=rng,
    )
    if data.lazy and operator is None:
        from pybernstop.tiling import diagnose_lazily

        found, left_out = diagnose_lazily(data, options)
    else:
        signals = data.pixels()
        found = diagnose_signals(signals, data.stack, options)
        screened = (
            screen_pixels(signals.part(i), apply_findings(x, options))
            for i, x in np.ndenumerate(found)
        )
        left_out = data.stack.join([pixels.ignored for pixels in screened], bool)
    return _join_channels(found, data.stack, data.label_map(left_out, attributes=False))


def _join_channels(found: NDArray[Any], stack: Stack, mask: Any) -> Diagnosis:
    """One diagnosis of the whole array, from that of each signal."""
    masks = mask.data if hasattr(mask, "dims") else mask
    channels: list[Diagnosis] = []
    # Signals share a diagnosis along whole axes or not at all, so slices select those that do.
    for own in dict.fromkeys(found.flat):
        index = tuple(slice(i.min(), i.max() + 1) for i in np.argwhere(found == own).T)
        channels.append(replace(own, mask=masks.transpose(stack.order)[index]))
    whole = replace(channels[0], mask=mask, dispersion=min(own.dispersion for own in channels))
    if any(own.noise != whole.noise for own in channels):
        table = np.array([[value for _, value in own.noise.items()] for own in found.flat]).T
        table = table.reshape(-1, *stack.outer, *[1] * len(stack.axes))
        whole = replace(whole, noise=Noise(*(x.transpose(np.argsort(stack.order)) for x in table)))
    return replace(whole, channels=tuple(channels), alternative={}) if channels[1:] else whole
