from concurrent.futures import CancelledError

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from memory import traced
from stopping.interrupts import ctrl_c
from stopping.trellis_oracles import (
    backgrounds,
    lagrangian_optimum,
    least_risk,
    posterior,
    priors,
    shapes,
)

import pybernstop as bs
from pybernstop._threads import thread_pool, wait_for_result
from pybernstop.stopping import induction
from pybernstop.stopping.induction import StoppingProblem

METHODS = ["optimal", "threshold"]
PRIOR = bs.Beta(2, 152)


def gain(prior, k, m):
    """Equation (5)."""
    total = prior.alpha + prior.beta + m
    return (prior.alpha + k) * (prior.beta + m - k) / (total * (total + 1)) ** 2


def risk(rule):
    return rule.log_mse() if rule.loss == "log" else rule.mse()


def randomised_nodes(rule):
    return np.count_nonzero(rule.table.probability % 1)


@st.composite
def limited_problems(draw):
    """A prior, a budget that the limits allow, and the limits."""
    prior, period, latency = draw(priors), draw(st.integers(1, 3)), draw(st.integers(0, 3))
    first = period * draw(st.integers(0, 2)) + latency
    last = first + period * draw(st.integers(1, 12 // period))
    limits = {
        "loss": draw(st.sampled_from(["squared", "log"])),
        "background": draw(backgrounds),
        "detection_cost": draw(st.sampled_from([0.0, 5.0])),
        "min_trials": max(first - draw(st.integers(0, period - 1)), 0),
        "max_trials": last + draw(st.integers(0, period - 1)),
        "check_every": period,
        "latency": latency,
    }
    chance = 1 - (1 - prior.mean) * (1 - limits["background"])
    trials = first + draw(st.floats(0.01, 0.99)) * (last - first)
    return prior, trials * (1 + limits["detection_cost"] * chance), limits


@given(shapes, shapes)
def test_equations_2_to_4(a, b):
    prior = bs.Beta(a, b)
    stop, go_on = bs.Rule.from_table([0], [0], [0]).mse(prior), bs.Rule.fixed(1).mse(prior)
    assert stop == pytest.approx(a * b / ((a + b) ** 2 * (a + b + 1)), rel=1e-13)
    assert stop == pytest.approx(prior.variance, rel=1e-13)
    assert go_on == pytest.approx(a * b / ((a + b) * (a + b + 1) ** 2), rel=1e-13)
    assert stop - go_on == pytest.approx(gain(prior, 0, 0), rel=1e-10)


@given(priors, st.integers(0, 40), st.floats(0, 1))
def test_equations_5_and_6_even_at_a_tie(prior, trials, share):
    threshold = gain(prior, round(share * trials), trials)
    k, m = np.triu_indices(150)
    q = bs.Rule.from_threshold(prior, threshold).continue_probability(k, m)
    np.testing.assert_array_equal(q, gain(prior, k, m) >= threshold * (1 - 1e-13))


def test_figure_2():
    rule = bs.Rule.from_threshold(bs.Beta(1, 1), 0.005)
    assert rule.expected_trials() == pytest.approx(3.7, rel=1e-14)
    assert rule.mse() == pytest.approx(0.0289795918, rel=1e-8)
    assert rule.max_trials == 5


@pytest.mark.parametrize(
    ("alpha", "beta", "budget", "expected"),
    [
        (1, 1, 123, [1.33333333e-3, 1.24649359e-3, 1.24641111e-3]),
        (2, 152, 58, [6.00738276e-5, 5.85919017e-5, 5.85851551e-5]),
        (2, 152, 200, [3.59764165e-5, 3.40310530e-5, 3.40257870e-5]),
        (0.5, 0.5, 20, [5.95238095e-3, 5.29134918e-3, 5.28627768e-3]),
        (0.01, 1, 1, [2.45067946e-3, 2.00297689e-3, 2.00201501e-3]),
        (0.01, 1, 10, [4.47399248e-4, 1.53019521e-4, 1.51080258e-4]),
    ],
)
def test_reference_risks(alpha, beta, budget, expected):
    prior = bs.Beta(alpha, beta)
    rules = [bs.Rule.fixed(budget), *(bs.design(prior, budget, method=m) for m in METHODS[::-1])]
    np.testing.assert_allclose([rule.mse(prior) for rule in rules], expected, rtol=1e-8)


@given(priors | shapes.map(lambda a: bs.Beta(a, a)), st.floats(1e-6, 1) | st.floats(1, 150))
def test_budget_is_met_and_nothing_beats_the_optimum(prior, budget):
    optimal, threshold = (bs.design(prior, budget, method=method) for method in METHODS)
    for rule in (optimal, threshold):
        assert rule.expected_trials() == pytest.approx(budget, rel=1e-12, abs=0)
        assert randomised_nodes(rule) <= 1
    assert optimal.mse() <= min(threshold.mse(), bs.Rule.fixed(budget).mse(prior)) * (1 + 1e-10)


@given(priors, st.floats(10, 150))
def test_threshold_beats_fixed_dwell_past_the_first_few_trials(prior, budget):
    fixed = bs.Rule.fixed(budget).mse(prior)
    assert bs.design(prior, budget, method="threshold").mse() <= fixed * (1 + 1e-12)


@given(priors, st.floats(0.1, 60))
def test_the_threshold_method_opens_nodes_in_order_of_gain(prior, budget):
    rule = bs.design(prior, budget, method="threshold")
    k, m = np.triu_indices(rule.max_trials + 2)
    stops = rule.stopping_nodes()
    opened = gain(prior, k, m)[rule.continue_probability(k, m) > 0]
    likely = rule.stopping_probabilities() > 1e-3
    assert gain(prior, stops.counts, stops.trials)[likely].max() <= opened.min() * (1 + 1e-6)


@given(limited_problems())
def test_limits_agree_with_a_linear_programme(problem):
    prior, budget, limits = problem
    rule = bs.design(prior, budget, **limits)
    assert risk(rule) == pytest.approx(least_risk(prior, budget, **limits), rel=1e-9)


@given(limited_problems(), st.sampled_from(METHODS))
def test_limits_are_kept(problem, method):
    prior, budget, limits = problem
    rule = bs.design(prior, budget, method=method, **limits)
    trials = rule.stopping_nodes().trials
    assert rule.expected_cost() == pytest.approx(budget, rel=1e-12)
    assert limits["min_trials"] <= trials.min() <= rule.max_trials <= limits["max_trials"]
    assert not ((trials - limits["latency"]) % limits["check_every"]).any()


@given(limited_problems())
def test_deterministic_rules(problem):
    prior, budget, limits = problem
    rule = bs.design(prior, budget, randomize=False, **limits)
    assert randomised_nodes(rule) == 0
    assert rule.expected_cost() <= budget * (1 + 1e-12)

    period, latency = limits["check_every"], limits["latency"]
    timing = {"check_every": period, "latency": latency}
    chance = 1 - (1 - prior.mean) * (1 - limits["background"])
    dwell = (budget / (1 + limits["detection_cost"] * chance) - latency) // period * period
    trials = int(dwell) + latency
    nodes = (posterior(prior, k, trials, limits["background"]) for k in range(trials + 1))
    ways = np.poly1d([1.0, 1.0]) ** trials
    fixed = sum(ways[k] * n["probability"] * n[limits["loss"]] for k, n in enumerate(nodes))
    assert risk(rule) <= fixed * (1 + 1e-11)

    table = bs.design(prior, budget, **limits).table
    closed = bs.Rule.from_table(table.counts, table.trials, table.probability // 1, **timing).table
    nearest = bs.Rule(closed, "custom", prior, None, limits["loss"], limits["background"])
    assume(nearest.expected_trials() * (1 + limits["detection_cost"] * chance) <= budget)
    assert risk(rule) <= risk(nearest) * (1 + 1e-11)


@pytest.mark.parametrize(
    ("prior", "price", "loss", "background"),
    [
        (bs.Beta(0.3, 4), 1e-4, "squared", 0.0),
        (bs.Beta(0.3, 4), 1e-4, "squared", 0.1),
        (bs.Beta(1, 3), 2e-2, "log", 0.0),
        (bs.Beta(1, 3), 1e-2, "log", 0.1),
    ],
)
def test_the_trellis_is_deep_enough_without_max_trials(prior, price, loss, background):
    table = StoppingProblem(prior, True, loss == "log", background).solve(price)
    rule = bs.Rule(table, "optimal", prior, None, loss, background)
    best = lagrangian_optimum(prior, price, 90, loss, background)
    assert risk(rule) + price * rule.expected_trials() == pytest.approx(best, rel=1e-11)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"background": 0.01},
        {"detection_cost": 30, "check_every": 8, "latency": 5},
        {"loss": "log"},
        {"loss": "log", "background": 0.02, "check_every": 50, "latency": 2},
    ],
)
@pytest.mark.parametrize("prior", [bs.Beta(0.4, 150), bs.Beta(30, 4000)], ids=repr)
def test_ignoring_improbable_rows_costs_nothing(monkeypatch, prior, options):
    monkeypatch.setattr(induction, "WHOLE_DEPTH", 0)
    capped = bs.design(prior, 100, max_trials=1500, **options)
    monkeypatch.setattr(
        StoppingProblem, "_choose_extent", lambda self, price: (self.last, self.last, 0.0)
    )
    whole = bs.design(prior, 100, max_trials=1500, **options)
    assert risk(capped) == pytest.approx(risk(whole), rel=1e-10)


