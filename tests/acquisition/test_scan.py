import io
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pybernstop as bs

PHANTOM = 0.001 + 0.1 * bs.shepp_logan(64)
CORNER = 3 * PHANTOM[:16, 16:32]


def finish(scan, scene, alter=lambda plan: plan, seed=0):
    while (plan := scan.ask()) is not None:
        made = alter(plan)
        scan.tell(np.random.default_rng([seed, scan.trials.sum()]).binomial(made, scene), made)
    return scan


def gain(scene, budget, runs=2, cost=0, **options):
    """Decibels over fixed dwell at `budget` trials, at equal cost."""
    errors = np.zeros(2)
    for seed in range(runs):
        total = budget * (1 + cost * scene.mean())
        scan = finish(bs.Scan(scene.shape, total, detection_cost=cost, **options), scene, seed=seed)
        scans = bs.simulate(bs.Rule.fixed(budget), scene, rng=seed), (scan.counts, scan.trials)
        errors += [np.mean((bs.reconstruct(*data).image - scene) ** 2) for data in scans]
    return 10 * np.log10(errors[0] / errors[1])


def begun(passes=2):
    limits = {"max_trials": 300, "block": (1, 2), "burst": 2, "detection_cost": 1}
    scan = bs.Scan((16, 16), 80, mask=np.eye(16, dtype=bool), background=1e-3, rng=5, **limits)
    for seed in range(passes):
        plan = scan.ask()
        scan.tell(np.random.default_rng(seed).binomial(plan, CORNER), plan)
    return scan


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({}, 3),
        ({"burst": 16}, 2.5),
        ({"cost": 30}, 2),
        ({"block": 4}, 1.5),
        ({"block": (1, 16)}, 1),
    ],
)
def test_a_scan_beats_fixed_dwell_on_a_scene_with_edges(options, least):
    assert gain(0.001 + 0.1 * bs.shepp_logan(100), 58, **options) > least


@pytest.mark.parametrize("cost", [0, 1000])
def test_even_texture_loses_nothing(cost):
    assert gain(np.random.default_rng(100).uniform(0.02, 0.08, (96, 96)), 58, cost=cost) > -0.2


@pytest.mark.parametrize(("spacing", "level"), [(12, 0.05), (24, 0.05), (12, 0.2)])
def test_dim_points_are_not_abandoned(spacing, level):
    points = (np.indices((96, 96)) % spacing == 5).all(axis=0)
    scan = finish(bs.Scan(points.shape, 5 / level), 1e-4 + level * points)
    assert np.mean(scan.counts[points] == 0) < 0.1  # the first pass misses over half


def test_a_known_pattern_in_the_background_draws_no_trials_to_its_edges():
    stray = np.where(np.arange(64) % 16 < 8, 0.01, 0.05) * np.ones((64, 1))
    scan = finish(bs.Scan(stray.shape, 400, background=stray), stray + (1 - stray) * 0.02)
    assert scan.trials[:, 7::16].mean() < 1.1 * scan.trials[:, 3::16].mean()


@pytest.mark.parametrize("level", [0, 0.03, 1])
def test_a_flat_scene_gets_fixed_dwell(level):
    assert (finish(bs.Scan((64, 64), 58), level).trials == 58).all()


@given(
    shape=st.sampled_from([(1,), (40,), (1, 1), (9, 13), (4, 5, 6)]),
    budget=st.floats(1, 500),
    headroom=st.sampled_from([1, 1.2, 3, None]),
    seed=st.integers(0, 99),
)
def test_plans_spend_the_budget_within_every_limit(shape, budget, headroom, seed):
    rng = np.random.default_rng(seed)
    scene, mask = rng.random(shape) ** 6, rng.random(shape) < 0.2
    mask.flat[0] = False
    most = headroom and int(np.ceil(headroom * budget))
    scan = finish(bs.Scan(shape, budget, max_trials=most, mask=mask), scene)
    assert scan.trials.sum() == np.floor(budget * (~mask).sum() + 1e-6)
    assert not scan.trials[mask].any()
    assert 1 <= scan.min_trials <= scan.trials[~mask].min()
    assert scan.trials.max() <= (most or np.inf)


