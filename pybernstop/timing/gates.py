"""The mean lifetime and the background, from the photons in a few time gates.

Near a lifetime τ, the fractions of the photons in the gates are those of one exponential, plus
small changes: of the lifetime, of the background, of time zero, and by the admixture of other
lifetimes. Generalised least squares gives the weights on the gates that measure one such change.
They are tabulated for a grid of τ, so a lifetime never leaves that grid. Times are in bins.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pybernstop._checks import Floats
from pybernstop.timing.instrument import Instrument

_GATES = 14
_ROWS = 65  # the lifetimes in the tables, from a tenth of a bin to one period
_LONGEST_ADMIXED = 0.4  # in periods; a longer decay cannot be told from background
_MIXING = 5  # an admixed fraction's standard deviation, over the channel's breadth (empirical)
_SHIFT = 0.1  # how far time zero may vary over an image, in σ of the response
_PENALTY = 0.06  # the log likelihood lost if √N of N photons have e times their class's lifetime
_BACKGROUND_ERROR = 0.01  # how closely the channel's background can be expected to fit a pixel
# The weights that measure the background are solved for at least this many photons. With fewer,
# they would take the tail of a mixture for background.
_BACKGROUND_PHOTONS = 2e3
_LEAST_BACKGROUND = 0.003  # always assumed in the noise, so that no late photon has a large weight
_LARGE = 1e3  # a variance this large leaves a change unconstrained
_CHUNK = 2**12  # pixels at a time, so that they stay in the cache


@dataclass(frozen=True, eq=False)
class Gates:
    """A channel's time gates, and a model of what falls in them, with a row for each lifetime.

    Attributes
    ----------
    members
        (gates, recorded bins): 1 where a live bin is in a gate.
    even
        The fractions of a background that is constant in time.
    decays, slopes, shifts
        The fractions for each of the `lifetimes`, their derivative by log τ, and their change when
        time zero moves by the σ of the response.
    mixing, timing
        The covariances of the fractions that come from mixtures, and from the error of time zero.
    dark, afterpulses
        The background's counts for each unit of exposure, and for each photon.
    background, background_error
        Its fraction of all the channel's photons, and the standard error of that.
    rate
        The count rate of the pixel that a typical photon is in.
    """

    instrument: Instrument
    members: Floats
    even: Floats
    lifetimes: Floats
    decays: Floats
    slopes: Floats
    shifts: Floats
    mixing: Floats
    timing: Floats
    dark: float = 0.0
    afterpulses: float = 0.0
    rate: float = 0.0
    background: float = 0.1
    background_error: float = 0.0


def choose_gates(instrument: Instrument) -> Gates:
    """Three gates across the rise, then ever wider ones. `fit_background` completes the model."""
    bins, sigma = len(instrument.response), instrument.sigma
    later = 4.5 * sigma + (bins - 4.5 * sigma) * (np.arange(_GATES - 3) / (_GATES - 3)) ** 2
    edges = np.r_[1.5 * sigma, 3 * sigma, later]
    gate = np.searchsorted(edges, (instrument.delays + 3 * sigma) % bins)
    members = 1.0 * ((gate == np.unique(gate[instrument.live])[:, None]) & instrument.live)

    lifetimes = np.geomspace(0.1, bins, _ROWS)
    step = np.log(10 * bins) / (_ROWS - 1)  # in log τ
    decays, early, late = (
        instrument.compute_decays(lifetimes, delay)[:, instrument.phases] @ members.T
        for delay in (0, -sigma / 2, sigma / 2)
    )
    slopes = np.gradient(decays, step, axis=0)
    ratios = lifetimes / lifetimes[:, None]
    recorded = decays.sum(1, keepdims=True) + 1e-9
    # Admixing another lifetime changes the fractions. The residuals are the part of that change
    # that the new mean lifetime does not explain. Lifetimes far from the mean have smaller amounts.
    amounts = np.exp(-(np.log(ratios) ** 2) / 2) * (lifetimes < _LONGEST_ADMIXED * bins) / recorded
    residuals = decays - decays[:, None] - (ratios - 1)[..., None] * slopes[:, None]
    mixing = step * np.einsum("rl,rlg,rlh->rgh", amounts**2, residuals, residuals)
    decays, slopes, shifts = np.array([decays, slopes, late - early]) / recorded
    even = members.sum(1) / members.sum()
    timing = _multiply_outer(shifts * instrument.zero_error / sigma)
    return Gates(instrument, members, even, lifetimes, decays, slopes, shifts, mixing, timing)


def fit_background(gates: Gates, counts: Floats, exposure: Floats) -> Gates:
    """The `gates`, with the channel's background and the breadth of its mixtures fitted.

    Each row of `counts` holds the gates of a class of pixels, and may be any mixture of lifetimes.
    A long decay looks much like background, so lifetimes above the class's mean have a penalty.
    Only their exact shapes tell the two apart, so the penalty grows with the instrument's misfit.
    """
    from scipy.linalg import block_diag
    from scipy.optimize import nnls

    photons, total = counts.sum(1), counts.sum()
    shift = gates.shifts[_ROWS * 2 // 3]  # for a typical lifetime; each class may have either sign
    # A rough mean lifetime for each class, from weights that ignore the background.
    rows = _find_rows(gates, _solve_weights(gates, 100, gates.slopes, gates.even), counts)
    ratios = gates.lifetimes / _interpolate_lifetimes(gates, rows)[:, None]
    penalty = np.pad(np.log(ratios).clip(0) ** 2, [(0, 0), (0, 2)])
    penalty *= _PENALTY * np.sqrt(1 / total + gates.instrument.misfit)
    mixtures = block_diag(*[np.c_[gates.decays.T, shift, -shift]] * len(counts))
    backgrounds = np.kron([exposure / exposure.sum(), photons / total], gates.even).T
    weights = 1 / np.sqrt(counts.ravel() + 1)
    values = np.ravel(counts + np.minimum(counts, 1))  # unbiased with these weights (Mighell, 1999)
    # One more equation, (penalty·x/L + L)² with a large L, adds the penalty as a linear term.
    columns = np.c_[mixtures, backgrounds] * weights[:, None], np.r_[penalty.ravel(), 0, 0] / _LARGE
    amounts = nnls(np.vstack(columns), np.r_[values * weights, -_LARGE], maxiter=10**5)[0]

    spectra = amounts[:-2].reshape(penalty.shape)[:, :-2] + 1e-9
    # The breadth is 0 for one exponential, and 0.12 for equal parts of 1 and 4 ns.
    breadth = np.average(((ratios - 1) / (ratios + 1)) ** 2, weights=spectra)
    level = min(amounts[-2:].sum() / total, 0.9)
    gates = replace(
        gates, mixing=gates.mixing * min(0.01 + (_MIXING * breadth) ** 2, 0.5), background=level
    )
    background_weights = _solve_weights(gates, total, gates.even, gates.slopes)
    fractions = counts / photons[:, None]
    _, noise, bias = _apply_weights(gates, background_weights, rows, fractions, photons, level)
    dark, afterpulses = amounts[-2:] / (exposure.sum(), total)
    rate = np.average(photons / exposure, weights=photons)
    error = np.sum(1 / (noise**2 + bias**2)) ** -0.5
    return replace(gates, dark=dark, afterpulses=afterpulses, rate=rate, background_error=error)


def estimate_lifetimes(gates: Gates, sums: Floats, photons: Floats, typical: float) -> Floats:
    """The mean lifetimes and their standard errors, each from so many `photons`.

    The first axis of `sums` holds the gates and then the exposure of a pixel or a region, times any
    factor. Where these clearly disagree with the channel's background, it is fitted again.
    The weights balance noise against bias on mixtures, for a `typical` number of photons.
    """
    # More photons do not help once their shot noise is below twice the model's relative error.
    typical = min(typical, 1 / (4 * gates.instrument.misfit + 1e-12))
    weights = _solve_weights(gates, typical, gates.slopes, gates.decays)
    without_background = _solve_weights(gates, typical, gates.slopes, gates.even)
    background_weights = _solve_weights(
        gates, max(typical, _BACKGROUND_PHOTONS), gates.even, gates.slopes
    )
    count = photons.ravel()
    per_photon = (sums / (sums[:-1].sum(0) + 1e-30)).reshape(len(sums), -1).T
    fractions, exposure = per_photon[:, :-1], per_photon[:, -1]
    level = np.minimum(gates.afterpulses + gates.dark * exposure, 1)  # the background's fraction

    rows = _find_rows(gates, without_background, fractions)
    own, noise, bias = _apply_weights(gates, background_weights, rows, fractions, count, level)
    variance = noise**2 + bias**2
    # The level moves towards the pixel's own if the two differ by over three standard errors, or if
    # they differ by over √2 in most pixels.
    squares = (own - level) ** 2 / (variance + _BACKGROUND_ERROR**2 + gates.instrument.misfit)
    refitted = 1 - 1 / np.maximum(squares / 9, max(np.median(squares) / 2, 1)) ** 2
    level = np.clip(level + refitted * (own - level), 0, 0.99)

    rows = _find_rows(gates, weights, fractions - np.outer(level, gates.even))
    _, noise, bias = _apply_weights(gates, weights, rows, fractions, count, level)
    level_error = np.sqrt(refitted * variance + gates.background_error**2)
    # A mixture biases the lifetime directly and through the background, both in one direction, so
    # those two errors add linearly. Shot noise is independent of them.
    bias += level_error * abs(np.interp(rows, np.arange(_ROWS), weights @ gates.even))
    lifetimes = _interpolate_lifetimes(gates, rows)
    error = np.minimum(lifetimes * np.hypot(noise, bias) / (1 - level), gates.lifetimes[-1])
    return np.reshape([lifetimes, error], (2, *photons.shape))


def _solve_weights(gates: Gates, photons: float, wanted: Floats, ignored: Floats) -> Floats:
    """For each row, the weights that give 1 for the `wanted` change and 0 for the `ignored` one."""
    signal = 1 - gates.background
    wanted = np.broadcast_to(wanted, gates.decays.shape)
    noise = (
        signal * gates.decays + (gates.background + _LEAST_BACKGROUND) * gates.even
    ) / signal**2
    covariance = noise[:, None] * np.eye(len(gates.even)) / photons + gates.mixing + gates.timing
    covariance += _multiply_outer(_SHIFT * gates.shifts) + _LARGE * (
        _multiply_outer(gates.decays) + _multiply_outer(ignored)
    )
    weights = np.linalg.solve(covariance, wanted[..., None])[..., 0]
    return np.asarray(weights / (np.vecdot(weights, wanted)[:, None] + 1e-30))


def _apply_weights(
    gates: Gates,
    table: Floats,
    rows: Floats,
    fractions: Floats,
    photons: Floats,
    level: Floats | float,
) -> tuple[Floats, Floats, Floats]:
    """The `fractions` summed with the weights in these `rows` of the `table`, and two errors.

    They are fractions of so many `photons`, of which the fraction `level` is background. The first
    error is their shot noise. The second is the typical bias from mixtures and from time zero.
    """
    row, squares = np.rint(rows).astype(int), table**2
    noise = (1 - level) * np.vecdot(squares, gates.decays)[row]
    noise += level * (squares @ gates.even)[row]
    noise = np.maximum(noise, np.vecdot(squares[row], fractions)) / photons
    bias = np.einsum("rg,rgh,rh->r", table, gates.mixing + gates.timing, table)[row]
    return np.vecdot(table[row], fractions), np.sqrt(noise), (1 - level) * np.sqrt(abs(bias))


def _find_rows(gates: Gates, weights: Floats, signal: Floats) -> Floats:
    """The fractional row at which the weighted sum falls through 0.

    If it does so more than once, the row is that with the highest quasi-likelihood.
    """
    scores = weights / (np.vecdot(weights**2, gates.decays + gates.even)[:, None] + 1e-30)
    running = scores.cumsum(0)[:-1].T  # the integral of the score is the quasi-likelihood
    parts = np.array_split(signal, len(signal) // _CHUNK + 1)
    row = np.concatenate([(part @ running).argmax(1) for part in parts])
    above = np.maximum(np.vecdot(weights[row], signal), 0)
    below = np.minimum(np.vecdot(weights[row + 1], signal), -1e-30)
    return np.asarray(row + above / (above - below))


def _interpolate_lifetimes(gates: Gates, rows: Floats) -> Floats:
    return np.asarray(gates.lifetimes[0] * (gates.lifetimes[1] / gates.lifetimes[0]) ** rows)


def _multiply_outer(rows: Floats) -> Floats:
    return rows[..., None] * rows[..., None, :]
