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

_GATES, _ROWS = 14, 65
_LONGEST_ADMIXED = 0.4  # in periods
_MIXING = 5  # an admixed fraction's standard deviation, over the channel's breadth (empirical)
_SHIFT = 0.1  # how far time zero may vary over an image, in σ of the response
_PENALTY = 0.06  # in log likelihood, for √N of N photons at e times their class's lifetime
_BACKGROUND_ERROR = 0.01  # how closely the channel's background can be expected to fit a pixel
_LEVEL_PHOTONS = 2e3  # weights for fewer would take the tail of a mixture for background
_FREE = 1e3  # so large a number leaves a change unconstrained
_CHUNK = 2**12  # pixels at a time: they stay in the cache


@dataclass(frozen=True, eq=False)
class Gates:
    """A channel's time gates, and a model of what falls in them, with a row for each lifetime.

    Attributes
    ----------
    members
        (gates, recorded bins): 1 where a live bin is in a gate.
    even
        The fractions of a background that is even in time.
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
    """Three gates across the rise, and then ever wider ones. The background is yet to be fitted."""
    bins, sigma = len(instrument.response), instrument.sigma
    later = 4.5 * sigma + (bins - 4.5 * sigma) * (np.arange(_GATES - 3) / (_GATES - 3)) ** 2
    edges = np.r_[1.5 * sigma, 3 * sigma, later]
    gate = np.searchsorted(edges, (instrument.delays + 3 * sigma) % bins)
    members = 1.0 * ((gate == np.unique(gate[instrument.live])[:, None]) & instrument.live)

    lifetimes, step = np.geomspace(0.1, bins, _ROWS), np.log(10 * bins) / (_ROWS - 1)
    decays, early, late = (
        instrument.compute_decays(lifetimes, delay)[:, instrument.phases] @ members.T
        for delay in (0, -sigma / 2, sigma / 2)
    )
    slopes, ratios = np.gradient(decays, step, axis=0), lifetimes / lifetimes[:, None]
    recorded = decays.sum(1, keepdims=True) + 1e-9
    # What admixing another lifetime does to the fractions, beyond what it does to the mean. The
    # further that lifetime is from the mean, the less of it is expected.
    amounts = np.exp(-(np.log(ratios) ** 2) / 2) * (lifetimes < _LONGEST_ADMIXED * bins) / recorded
    bends = decays - decays[:, None] - (ratios - 1)[..., None] * slopes[:, None]
    mixing = step * np.einsum("rl,rlg,rlh->rgh", amounts**2, bends, bends)
    decays, slopes, shifts = np.array([decays, slopes, late - early]) / recorded
    even, timing = members.sum(1) / members.sum(), _outer(shifts * instrument.zero_error / sigma)
    return Gates(instrument, members, even, lifetimes, decays, slopes, shifts, mixing, timing)


def fit_background(gates: Gates, counts: Floats, exposure: Floats) -> Gates:
    """The model, with a channel's background, and with mixtures as broad as the channel's are.

    Each row of `counts` holds the gates of a class of pixels, and may be any mixture of lifetimes.
    A long decay looks much like background, so lifetimes above the class's mean have a penalty.
    Only their exact shapes tell the two apart, so the penalty grows with the instrument's misfit.
    """
    from scipy.linalg import block_diag
    from scipy.optimize import nnls

    photons, total, shift = counts.sum(1), counts.sum(), gates.shifts[_ROWS * 2 // 3]
    place = _find_rows(gates, _solve_weights(gates, 100, gates.slopes, gates.even), counts)
    ratios = gates.lifetimes / _to_lifetimes(gates, place)[:, None]
    penalty = np.pad(np.log(ratios).clip(0) ** 2, [(0, 0), (0, 2)])
    penalty *= _PENALTY * np.sqrt(1 / total + gates.instrument.misfit)
    mixtures = block_diag(*[np.c_[gates.decays.T, shift, -shift]] * len(counts))
    backgrounds = np.kron([exposure / exposure.sum(), photons / total], gates.even).T
    weights = 1 / np.sqrt(counts.ravel() + 1)
    values = np.ravel(counts + np.minimum(counts, 1))  # unbiased with these weights (Mighell, 1999)
    # One more equation, with a distant target, adds the penalty as a linear term.
    columns = np.c_[mixtures, backgrounds] * weights[:, None], np.r_[penalty.ravel(), 0, 0] / _FREE
    amounts = nnls(np.vstack(columns), np.r_[values * weights, -_FREE], maxiter=10**5)[0]

    spectra = amounts[:-2].reshape(penalty.shape)[:, :-2] + 1e-9
    # Equal parts of 1 and 4 ns have a breadth of 0.12.
    breadth = np.average(((ratios - 1) / (ratios + 1)) ** 2, weights=spectra)
    level = min(amounts[-2:].sum() / total, 0.9)
    gates = replace(
        gates, mixing=gates.mixing * min(0.01 + (_MIXING * breadth) ** 2, 0.5), background=level
    )
    levels = _solve_weights(gates, total, gates.even, gates.slopes)
    variance = _measure(gates, levels, place, counts / photons[:, None], photons, level)[1]
    dark, afterpulses = amounts[-2:] / (exposure.sum(), total)
    rate, error = np.average(photons / exposure, weights=photons), np.sum(1 / variance) ** -0.5
    return replace(gates, dark=dark, afterpulses=afterpulses, rate=rate, background_error=error)


def estimate_lifetimes(gates: Gates, sums: Floats, photons: Floats, typical: float) -> Floats:
    """The mean lifetimes and their standard errors, each from so many `photons`.

    The first axis of `sums` holds the gates and then the exposure of a pixel or a region, times any
    factor. One that clearly contradicts the channel's background gets a background of its own.
    The weights balance noise against bias on mixtures, for a `typical` number of photons.
    """
    # More photons bring nothing once their shot noise is below twice the misfit of the model.
    typical = min(typical, 1 / (4 * gates.instrument.misfit + 1e-12))
    weights = _solve_weights(gates, typical, gates.slopes, gates.decays)
    without_background = _solve_weights(gates, typical, gates.slopes, gates.even)
    levels = _solve_weights(gates, max(typical, _LEVEL_PHOTONS), gates.even, gates.slopes)
    shares, count = (sums / (sums[:-1].sum(0) + 1e-30)).reshape(len(sums), -1).T, photons.ravel()
    seen, level = shares[:, :-1], np.minimum(gates.afterpulses + gates.dark * shares[:, -1], 1)

    place = _find_rows(gates, without_background, seen)
    own, variance = _measure(gates, levels, place, seen, count, level)
    # A pixel's own is used beyond three standard errors, or if most pixels are beyond √2.
    squares = (own - level) ** 2 / (variance + _BACKGROUND_ERROR**2 + gates.instrument.misfit)
    kept = 1 - 1 / np.maximum(squares / 9, max(np.median(squares) / 2, 1)) ** 2
    level = np.clip(level + kept * (own - level), 0, 0.99)

    place = _find_rows(gates, weights, seen - np.outer(level, gates.even))
    # The two errors add linearly, because a mixture biases both in the same direction.
    error = np.sqrt(kept * variance + gates.background_error**2)
    error *= abs(np.interp(place, np.arange(_ROWS), weights @ gates.even))
    error += np.sqrt(_measure(gates, weights, place, seen, count, level)[1])
    lifetimes = _to_lifetimes(gates, place)
    error = np.minimum(lifetimes * error / (1 - level), gates.lifetimes[-1])
    return np.reshape([lifetimes, error], (2, *photons.shape))


def _solve_weights(gates: Gates, photons: float, wanted: Floats, ignored: Floats) -> Floats:
    """For each row, the weights that give 1 for the `wanted` change and 0 for the `ignored` one."""
    # A little background is always expected, so that no single late photon weighs much.
    signal, wanted = 1 - gates.background, np.broadcast_to(wanted, gates.decays.shape)
    noise = (signal * gates.decays + (gates.background + 0.003) * gates.even) / signal**2
    covariance = noise[:, None] * np.eye(len(gates.even)) / photons + gates.mixing + gates.timing
    covariance += _outer(_SHIFT * gates.shifts) + _FREE * (_outer(gates.decays) + _outer(ignored))
    weights = np.linalg.solve(covariance, wanted[..., None])[..., 0]
    return np.asarray(weights / (np.vecdot(weights, wanted)[:, None] + 1e-30))


def _measure(
    gates: Gates, table: Floats, place: Floats, seen: Floats, photons: Floats, level: Floats | float
) -> tuple[Floats, Floats]:
    """The fractions `seen`, weighted by the row of the `table` at `place`, and the variance."""
    row, squares = np.rint(place).astype(int), table**2
    noise = (1 - level) * np.vecdot(squares, gates.decays)[row] + level * (squares @ gates.even)[
        row
    ]
    noise = np.maximum(noise, np.vecdot(squares[row], seen)) / photons
    bias = np.einsum("rg,rgh,rh->r", table, gates.mixing + gates.timing, table)[row]
    return np.vecdot(table[row], seen), noise + (1 - level) ** 2 * bias


def _find_rows(gates: Gates, weights: Floats, signal: Floats) -> Floats:
    """The fractional row at which the weighted sum falls through 0.

    If it does so more than once, the row is that with the highest quasi-likelihood.
    """
    scores = weights / (np.vecdot(weights**2, gates.decays + gates.even)[:, None] + 1e-30)
    parts, running = np.array_split(signal, len(signal) // _CHUNK + 1), scores.cumsum(0)[:-1].T
    row = np.concatenate([(part @ running).argmax(1) for part in parts])
    above = np.maximum(np.vecdot(weights[row], signal), 0)
    below = np.minimum(np.vecdot(weights[row + 1], signal), -1e-30)
    return np.asarray(row + above / (above - below))


def _to_lifetimes(gates: Gates, place: Floats) -> Floats:
    return np.asarray(gates.lifetimes[0] * (gates.lifetimes[1] / gates.lifetimes[0]) ** place)


def _outer(rows: Floats) -> Floats:
    return rows[..., None] * rows[..., None, :]