@given(
    shape=st.sampled_from([(40,), (9, 13), (24, 20), (4, 5, 6)]),
    budget=st.floats(16, 500),
    burst=st.sampled_from([1, 3, 16]),
    cost=st.sampled_from([0, 2]),
    seed=st.integers(0, 999),
)
def test_plans_suit_the_instrument_and_a_shortfall_is_announced(shape, budget, burst, cost, seed):
    rng = np.random.default_rng(seed)
    scene, mask = rng.random(shape) ** 6, rng.random(shape) < 0.2
    mask.flat[0] = False
    block = tuple(rng.choice([1, 2, 4, 7, 64], len(shape)))
    options = {"block": block, "burst": burst, "detection_cost": cost, "mask": mask}
    scan = bs.Scan(shape, budget, max_trials=600, **options)
    labels = np.ravel_multi_index(
        [i // b for i, b in zip(np.indices(shape), block, strict=True)], shape
    )

    def checked(plan):
        assert not (plan % burst).any()
        assert not plan[mask].any()
        assert len(set(zip(labels[~mask], plan[~mask], strict=True))) == len(set(labels[~mask]))
        return plan

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bs.UnspentBudgetWarning)
        finish(scan, scene, checked)
    assert scan.trials.max() <= 600
    assert scan.spent == pytest.approx((scan.trials + cost * scan.counts)[~mask].mean())
    assert cost or scan.spent <= budget + 1e-6
    assert caught or scan.spent * (~mask).sum() >= 0.99 * np.floor(budget * (~mask).sum())


@pytest.mark.parametrize("cost", [3, 30, 3000])
def test_the_dose_counts_towards_the_budget(cost):
    budget = 58 * (1 + cost * PHANTOM.mean())
    scan = finish(bs.Scan(PHANTOM.shape, budget, detection_cost=cost), PHANTOM)
    assert np.mean(scan.trials + cost * scan.counts) == pytest.approx(budget, rel=0.01)


@pytest.mark.parametrize(("cost", "burst"), [(1000, 8), (10**4, 1), (300, 32)])
def test_a_first_pass_that_would_cost_more_than_the_budget_leaves_pixels_out(cost, burst):
    scan = finish(bs.Scan(PHANTOM.shape, 58, detection_cost=cost, burst=burst), PHANTOM)
    assert np.mean(scan.trials + cost * scan.counts) == pytest.approx(58, rel=0.1)
    assert 0 < np.mean(scan.trials > 0) < 1


@pytest.mark.filterwarnings("ignore::pybernstop.UnspentBudgetWarning")
@pytest.mark.parametrize("scene", [PHANTOM, 0.02], ids=["phantom", "flat"])
@pytest.mark.parametrize(
    "alter",
    [
        lambda plan: plan // 2,
        lambda plan: plan + 3,
        lambda plan: plan // 16 * 16,
        lambda plan: plan // 25 * 25,
        lambda plan: np.minimum(plan, 3),
    ],
)
def test_an_instrument_that_rounds_gets_its_budget(alter, scene):
    scan = bs.Scan(PHANTOM.shape, 40, max_trials=100)

    def checked(plan):
        assert (scan.trials + plan).sum() <= 40 * plan.size
        assert (scan.trials + plan)[plan > 0].max() <= 100
        return alter(plan)

    assert finish(scan, scene, checked).spent > 0.99 * 40


@pytest.mark.parametrize(
    ("options", "alter", "reason"),
    [
        ({}, np.zeros_like, "the instrument makes none"),
        ({"max_trials": 41}, lambda plan: plan * (PHANTOM < 0.1), "the instrument makes none"),
        ({"block": 64, "burst": 16}, np.asarray, "ends at 32 of its budget of 40"),
        ({"detection_cost": 10, "max_trials": 20}, np.asarray, "max_trials"),
    ],
)
def test_a_scan_that_ends_short_says_so(options, alter, reason):
    with pytest.warns(bs.UnspentBudgetWarning, match=reason):
        finish(bs.Scan(PHANTOM.shape, 40, **options), PHANTOM, alter)


