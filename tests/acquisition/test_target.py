"""Scans that stop at a target, and the estimate of their error."""

import numpy as np
import pytest
from scipy import ndimage

import pybernstop as bs

_NOISE = np.random.default_rng(100).normal(size=(96, 96))
SCENES = {
    "edges": 0.001 + 0.1 * bs.shepp_logan(96),
    "clouds": 0.03 * np.exp(4 * ndimage.gaussian_filter(_NOISE, 2)),
    "grain": 0.03 * np.exp(0.4 * _NOISE),
}


def scanned(scene, budget, background=0.0, seed=0, **options):
    scan = bs.Scan(scene.shape, budget, background=background, **options)
    rng = np.random.default_rng(seed)
    while (plan := scan.ask()) is not None:
        scan.tell(rng.binomial(plan, background + (1 - background) * scene), plan)
    return scan


def relative_error(image, scene):
    return np.sqrt(np.mean((image - scene) ** 2) / np.mean(scene**2))


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("edges", 0.1, {}),
        ("grain", 0.25, {}),
        ("clouds", 0.12, {}),
        ("clouds", 0.12, {"block": (1, 8), "burst": 4, "detection_cost": 10}),
        ("clouds", 0.12, {"background": 0.02, "mask": np.tri(96, dtype=bool)}),
    ],
)
def test_a_scan_stops_when_the_true_error_is_near_its_target(name, target, options):
    scan = scanned(SCENES[name], 10**5, target=target, **options)
    assert 0.8 * target < scan.error <= target
    assert scan.ask() is None
    kept = scan.trials > 0
    assert 0.6 < relative_error(scan.result().image[kept], SCENES[name][kept]) / target < 1.25


def test_an_instrument_that_rounds_down_is_not_sent_the_whole_budget():
    scene, rng = SCENES["clouds"][:32, :32], np.random.default_rng(0)
    scan = bs.Scan(scene.shape, 10**5, target=0.2)
    while (plan := scan.ask()) is not None:
        made = plan // 50 * 50
        scan.tell(rng.binomial(made, scene), made)
    assert scan.error <= 0.2
    assert scan.spent < 1000


def test_the_budget_limits_a_scan_whose_target_is_out_of_reach():
    scan = scanned(SCENES["clouds"][:32, :32], 50, target=0.001)
    assert scan.trials.mean() == 50
    assert scan.error > 0.1


def test_the_error_is_known_without_a_target_and_infinite_without_counts():
    scan = scanned(SCENES["clouds"], 100)
    truth = relative_error(scan.result().image, SCENES["clouds"])
    assert scan.error == pytest.approx(truth, rel=0.25)
    dark = scanned(np.zeros((8, 8)), 100, target=0.5)
    assert (dark.error, dark.spent) == (np.inf, 100)


def test_a_few_counts_are_not_taken_for_a_good_image_of_a_flat_scene():
    scene = SCENES["clouds"][:48, :48] / 1000  # as when a dwell is counted in short ticks
    scan = scanned(scene, 10**7, target=0.2)
    assert relative_error(scan.result().image, scene) < 0.3


def test_a_checkpoint_keeps_the_target(tmp_path):
    scene = SCENES["edges"][::3, ::3]
    scan, rng = bs.Scan(scene.shape, 10**4, target=0.2), np.random.default_rng(0)
    while (plan := scan.ask()) is not None:
        scan.tell(rng.binomial(plan, scene), plan)
        scan.save(tmp_path / "run.npz")
        scan = bs.Scan.load(tmp_path / "run.npz")
    np.testing.assert_array_equal(scan.trials, scanned(scene, 10**4, target=0.2).trials)


@pytest.mark.parametrize("target", [0, -0.1, 5, float("nan")])
def test_a_target_must_be_a_fraction(target):
    with pytest.raises(ValueError, match="target must be positive and less than 1"):
        bs.Scan((4, 4), 100, target=target)


def test_plan_says_what_budget_a_target_needs():
    scene, rng = SCENES["clouds"], np.random.default_rng(0)
    errors = []
    for _ in range(3):  # the forecast depends on the pilot's own noise
        forecast = bs.plan(rng.binomial(60, scene), 60, target=0.1, block=(1, 2))
        needed = round(forecast.needed["fixed"])
        image = bs.reconstruct(rng.binomial(needed, scene), needed).image
        errors.append(relative_error(image, scene))
    assert np.median(errors) == pytest.approx(0.1, rel=0.2)
    assert f"{needed} with fixed dwell" in repr(forecast)
    assert forecast.summary()["needed"]["optimal"] is None