@pytest.mark.parametrize("method", METHODS)
def test_lidar_scale(method):
    prior = bs.Beta(1, 5000)
    with traced() as memory:
        rule = bs.design(prior, 50_000, method=method)
    assert memory.peak < 100e6
    assert rule.expected_trials() == pytest.approx(50_000, rel=1e-12)
    # With many counts a pixel's dwell follows √p, for which the risk tends to this share.
    assert np.pi / 4 < rule.mse() / bs.Rule.fixed(50_000).mse(prior) < 0.83
    dead, typical, hot = rule.expected_trials([0, 2e-4, 1])
    assert 0 < dead < typical < hot <= rule.max_trials
    assert bs.simulate(rule, [0, 1], rng=0)[1].tolist() == pytest.approx([dead, hot], abs=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "scene",
    [
        0.001 + 0.1 * bs.shepp_logan(32),
        np.random.default_rng(0).uniform(0, 0.2, 5000),
        np.zeros(3),
        [0.0, 0.01, 1.0],
        0.02,
    ],
    ids=["phantom", "continuous", "dark", "dead and hot", "one level"],
)
def test_budget_on_a_scene(scene, method):
    rule = bs.design(PRIOR, 58, method=method, scene=scene)
    assert np.mean(rule.expected_trials(scene)) == pytest.approx(58, abs=1e-9)