def test_asking_after_every_line_changes_nothing():
    whole, lines = (bs.Scan(PHANTOM.shape, 58) for _ in range(2))
    while (plan := whole.ask()) is not None:
        whole.tell(np.rint(plan * PHANTOM * 3), plan)
    while (plan := lines.ask()) is not None:
        made = plan * (np.arange(64) == plan.any(axis=1).argmax())[:, None]
        lines.tell(np.rint(made * PHANTOM * 3), made)
    np.testing.assert_array_equal(lines.trials, whole.trials)


def test_a_pass_may_be_told_in_parts_and_asked_for_twice():
    whole, parts = begun(), begun()
    plan = whole.ask()
    np.testing.assert_array_equal(plan, [parts.ask(), parts.ask()][1])
    counts = np.random.default_rng(0).binomial(plan, CORNER)
    whole.tell(counts, plan)
    for row in np.eye(16, dtype=int)[:, :, None]:
        parts.tell(counts * row, plan * row)
    np.testing.assert_array_equal(whole.ask(), parts.ask())


def test_a_refused_pass_changes_nothing():
    scan = begun()
    plan, before = scan.ask(), scan.counts
    for counts, message in ((plan + 1, "at most trials"), (plan[0], "the scan is")):
        with pytest.raises(ValueError, match=message):
            scan.tell(counts, plan)
    scan.counts[:] = 0
    np.testing.assert_array_equal(scan.counts, before)
    np.testing.assert_array_equal(scan.ask(), plan)


@pytest.mark.parametrize(
    ("shape", "budget", "options", "message"),
    [
        ((4, 4), 0.5, {}, "at least 1"),
        ((4, 4), 10, {"max_trials": 5}, "at most 5"),
        ((4, 4), 10, {"min_trials": 11}, "at least 11"),
        ((4, 4), 1e300, {}, "budget"),
        ((10**6, 10**6), 10, {}, "limit"),
        ((2, 2, 2, 2), 10, {}, "one to three"),
        ((4, 4), 10, {"burst": 16}, "at least 16"),
        ((4, 4), 20, {"burst": 16, "max_trials": 31}, "at most 16"),
        ((4, 4), 10, {"block": (2, 2, 2)}, "a length for each axis"),
        ((4, 4), 10, {"block": (0, 2)}, "block must be a whole number"),
        ((4, 4), 10, {"detection_cost": -1}, "detection_cost"),
        ((4, 4), 10, {"mask": True}, "no pixel"),
    ],
)
def test_an_impossible_scan_is_refused(shape, budget, options, message):
    with pytest.raises(ValueError, match=message):
        bs.Scan(shape, budget, **options)


@pytest.mark.parametrize("passes", [0, 2])
@pytest.mark.parametrize("asked", [False, True])
def test_a_checkpoint_resumes_to_the_same_result(tmp_path, passes, asked):
    scan = begun(passes)
    plan = scan.ask() if asked else None
    scan.save(tmp_path / "run")
    both = scan, bs.Scan.load(tmp_path / "run")
    for each in both:
        if asked:
            each.tell(np.random.default_rng(9).binomial(plan, CORNER), plan)
        finish(each, CORNER)
    np.testing.assert_array_equal(both[0].trials, both[1].trials)
    np.testing.assert_array_equal(both[0].counts, both[1].counts)


VERSION_1 = {
    "format": "pybernstop scan",
    "version": 1,
    "budget": 10.0,
    "min_trials": 2,
    "max_trials": 12,
    "mask": [False, False, True],
    "background": [0.0, 0.0, 0.0],
    "seed": 7,
    "passes": 1,
    "asked": False,
    "counts": [0, 1, 0],
    "trials": [2, 2, 0],
}


def test_a_checkpoint_of_the_first_release_opens_whole_and_resumes(tmp_path):
    stored = Path(__file__).with_name("scan_version_1.npz")
    scan = bs.Scan.load(stored)
    scan.save(tmp_path / "again.npz")
    with np.load(stored) as old, np.load(tmp_path / "again.npz") as new:
        for name in VERSION_1.keys() - {"version", "passes", "asked"}:
            np.testing.assert_array_equal(new[name], old[name])
    np.testing.assert_array_equal(bs.read(stored).background, 0.05)
    assert finish(scan, 0.05 + 0.3 * bs.shepp_logan(12)).trials.sum() == 80 * 132
    assert not scan.trials.diagonal().any()


