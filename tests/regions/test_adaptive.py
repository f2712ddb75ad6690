"""Regions whose pixels got their dwell from a scan or a stopping rule."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

import pybernstop as bs

SIDE = 12
LABELS = np.kron(np.arange(1, 65).reshape(8, 8), np.ones((SIDE, SIDE), int))
Y, X = np.indices(LABELS.shape) % SIDE - (SIDE - 1) / 2
DESIGNED = bs.design(bs.Beta(1, 49), 60)
FIVE, FIRST = (bs.Rule.until_detections(k, max_trials=5000) for k in (5, 1))
PATTERNS = {
    "even": lambda rng: np.ones(X.shape),
    "slope": lambda rng: X + 7,
    "edge": lambda rng: np.where(X > 2, 20, 1),
    "grain": lambda rng: rng.gamma(4, size=X.shape),
    "spot": lambda rng: 1 + 40 * np.exp(-(X**2 + Y**2) / 4.5),
    "specks": lambda rng: np.where(rng.random(X.shape) < 0.1, 10, 1),
    "stars": lambda rng: np.where(rng.random(X.shape) < 0.02, 30, 1),
}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def draw_scene(kind, rng):
    pattern = PATTERNS[kind](rng)
    return 0.02 * pattern / pattern.mean()


def acquire(rule, scene, rng, background=0.0):
    if rule != "scan":
        return bs.simulate(rule, scene, background=background, rng=rng, workers=1)
    scan = bs.Scan(scene.shape, 150, background=background, workers=1)
    while (plan := scan.ask()) is not None:
        scan.tell(rng.binomial(plan, background + (1 - background) * scene), plan)
    return scan.counts, scan.trials


def assert_true_to(regions, scene, labels=LABELS, bias=0.07, coverage=0.8):
    truth = ndimage.mean(scene, labels, np.arange(1, labels.max() + 1))
    lower, upper = regions.interval()
    assert regions.mean.sum() == pytest.approx(truth.sum(), bias)
    assert np.mean((lower <= truth) & (truth <= upper)) >= coverage
    # Intervals must not cover merely by being wide.
    assert np.median(regions.error) < 2 * np.sqrt(np.mean((regions.mean - truth) ** 2))


def estimate_by_counting_paths(rule, counts, trials):
    """Girshick, Mosteller and Savage's estimate of each pixel, which is exactly unbiased.

    It is the share of the rule's paths to (counts, trials) that begin with a detection.
    """
    detections = np.arange(counts.max() + 2)
    paths = np.zeros((trials.max() + 1, 2, detections.size))  # by their first trial's outcome
    paths[1, 0, 0] = paths[1, 1, 1] = 1
    for made in range(1, trials.max()):
        going = paths[made] * rule.continue_probability(np.minimum(detections, made), made)
        paths[made + 1] = going
        paths[made + 1, :, 1:] += going[:, :-1]
    return paths[trials, 1, counts] / paths[trials, :, counts].sum(axis=-1)


@pytest.mark.parametrize("kind", PATTERNS)
@pytest.mark.parametrize("rule", ["scan", DESIGNED, FIVE], ids=["scan", "designed", "five"])
def test_uneven_regions_are_measured_truly(rule, kind, rng):
    scene = draw_scene(kind, rng)
    counts, trials = acquire(rule, scene, rng)
    regions = bs.measure(counts, LABELS, trials, workers=1)
    assert_true_to(regions, scene, coverage=0.7 if rule is FIVE else 0.8)


@pytest.mark.parametrize("kind", ["slope", "edge", "grain", "spot"])
def test_large_regions_are_measured_after_the_first_photon(kind, rng):
    scene = np.tile(draw_scene(kind, rng), (2, 2))
    labels = np.kron(LABELS, np.ones((2, 2), int))
    counts, trials = acquire(FIRST, scene, rng)
    assert counts.sum() / trials.sum() < 0.8 * scene.mean()
    assert_true_to(bs.measure(counts, labels, trials, workers=1), scene, labels, 0.1, 0.6)


@pytest.mark.parametrize("kind", ["edge", "grain", "specks"])
@pytest.mark.parametrize("rule", [DESIGNED, FIVE], ids=["designed", "five"])
def test_means_agree_with_the_exactly_unbiased_estimator(rule, kind, rng):
    scene = draw_scene(kind, rng)
    counts, trials = acquire(rule, scene, rng)
    exact = estimate_by_counting_paths(rule, counts, trials)
    error = np.std(exact - scene) / np.sqrt(scene.size)
    assert exact.mean() == pytest.approx(scene.mean(), abs=4 * error)
    regions = bs.measure(counts, LABELS, trials, workers=1)
    assert regions.mean.mean() == pytest.approx(exact.mean(), abs=5 * error)


@pytest.mark.parametrize("rule", ["scan", DESIGNED], ids=["scan", "designed"])
def test_round_regions_with_a_background_and_a_mask(rule, rng):
    scene, labels = draw_scene("spot", rng), LABELS * (np.hypot(Y, X) < 5)
    background, mask = rng.uniform(0, 0.02, X.shape), rng.random(X.shape) < 0.1
    counts, trials = acquire(rule, scene, rng, background)
    regions = bs.measure(counts, labels, trials, background=background, mask=mask, workers=1)
    assert_true_to(regions, scene, labels * ~mask)


@pytest.mark.parametrize("shape", [(-1,), (4, 24, 96)], ids=["line", "volume"])
def test_lines_and_volumes(shape, rng):
    scene, labels = draw_scene("edge", rng).reshape(shape), LABELS.reshape(shape)
    counts, trials = acquire(DESIGNED, scene, rng)
    assert_true_to(bs.measure(counts, labels, trials, workers=1), scene, labels)


def test_probabilities_up_to_one(rng):
    scene = rng.random(X.shape)
    counts, trials = acquire(FIVE, scene, rng)
    assert_true_to(bs.measure(counts, LABELS, trials, workers=1), scene, bias=0.04)


def test_a_dwell_that_was_set_by_hand_and_neglects_the_bright_part(rng):
    scene, trials = np.where(X > 0, 0.1, 0.005), np.where(X > 0, 20, 20_000)
    regions = bs.measure(rng.binomial(trials, scene), LABELS, trials, workers=1)
    assert_true_to(regions, scene)


def test_an_exposure_that_a_scan_planned(rng):
    scene = draw_scene("specks", rng)
    scan = bs.Scan(scene.shape, 1500, workers=1)
    while (ticks := scan.ask()) is not None:
        scan.tell(np.minimum(rng.poisson(0.1 * ticks * scene), ticks), ticks)
    model = {"exposure": 0.1 * scan.trials, "noise": bs.Noise()}
    assert_true_to(bs.measure(scan.counts, LABELS, **model, workers=1), scene, bias=0.05)


def test_a_fixed_exposure_map_gives_one_of_the_two_sums(rng):
    beam = np.exp(-np.sum((np.indices(X.shape) / 48 - 1) ** 2, axis=0))
    exposure = 1000 * beam * rng.uniform(0.8, 1.2, X.shape)
    counts = rng.poisson(exposure * beam * draw_scene("spot", rng))
    mean = bs.measure(counts, LABELS, exposure=exposure, noise=bs.Noise()).mean
    index = np.arange(1, 65)
    pooled = ndimage.sum(counts, LABELS, index) / ndimage.sum(exposure, LABELS, index)
    equal = ndimage.mean(counts / exposure, LABELS, index)
    assert np.all(np.isclose(mean, pooled, 1e-12) | np.isclose(mean, equal, 1e-12))


def test_results_approach_those_of_fixed_dwell_as_the_trials_become_even(rng):
    trials = np.where(LABELS > 32, rng.integers(490, 511, X.shape), 500)
    counts, index = rng.binomial(trials, draw_scene("spot", rng)), np.arange(1, 65)
    regions = bs.measure(counts, LABELS, trials, workers=1)
    hits, pulses = (ndimage.sum(x, LABELS, index) for x in (counts, trials))
    np.testing.assert_allclose(regions.mean[:32], (hits / pulses)[:32], 1e-12)
    np.testing.assert_allclose(regions.mean, hits / pulses, 0.02)
    np.testing.assert_allclose(regions.error, np.sqrt(hits * (1 - hits / pulses)) / pulses, 0.1)


def test_a_region_depends_neither_on_other_labels_nor_on_threads(rng):
    counts, trials = acquire(DESIGNED, draw_scene("spot", rng), rng)
    every = bs.measure(counts, LABELS, trials, workers=1).mean
    assert np.array_equal(bs.measure(counts, LABELS, trials, workers=2).mean, every)
    assert bs.measure(counts, LABELS == 60, trials, workers=1).mean == pytest.approx(every[59])


@settings(max_examples=40, deadline=None)
@given(st.data(), array_shapes(max_dims=3, max_side=5))
def test_any_counts_give_an_ordered_interval_of_probabilities(data, shape):
    trials = data.draw(arrays(int, shape, elements=st.sampled_from([0, 1, 2, 30, 10**9])))
    chance = data.draw(arrays(float, shape, elements=st.sampled_from([0, 1e-8, 0.04, 0.5, 1])))
    labels = data.draw(arrays(int, shape, elements=st.integers(1, 2)))
    regions = bs.measure(np.round(chance * trials), labels, trials, workers=1)
    lower, upper = regions.interval()
    ordered = np.diff([0 * lower, lower, regions.mean, upper, 1 + 0 * upper], axis=0) > -1e-6
    assert np.array_equal(ordered.all(axis=0) & (regions.error > 0), regions.pixels > 0)