def test_a_masked_pixel_has_no_say_in_the_budget():
    scene = np.ma.array([0.01, 0.03, np.nan], mask=[0, 0, 1])
    assert bs.design(PRIOR, 30, scene=scene) == bs.design(PRIOR, 30, scene=[0.01, 0.03])


@pytest.mark.parametrize("loss", ["squared", "log"])
@pytest.mark.parametrize("shape", [(1e6, 1e9), (1e-4, 1e-4), (1e-3, 10), (500, 2), (1e9, 1e9)])
def test_extreme_priors(shape, loss):
    rule = bs.design(bs.Beta(*shape), 25.5, loss=loss, max_trials=4000)
    assert rule.expected_trials() == pytest.approx(25.5, rel=1e-12)


def test_a_prior_far_stronger_than_the_budget_stakes_it_on_a_few_pixels():
    prior = bs.Beta(1, 30_000)
    rule = bs.design(prior, 50)
    assert rule.expected_trials() == pytest.approx(50, rel=1e-12)
    assert rule.dwell_quantile(0.9) < 50 < 1000 < rule.dwell_quantile(0.999)
    assert rule.mse() < bs.Rule.fixed(50).mse(prior)


def test_the_log_loss_favours_dark_pixels():
    dark, bright = bs.design(PRIOR, 200, loss="log").expected_trials([0.002, 0.05])
    assert dark > 200 > bright


@pytest.mark.parametrize("limits", [{"max_trials": 24}, {"min_trials": 24}, {"latency": 24}])
def test_a_budget_at_a_limit_is_fixed_dwell(limits):
    assert set(bs.design(PRIOR, 24, **limits).stopping_nodes().trials) == {24}


@pytest.mark.parametrize(
    ("budget", "options", "reason"),
    [
        (0, {}, "budget must be positive"),
        (np.nan, {}, "budget must be positive"),
        (1e30, {}, "less than"),
        (1e7, {}, "beyond the limits"),
        (10, {"method": "best"}, "'optimal', 'threshold'"),
        (10, {"loss": "abs"}, "'squared', 'log'"),
        (10, {"background": 1}, "background"),
        (10, {"check_every": 0}, "check_every"),
        (10, {"latency": 1.5}, "latency"),
        (10, {"scene": [0.1, 2]}, r"scene\[1\] is 2"),
        (10, {"min_trials": 11}, "too small"),
        (10, {"latency": 11}, "too small"),
        (10, {"min_trials": 10, "detection_cost": 1}, "too small"),
        (10, {"max_trials": 9}, "cannot be spent"),
        (10, {"max_trials": 11, "check_every": 4}, "cannot be spent"),
        (10, {"min_trials": 12, "max_trials": 8}, "more than max_trials"),
        (10, {"min_trials": 9, "max_trials": 11, "check_every": 4}, "no such number"),
        (10, {"max_trials": 20, "latency": 21}, "no such number"),
    ],
)
def test_refusals_give_the_reason(budget, options, reason):
    with pytest.raises(ValueError, match=reason):
        bs.design(PRIOR, budget, **options)


def test_a_prior_that_no_trial_can_move_is_refused():
    with pytest.raises(ValueError, match="lost to rounding"):
        bs.design(bs.Beta(1e12, 1e-9), 3, loss="log", max_trials=7)


def test_the_prior_must_be_a_beta():
    with pytest.raises(TypeError, match="must be a Beta"):
        bs.design((2, 152), 10)


def test_a_sweep_can_be_interrupted():
    with pytest.raises(KeyboardInterrupt) as caught, ctrl_c():
        bs.Rule.from_threshold(bs.Beta(1, 1), 1e-11)
    assert "check_interrupt" in caught.traceback[-1].name


def test_a_sweep_in_a_worker_stops_with_its_caller():
    with pytest.raises(KeyboardInterrupt), ctrl_c(), thread_pool(1) as pool:  # noqa: PT012
        sweep = pool.submit(bs.Rule.from_threshold, bs.Beta(1, 1), 1e-11)
        wait_for_result(sweep)
    assert isinstance(sweep.exception(), CancelledError)