def test_a_checkpoint_of_version_2_opens_whole_and_resumes_its_unfinished_pass(tmp_path):
    stored = Path(__file__).with_name("scan_version_2.npz")
    scan = bs.Scan.load(stored)
    scan.save(tmp_path / "again.npz")
    with np.load(stored) as old, np.load(tmp_path / "again.npz") as new:
        for name in set(old) - {"version"}:
            np.testing.assert_array_equal(new[name], old[name])
        np.testing.assert_array_equal(scan.ask(), old["pending"])
    assert scan.spent == pytest.approx(19.0758, abs=1e-4)
    assert finish(scan, 0.05 + 0.3 * bs.shepp_logan(12)).spent == pytest.approx(80, rel=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample_shift": [1, 2, 3]}, "sample_shift has shape"),
        ({"sample_gain": np.nan}, "sample_gain must be finite"),
        ({"sample_bleaching": -0.1}, "must be non-negative"),
        ({"open_counts": 10**6}, "at most trials"),
        ({"made": -1}, "made must be non-negative"),
    ],
)
def test_an_edited_record_of_the_sample_is_refused_with_the_reason(tmp_path, change, message):
    begun(1).save(tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz") as members:
        np.savez(tmp_path / "edited.npz", **dict(members) | change)
    with pytest.raises(ValueError, match=message):
        bs.Scan.load(tmp_path / "edited.npz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "later pybernstop"),
        ({"format": "other"}, "not written by"),
        ({"counts": [0, 5, 0]}, "at most trials"),
        ({"budget": "ten"}, "must be a number"),
        ({"seed": [1, 2]}, "seed"),
        ({"trials": np.array([None, 1, 2])}, "pickle"),
    ],
)
def test_an_edited_checkpoint_is_refused_with_the_reason(tmp_path, change, message):
    np.savez(tmp_path / "run.npz", **VERSION_1 | change)
    with pytest.raises(ValueError, match=message):
        bs.Scan.load(tmp_path / "run.npz")


@given(place=st.floats(0, 1), junk=st.binary(max_size=8), cut=st.booleans())
def test_a_damaged_checkpoint_is_refused_or_read_right(tmp_path_factory, place, junk, cut):
    stream = io.BytesIO()
    np.savez(stream, **VERSION_1)
    good = stream.getvalue()
    start = int(place * (len(good) - 1))
    path = tmp_path_factory.mktemp("scan") / "run.npz"
    path.write_bytes(good[:start] + junk + (b"" if cut else good[start + len(junk) :]))
    try:
        outcome = bs.Scan.load(path).counts.tolist()
    except ValueError as error:
        outcome = "is not a valid scan checkpoint" in str(error)
    assert outcome in (True, VERSION_1["counts"])


def test_a_round_field_of_view_is_scanned():
    outside = np.hypot(*(np.indices(PHANTOM.shape) - 32)) > 24
    scan = finish(bs.Scan(PHANTOM.shape, 100, mask=outside), PHANTOM)
    assert scan.trials[~outside].mean() == 100


@pytest.mark.parametrize(
    "block",
    [(8, 8), pytest.param((1, 16), marks=pytest.mark.xfail(strict=True, reason="it keeps 58%"))],
)
def test_blocks_keep_two_thirds_of_the_gain_on_real_pulses(measured_data, block):
    pulses = bs.read_pulses(measured_data / "pulses/plant.npz").values
    reference = pulses[1::2].mean(axis=0)
    totals = np.insert(pulses[::2].cumsum(axis=0, dtype=np.uint8), 0, 0, axis=0)

    def decibels(block):
        scan = bs.Scan(reference.shape, 24, max_trials=100, block=block)
        while (plan := scan.ask()) is not None:
            reached = np.take_along_axis(totals, (scan.trials + plan)[None], axis=0)[0]
            scan.tell(reached - scan.counts, plan)
        image = bs.reconstruct(scan.counts, scan.trials).image
        return 10 * np.log10(np.mean((image - reference) ** 2 - reference * (1 - reference) / 99))

    fixed = decibels(500)
    assert fixed - decibels(block) > 2 / 3 * (fixed - decibels(1)) > 1.5
