"""Scans of samples that bleach or drift, and of still ones that must not seem to."""

import warnings

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import ndimage
from scipy.special import exprel

import pybernstop as bs
from pybernstop.cli import main

BUDGET = 200
PHANTOM = 0.001 + 0.1 * bs.shepp_logan(64)
ROWS, COLUMNS = np.indices(PHANTOM.shape)
LIMITS = {
    "none": {},
    "blocks": {"block": (2, 4)},
    "bursts": {"burst": 8},
    "dose": {"detection_cost": 3},
    "mask": {"mask": (COLUMNS < 3) | (ROWS == 30)},
    "background": {"background": 0.002 + 0.01 * (COLUMNS % 16 < 8)},
}
pytestmark = pytest.mark.filterwarnings("ignore:the sample:pybernstop.DataWarning")


def spots(shape=PHANTOM.shape, count=25):
    rng, points = np.random.default_rng(100), np.zeros(shape)
    points[tuple(rng.integers(8, length - 8, count) for length in shape)] = 1
    blurred = ndimage.gaussian_filter(points, 1.5)
    return 0.001 + 0.2 * blurred / blurred.max()


def instrument(scene, loss=0.0, drift=0.0, background=0.0, seed=0):
    """What measures a plan. A mean dwell dims the scene by `loss`, and moves it by `drift`."""
    rng, dose, times = np.random.default_rng(seed), np.zeros(scene.shape), []

    def measure(plan):
        times.append((dose.mean() + plan.mean() / 2) / BUDGET)
        measure.shift = np.multiply(drift, times[-1] - times[0])
        left = scene * np.exp(-loss * dose / BUDGET)
        signal = ndimage.shift(left, measure.shift, mode="nearest").clip(0)
        signal *= exprel(-loss * plan / BUDGET)
        dose[:] += ndimage.shift(1.0 * plan, -measure.shift, order=1, mode="nearest")
        return rng.binomial(plan, background + (1 - background) * signal)

    return measure


def scanned(scene, measure, **options):
    scan = bs.Scan(scene.shape, BUDGET, **options)
    while (plan := scan.ask()) is not None:
        scan.tell(measure(plan), plan)
    return scan


def error(result, scene):
    return np.mean((result.image - scene) ** 2)


def error_of_fixed_dwell(scene, background=0.0):
    counts = instrument(scene, background=background)(np.full(scene.shape, BUDGET))
    return error(bs.reconstruct(counts, BUDGET, background=background), scene)


@pytest.mark.parametrize("name", LIMITS)
def test_a_sample_that_bleaches_is_imaged_about_as_well_as_a_still_one_at_fixed_dwell(name):
    stray = LIMITS[name].get("background", 0.0)
    scan = scanned(PHANTOM, instrument(PHANTOM, loss=0.1, background=stray), **LIMITS[name])
    assert scan.bleaching * BUDGET == pytest.approx(0.1, rel=0.25)
    assert not scan.shift.any()
    kept = np.ma.MaskedArray(PHANTOM, LIMITS[name].get("mask", False))
    assert error(scan.result(), kept) < 1.2 * error_of_fixed_dwell(PHANTOM, stray)
    uncorrected = bs.reconstruct(scan.counts, scan.trials, background=stray)
    assert error(scan.result(), kept) < error(uncorrected, kept) / 2


