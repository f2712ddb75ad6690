"""The mean rate of regions in which each pixel's dwell may have depended on the counts.

Σcounts/Σdwell weighs pixels by their dwell, and the mean of counts/dwell is biased where a pixel's
dwell depended on its own counts. No stopping rule changes the likelihood, so the mean of the
pixels' posterior means is unbiased if their prior is right. That prior is fitted to each region:

    rate = level · prediction^power · texture

The prediction is the learned prior's estimate of a pixel from the other pixels, which follows
slopes, edges and wide spots. The texture is a gamma-distributed factor for each pixel, and may
include a few much brighter pixels. The level and the power are integrated out by Laplace's
approximation, and the kind of texture by a sum.

The residuals, each divided by the dwell of the pixel's neighbours, are then added, as in a doubly
robust estimator. They average to zero if the prior is right. If it is wrong, they remove its error
to the extent that adjacent pixels have the same dwell.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from pybernstop._checks import Floats, Integers
from pybernstop._threads import thread_map
from pybernstop.denoiser.posterior import posterior
from pybernstop.model.likelihoods import Likelihood
from pybernstop.model.smoothing import neighbours

# Each population of a texture's pixels has a gamma shape, a brightness and a share of the pixels.
# Most textures have one population, whose contrast is 1/√shape. Four have a second, brighter one.
_CONTRASTS = np.linspace(0.03, 1.31, 9)
_TEXTURES = [[(contrast**-2, 1, 1.0)] for contrast in _CONTRASTS] + [
    [(shape, 1, 1 - share), (2, brightness, share)]
    for shape, brightness, share in ((3, 6, 0.06), (30, 8, 0.1), (10, 18, 0.03), (10, 50, 0.015))
]
_LOG_PRIORS = np.append(-_CONTRASTS, [-1.4] * 4)  # smooth textures are the most likely
_POWER_PRECISION = 4  # the prior of the power is 1 ± 0.5
_NEWTON_STEPS = 4
_BATCH_PIXELS = 2**13  # regions are fitted in batches whose arrays stay in the cache


def fit_rates(data: Likelihood, labels: Integers, workers: int) -> Floats:
    """The mean rate, signal + offset, and its variance, for each label that occurs, in order.

    Every labelled pixel must have some dwell, and every region some counts.
    """
    from scipy.ndimage import median_filter

    prediction = _predict_from_other_pixels(data, workers)
    # A pixel without dwell counts as infinite, which reduces the correction next to it.
    dwell = np.where(data.sensitivity > 0, data.sensitivity, np.inf)
    nearby_dwell = median_filter(dwell, footprint=neighbours(dwell.ndim), mode="mirror")
    # Binomial counts are like Poisson counts once they are divided by their Fano factor.
    fano = data.fano_factor(prediction)
    maps = data.counts / fano, dwell / fano, nearby_dwell / fano, prediction + data.offset

    # The labelled pixels are sorted by region, and split into batches of whole regions.
    pixels = np.argsort(labels, axis=None, kind="stable")[-np.count_nonzero(labels) :]
    starts = np.flatnonzero(np.diff(labels.flat[pixels], prepend=0))
    batches = np.split(pixels, starts[1:][np.diff(starts // _BATCH_PIXELS) > 0])
    return np.hstack(thread_map(partial(_average_over_textures, maps, labels), batches, workers))


def _predict_from_other_pixels(data: Likelihood, workers: int) -> Floats:
    """Each pixel's denoised value, from data that lack a quarter of the pixels, itself included."""
    quarter = sum(step * index for step, index in enumerate(np.indices(data.counts.shape), 1)) % 4
    estimates = [posterior(data.only(quarter != hidden), workers).mean for hidden in range(4)]
    return np.asarray(np.choose(quarter, estimates))


