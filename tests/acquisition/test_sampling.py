import dataclasses
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from stopping.interrupts import ctrl_c
from stopping.trellis_oracles import backgrounds, rules

import pybernstop as bs
from pybernstop._kernels import sampler

PRIOR = bs.Beta(2, 152)


def assert_follows(rule, p, counts, trials):
    """Every outcome is a stopping node, and no node's frequency is implausible."""
    k, m, _ = rule.stopping_nodes()
    keys, seen = m << 20 | k, trials << 20 | counts
    assert np.isin(seen, keys).all()
    frequency = np.bincount(np.searchsorted(keys, seen), minlength=keys.size)
    law = stats.binom(seen.size, np.round(rule.stopping_probabilities(p), 15))
    assert np.minimum(law.cdf(frequency), law.sf(frequency - 1)).min() > 1e-7


@given(rules(), st.floats(0, 1), backgrounds)
def test_simulation_follows_the_exact_distribution(rule, p, background):
    rule = dataclasses.replace(rule, background=background)
    assert_follows(rule, p, *bs.simulate(rule, np.full(50_000, p), rng=0, workers=1))


@given(rules(), st.floats(0, 1))
def test_replay_follows_the_exact_distribution(rule, p):
    frames = np.random.default_rng(0).random((rule.max_trials + 1, 20_000)) < p
    assert_follows(rule, p, *bs.replay(rule, frames, rng=1, workers=1))


def test_a_designed_rule_follows_its_distribution():
    rule = bs.design(PRIOR, 200, check_every=4, latency=3, detection_cost=10, background=1e-3)
    assert_follows(rule, 0.02, *bs.simulate(rule, np.full(300_000, 0.02), rng=0))


def test_replay_matches_stepping_through_the_pulses():
    rule = bs.design(bs.Beta(1, 3), 20, check_every=3, latency=2, randomize=False)
    rng = np.random.default_rng(0)
    frames = rng.random((rule.max_trials, 5000)) < rng.random(5000)
    running = np.vstack([np.zeros(5000, int), frames.cumsum(axis=0)])
    q = rule.continue_probability(running, np.arange(len(running))[:, None])
    expected = q.argmin(axis=0) + 2
    counts, trials = bs.replay(rule, frames)
    np.testing.assert_array_equal(trials, expected)
    np.testing.assert_array_equal(counts, running[expected, np.arange(5000)])


def test_a_seed_fixes_the_result_for_any_workers():
    rule = bs.Rule.fixed(5.5)
    scene = np.random.default_rng(0).random((301, 403))
    frames = np.broadcast_to(scene < 0.5, (6, *scene.shape))
    for acquire, source in ((bs.simulate, scene), (bs.replay, frames)):
        first = acquire(rule, source, rng=3, workers=1)
        np.testing.assert_array_equal(acquire(rule, source, rng=3, workers=3), first)
        assert not np.array_equal(acquire(rule, source, rng=4), first)
        assert not np.array_equal(acquire(rule, source), acquire(rule, source))


def design_and_simulate(workers):
    return bs.simulate(bs.design(PRIOR, 30), np.full(70_000, 0.02), rng=0, workers=workers)


def test_calls_from_several_threads_agree():
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(design_and_simulate, [1, 2, 3])
    np.testing.assert_array_equal(others, [first, first])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")  # by NumPy's BLAS