@pytest.mark.parametrize("name", LIMITS)
def test_drift_is_followed_within_the_limits_of_the_instrument(name):
    scene, options = spots(), LIMITS[name]
    stray = options.get("background", 0.0)
    measure, plans = instrument(scene, drift=(-2, 5), background=stray), []
    scan = scanned(scene, lambda plan: plans.append(plan) or measure(plan), **options)
    lag = 0.3 * (name == "dose")  # its last pass is too small to be compared
    np.testing.assert_allclose(scan.shift, measure.shift, atol=0.25 + lag)
    assert error(scan.result(), scene) < 2 * error_of_fixed_dwell(scene, stray)
    assert scan.spent == pytest.approx(BUDGET, rel=0.01)

    plans, (height, width) = np.array(plans), options.get("block", (1, 1))
    assert not (plans % scan.burst).any()
    assert not (plans * options.get("mask", 0)).any()
    assert (plans == plans[:, ROWS // height * height, COLUMNS // width * width]).all()


def test_regions_are_measured_as_they_were_in_the_first_pass():
    scene, labels = spots(), ROWS // 16 * 4 + COLUMNS // 16 + 1
    scan = scanned(
        scene, instrument(scene, loss=0.2, drift=(3, 3), background=0.01), background=0.01
    )
    regions, truth = scan.measure(labels), ndimage.mean(scene, labels, np.arange(1, 17))
    assert regions.mean.sum() == pytest.approx(truth.sum(), rel=0.08)  # it scatters by 2%
    assert np.mean(np.abs(regions.mean - truth) < 3 * regions.error) > 0.8


def test_a_drift_that_is_found_late_leaves_the_image_where_the_first_pass_saw_it():
    scene = 4 * spots()
    image = scanned(scene, instrument(scene, drift=(0, 1.5))).result().image
    slope = np.gradient(scene, axis=1)
    assert abs(np.sum((image - scene) * slope) / np.sum(slope**2)) < 0.12  # pixels


@pytest.mark.parametrize(("shape", "drift"), [((600,), (5,)), ((20, 24, 24), (2, 0, -3))])
def test_lines_and_volumes_are_followed_too(shape, drift):
    scene = spots(shape)
    measure = instrument(scene, drift=drift)
    np.testing.assert_allclose(scanned(scene, measure).shift, measure.shift, atol=0.4)


def test_plans_spare_the_pixels_that_bleaching_has_exhausted():
    heeded = scanned(PHANTOM, instrument(PHANTOM, loss=1))
    assert heeded.bleaching * BUDGET == pytest.approx(1, rel=0.1)
    # The same corrections, after the plans of a scan that takes the sample to be steady.
    steady, plans = instrument(PHANTOM), []
    scanned(PHANTOM, lambda plan: plans.append(plan) or steady(plan))
    unheeded, measure = bs.Scan(PHANTOM.shape, BUDGET), instrument(PHANTOM, loss=1)
    for plan in plans:
        unheeded.tell(measure(plan), plan)
    assert error(heeded.result(), PHANTOM) < error(unheeded.result(), PHANTOM)


def test_the_checks_can_be_switched_off():
    scan = scanned(spots(), instrument(spots(), loss=0.2, drift=(0, 4)), follow=False)
    assert not scan.bleaching
    assert not scan.shift.any()


def test_no_pixel_of_the_sample_or_the_instrument_passes_max_trials_under_drift():
    scene, plans = spots(), []
    measure = instrument(scene, drift=(0, 4))
    scanned(scene, lambda plan: plans.append(plan) or measure(plan), max_trials=500)
    assert np.sum(plans, axis=0).max() == 500


def test_there_is_one_warning_and_it_names_what_to_use():
    with pytest.warns(bs.DataWarning, match=r"scan\.result\(\) and scan\.measure") as caught:
        scanned(spots(), instrument(spots(), loss=0.2, drift=(0, 4)))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "scene",
    [
        PHANTOM,
        spots(),
        np.full(PHANTOM.shape, 0.03),
        0.005 + 0.05 * (COLUMNS % 7 < 2),
        1e-4 + 0.03 * ((ROWS % 16 == 5) & (COLUMNS % 16 == 5)),
        0.01 * np.random.default_rng(100).gamma(4, size=PHANTOM.shape),
    ],
    ids=["phantom", "spots", "flat", "grating", "points", "grain"],
)
def test_a_still_sample_is_scanned_as_if_there_were_no_checks(scene):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        checked, plain = (scanned(scene, instrument(scene), follow=f) for f in (True, False))
    np.testing.assert_array_equal(checked.trials, plain.trials)
    expected = bs.reconstruct(plain.counts, plain.trials).image
    np.testing.assert_array_equal(checked.result().image, expected)


def test_telling_in_parts_through_checkpoints_changes_nothing(tmp_path):
    scene, options = spots(), LIMITS["background"] | LIMITS["blocks"]
    changes = {"loss": 0.2, "drift": (1, -4), "background": options["background"]}
    whole = scanned(scene, instrument(scene, **changes), **options)
    scan, measure = bs.Scan(scene.shape, BUDGET, **options), instrument(scene, **changes)
    while (plan := scan.ask()) is not None:
        counts = measure(plan)
        for part in ROWS < 20, ROWS >= 20:
            scan.tell(counts * part, plan * part)
            scan.save(tmp_path / "run.npz")
            scan = bs.Scan.load(tmp_path / "run.npz")
    assert scan.bleaching == whole.bleaching > 0
    np.testing.assert_array_equal(scan.shift, whole.shift)
    np.testing.assert_array_equal(scan.result().image, whole.result().image)


def test_passes_that_were_never_planned_are_compared_too():
    scene, scan = spots(), bs.Scan(PHANTOM.shape, BUDGET)
    measure, plan = instrument(scene, drift=(4, 0)), np.full(scene.shape, BUDGET // 4)
    for _ in range(4):
        scan.tell(measure(plan), plan)
    np.testing.assert_allclose(scan.shift, [3, 0], atol=0.2)


def test_the_commands_give_the_corrected_image_and_means_of_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene, labels = spots(), 1 + (ROWS > 30)
    scan = scanned(
        scene, instrument(scene, loss=0.2, drift=(0, 4), background=0.01), background=0.01
    )
    scan.save("run.npz")
    np.save("labels.npy", labels)
    for line in "reconstruct run.npz -o image.npy", "measure run.npz labels.npy -o table.csv":
        assert CliRunner().invoke(main, line.split()).exit_code == 0
    np.testing.assert_allclose(np.load("image.npy"), scan.result().image, rtol=1e-6)
    table = np.genfromtxt("table.csv", delimiter=",", names=True)
    np.testing.assert_allclose(table["mean"], scan.measure(labels).mean, rtol=1e-5)