def _average_over_textures(maps: Sequence[Floats], labels: Integers, pixels: Integers) -> Floats:
    """The mean rates and their variances, for regions whose `pixels` follow one another."""
    from scipy.special import softmax

    table = [x.flat[pixels] for x in maps]
    sizes = np.unique_counts(labels.flat[pixels]).counts
    fits = [_fit_texture(table, sizes, texture) for texture in _TEXTURES]
    rate, variance, log_evidence = np.stack(fits, axis=1)
    probability = softmax(log_evidence + _LOG_PRIORS[:, None], axis=0)
    # The average is of logarithms, because the rates of unlikely textures can be far too large.
    mean = np.exp(np.sum(probability * np.log(rate), axis=0))
    relative = np.sum(probability * (variance / rate**2 + np.log(rate / mean) ** 2), axis=0)
    return np.stack([mean, relative * mean**2])


def _fit_texture(
    table: Sequence[Floats], sizes: Integers, texture: Sequence[Sequence[float]]
) -> Floats:
    """Each region's mean rate, its variance and the log of the evidence, under one texture."""
    from scipy.special import gammaln

    counts, dwell, nearby_dwell, prediction = table
    shape, brightness, share = np.transpose(texture)[..., None]  # a row for each population
    total = partial(np.add.reduceat, indices=np.cumsum(sizes) - sizes)
    per_pixel = partial(np.repeat, repeats=sizes)
    # A prediction of zero must not rule out the pixel's own counts.
    prediction = prediction + 0.01 * per_pixel(total(counts) / total(dwell))
    log_prediction = np.log(prediction)
    power = np.ones(sizes.size)
    log_level = np.log(total(counts) / total(dwell * prediction))
    log_scale = np.log(dwell * brightness / shape)
    constant = gammaln(shape + counts) - gammaln(shape) + np.log(share)

    for _ in range(_NEWTON_STEPS):
        # The odds are the weight of a pixel's own counts over that of the prior.
        log_odds = log_scale + (per_pixel(log_level) + per_pixel(power) * log_prediction)
        odds = np.exp(log_odds)
        log_chances = constant + counts * log_odds - (shape + counts) * np.log1p(odds)
        log_likelihood = np.logaddexp.reduce(log_chances)
        membership = np.exp(log_chances - log_likelihood)
        # The posterior of rate·dwell has these means in each population, and `expected` overall.
        means = (shape + counts) * odds / (1 + odds)
        expected = np.sum(membership * means, axis=0)
        # A pixel's information on log(level) is also the derivative of `expected` by log(level).
        # It is lower if the pixel's population is uncertain, but is kept positive.
        within_population = np.sum(membership * means / (1 + odds), axis=0)
        slope = within_population - np.sum(membership * (means - expected) ** 2, axis=0)
        information = np.maximum(slope, 0.3 * within_population)
        level_information = total(information)
        centre = total(information * log_prediction) / level_information
        centred = log_prediction - per_pixel(centre)  # this decouples the two Newton steps
        power_information = total(information * centred**2) + _POWER_PRECISION
        log_prior = -_POWER_PRECISION * (power - 1) ** 2 / 2
        gradient = total((counts - expected) * centred) - _POWER_PRECISION * (power - 1)
        step = np.clip(gradient / power_information, -0.5, 0.5)
        power += step
        log_level += np.clip(total(counts - expected) / level_information, -1, 1) - centre * step

    modelled = total(expected / dwell)
    correction = total((counts - expected) / nearby_dwell)
    rate = np.maximum(modelled + correction, modelled / 3)
    # The variance is the posterior's, plus that of the residuals, which act on the rate directly
    # and through the level. The correction is itself biased where a pixel's counts changed its
    # neighbours' dwell, as in a scan, so half of it counts as a further error.
    through_level = total(slope / dwell - slope / nearby_dwell) / level_information
    influence = 1 / nearby_dwell + per_pixel(through_level)
    variance = total((expected - slope) / dwell**2 + information * influence**2)
    variance += (correction / 2) ** 2
    log_evidence = (
        total(log_likelihood) + log_prior - np.log(level_information * power_information) / 2
    )
    return np.stack([rate / sizes, variance / sizes**2, log_evidence])