def test_a_forked_child_agrees_with_its_parent():
    expected = design_and_simulate(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found = pool.apply_async(design_and_simulate, [2]).get(timeout=120)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_pixel_that_would_take_an_hour_can_be_interrupted(workers):
    with pytest.raises(KeyboardInterrupt), ctrl_c():
        bs.simulate(bs.Rule.fixed(2**39), np.ones(70_000), workers=workers)


def test_each_lane_of_the_generator_is_numpys_sfc64():
    seed = np.random.SeedSequence(0).generate_state(sampler.SEED_WORDS, np.uint64)
    lanes = np.reshape(sampler.list_exponentials(seed, 100), (-1, seed.size // 3)).T
    for words, draws in zip(seed.reshape(-1, 3), lanes, strict=True):
        generator = np.random.SFC64()
        generator.state |= {"state": {"state": np.append(words, np.uint64(1))}}
        uniform = (generator.random_raw(draws.size) >> 12) / 2**52
        np.testing.assert_allclose(draws, -np.log1p(-uniform), rtol=2e-15)


def test_blocks_and_successive_calls_are_independent():
    rng, scene = np.random.default_rng(0), np.full((4, 2**15), 0.5)
    rows = np.vstack([bs.simulate(bs.Rule.fixed(8), scene, rng=rng)[0] for _ in range(2)])
    assert np.abs(np.corrcoef(rows) - np.eye(8)).max() < 0.025


@pytest.mark.parametrize("shape", [(), (1, 1), (1, 7), (17, 19), (2, 3, 4)])
def test_shapes_come_back(shape):
    rule = bs.Rule.fixed(3)
    for counts, trials in (
        bs.simulate(rule, np.ones(shape)),
        bs.replay(rule, np.ones((3, *shape))),
    ):
        assert counts.shape == trials.shape == shape
        assert counts.dtype == trials.dtype == np.int64
        assert (counts == 3).all()


@pytest.mark.parametrize("dtype", [bool, "u1", "i1", ">u2", "f4"])
def test_layout_and_dtype_do_not_matter(dtype):
    rule = bs.Rule.until_detections(2, max_trials=9)
    frames = np.random.default_rng(0).random((9, 6, 10)) < 0.3
    odd = np.asfortranarray(frames.astype(dtype))[:, ::-1, ::2]
    odd.flags.writeable = False
    plain = frames[:, ::-1, ::2].copy()
    np.testing.assert_array_equal(bs.replay(rule, odd), bs.replay(rule, plain.tolist()))
    np.testing.assert_array_equal(bs.simulate(rule, odd, rng=0), bs.simulate(rule, plain, rng=0))


def test_time_goes_with_detections_not_trials():
    counts, trials = bs.simulate(
        bs.Rule.fixed(2**39), np.repeat([0, 1e-320, 2.0**-36], 2000), rng=0
    )
    assert (trials == 2**39).all()
    assert not counts[:4000].any()
    assert counts[4000:].mean() == pytest.approx(8, abs=0.3)


def test_the_background_can_be_overridden():
    rule = dataclasses.replace(bs.Rule.fixed(50), background=0.2)
    counts = bs.simulate(rule, np.zeros((100, 2)), background=[0, 0.5], rng=0)[0]
    assert not counts[:, 0].any()
    assert counts[:, 1].all()


def test_replay_says_how_many_pixels_ran_out():
    frames = np.array([[0, 0, 1, 0], [0, 0, 0, 1], [0, 1, 0, 0]])
    rule = bs.Rule.from_table([0, 0, 1], [0, 50, 0], [1, 0, 0], latency=1)
    with pytest.warns(bs.OutOfPulsesWarning, match="2 of 4 pixels") as caught:
        counts, trials = bs.replay(rule, frames)
    assert caught[0].message.pixels == 2
    assert (counts.tolist(), trials.tolist()) == ([0, 1, 1, 1], [3, 3, 2, 3])


def test_measured_pulses_spend_the_budget_of_a_fitted_prior(measured_data):
    with np.load(measured_data / "pulses" / "plant.npz") as record:
        frames = np.unpackbits(record["bits"], axis=0)[::2]
    prior = bs.fit_prior(frames.sum(axis=0), len(frames))
    counts, trials = bs.replay(bs.design(prior, 24, max_trials=len(frames)), frames, rng=0)
    assert trials.mean() == pytest.approx(24, rel=0.02)
    used = np.arange(len(frames))[:, None, None] < trials
    np.testing.assert_array_equal(counts, (frames & used).sum(axis=0))


def test_masked_pixels_get_no_trials():
    rule, scene = bs.Rule.fixed(2), np.ma.array([1.0, np.nan], mask=[0, 1])
    np.testing.assert_array_equal(bs.simulate(rule, scene), [[2, 0], [2, 0]])
    frames = np.ma.array([[1, 1], [1, 9]], mask=[[0, 0], [0, 1]])
    np.testing.assert_array_equal(bs.replay(rule, frames), [[2, 0], [2, 0]])


def test_refusals_give_the_reason():
    rule = bs.Rule.fixed(2)
    with pytest.raises(ValueError, match=r"scene\[1\] is nan"):
        bs.simulate(rule, [0.5, np.nan])
    with pytest.raises(ValueError, match=r"frames\[1, 0\] is 2"):
        bs.replay(rule, np.array([[0], [2]], np.uint8))
    with pytest.raises(ValueError, match=r"\(pulses, \.\.\.\)"):
        bs.replay(rule, 1)
    with pytest.raises(ValueError, match="does not fit"):
        bs.simulate(rule, [0.1, 0.2], background=[0, 0, 0])
    with pytest.raises(TypeError, match="must be a Rule"):
        bs.simulate(200, 0.5)
