import dataclasses
import pickle
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from stopping.trellis_oracles import backgrounds, posterior, priors, rules, stopped_paths

import pybernstop as bs


@given(rules())
def test_stopping_nodes_match_counted_paths(rule):
    expected = {(k, m): paths / comb(m, k) for (k, m), paths in stopped_paths(rule).items()}
    counts, trials, fraction = rule.stopping_nodes()
    found = dict(zip(zip(counts, trials, strict=True), fraction, strict=True))
    assert len(found) == counts.size
    assert found == pytest.approx(expected, abs=1e-14)


@given(rules(), priors, st.floats(0, 1))
def test_stopping_probabilities_sum_to_one(rule, prior, p):
    k, m, fraction = rule.stopping_nodes()
    under_prior = fraction * stats.betabinom.pmf(k, m, prior.alpha, prior.beta)
    at_p = fraction * [comb(n, j) * p**j * (1 - p) ** (n - j) for j, n in zip(k, m, strict=True)]
    for over, expected in ((prior, under_prior), (p, at_p)):
        assert expected.sum() == pytest.approx(1, abs=1e-12)
        np.testing.assert_allclose(rule.stopping_probabilities(over), expected, atol=1e-12)


@given(rules(), priors, backgrounds)
def test_law_of_total_variance(rule, prior, background):
    rule = dataclasses.replace(rule, background=background)
    k, m, _ = rule.stopping_nodes()
    means = bs.estimate(k, m, prior, background=background).mean
    spread = rule.stopping_probabilities(prior) @ (means - prior.mean) ** 2
    assert rule.mse(prior) + spread == pytest.approx(prior.variance, rel=1e-11)
    assert rule.bias(prior) == pytest.approx(0, abs=1e-13)


@given(rules(), priors, backgrounds, st.floats(1e-6, 1))
def test_performance_at_a_true_probability(rule, prior, background, p):
    rule = dataclasses.replace(rule, prior=prior, background=background, detection_cost=3)
    chance = 1 - (1 - p) * (1 - background)
    ends = stopped_paths(rule)
    k, m = np.array(list(ends)).T
    weights = list(ends.values()) * chance**k * (1 - chance) ** (m - k)
    nodes = [posterior(prior, *node, background) for node in ends]
    mean, mean_log = (np.array([node[key] for node in nodes]) for key in ("mean", "mean_log"))
    ml = np.clip((k / np.maximum(m, 1) - background) / (1 - background), 0, 1)
    for found, values in [
        (rule.expected_trials(p), m),
        (rule.expected_counts(p), k),
        (rule.expected_cost(p), m + 3 * k),
        (rule.bias(p), mean - p),
        (rule.mse(p), (mean - p) ** 2),
        (rule.mse(p, estimator="ml"), (ml - p) ** 2),
        (rule.log_mse(p), (mean_log - np.log(p)) ** 2),
    ]:
        assert found == pytest.approx(weights @ values, rel=1e-9, abs=1e-12)


def test_a_mismatched_prior_is_the_average_over_true_probabilities():
    rule = bs.design(bs.Beta(2, 9), 12, background=0.05)
    x, weights = np.polynomial.legendre.leggauss(200)
    p = (x + 1) / 2
    weights *= stats.beta.pdf(p, 5, 3) / 2
    for measure in (rule.mse, rule.bias, rule.log_mse, rule.expected_trials):
        assert measure(bs.Beta(5, 3)) == pytest.approx(weights @ measure(p), rel=1e-10)


@pytest.mark.parametrize("background", [0, 0.01])
def test_many_levels_are_as_exact_as_few(background):
    rule = bs.design(bs.Beta(2, 152), 100, background=background)
    p = np.append([0, 1], np.random.default_rng(0).random(50_000) ** 3)
    for measure in (rule.expected_trials, rule.mse):
        few = np.concatenate([measure(p[start : start + 20]) for start in range(0, 100, 20)])
        np.testing.assert_allclose(measure(p)[:100], few, rtol=1e-9)


def test_closed_forms_of_the_simple_rules():
    p = np.array([[0, 1e-5], [0.3, 1]])
    np.testing.assert_allclose(
        bs.Rule.fixed(300_000).mse(p, estimator="ml"), p * (1 - p) / 300_000, rtol=1e-11
    )
    assert bs.Rule.fixed(7.25).expected_trials(0.4) == pytest.approx(7.25)
    assert bs.Rule.fixed(0.25).expected_trials(0.4) == pytest.approx(0.25)
    first_photon = bs.Rule.until_detections(1, max_trials=5000)
    assert first_photon.expected_trials(1e-3) == pytest.approx((1 - 0.999**5000) / 1e-3, rel=1e-11)
    assert first_photon.bias(0.01, estimator="ml") / 0.01 + 1 == pytest.approx(np.log(100) / 0.99)


def test_dwell_until_three_detections_is_negative_binomial():
    rule, law = bs.Rule.until_detections(3, max_trials=2000), stats.nbinom(3, 0.05, loc=3)
    trials, probability = rule.dwell_distribution(0.05)
    np.testing.assert_allclose(probability, law.pmf(trials), rtol=1e-11, atol=1e-30)
    levels = [0.001, 0.5, 0.99, 1 - 1e-9]
    np.testing.assert_array_equal(rule.dwell_quantile(levels, 0.05), law.ppf(levels))
    assert rule.dwell_quantile([0, 0.5, 0.51, 1], [0, 1]).tolist() == [3, 3, 2000, 2000]


@given(st.floats(-3, 6), st.floats(-3, 6))
def test_the_ceiling_of_a_prior_bounds_its_tail(log_alpha, log_beta):
    prior = bs.Beta(10**log_alpha, 10**log_beta)
    assert stats.beta.sf(prior.ceiling(1e-12), prior.alpha, prior.beta) < 1e-12


def test_figure_3():
    p = np.linspace(0, 1, 101)
    adaptive = bs.design(bs.Beta(1, 1), 123, method="threshold")
    assert bs.Rule.fixed(123).mse(p, estimator="ml").mean() == pytest.approx(0.00134, abs=5e-6)
    assert adaptive.mse(p, estimator="ml").mean() == pytest.approx(0.00129, abs=5e-6)


def test_the_oracle_allocation_is_the_best():
    rng = np.random.default_rng(0)
    scene = rng.uniform(0, 0.3, 20)
    best = bs.oracle_allocation(scene, 50, background=0.1)
    variance = (0.1 + 0.9 * scene) * (1 - scene) / 0.9
    assert best.trials.mean() == pytest.approx(50)
    assert best.mse == pytest.approx(np.mean(variance / best.trials))
    assert best.fixed_mse == pytest.approx(variance.mean() / 50)
    others = best.trials * rng.uniform(0.9, 1.1, (100, 20))
    assert (np.mean(variance / others, axis=1) * others.mean(axis=1) / 50 > best.mse).all()
    assert bs.oracle_allocation([0, 1], 5).trials.tolist() == [5, 5]


def test_a_rule_answers_for_every_node():
    rule = bs.design(bs.Beta(2, 152), 200, check_every=4)
    assert rule.continue_probability(np.arange(3)[:, None], np.arange(5)).shape == (3, 5)
    assert rule.continue_probability(0, 0) == 1
    assert rule.continue_probability(0, 1001) == 1  # no decision falls there
    assert rule.continue_probability([0, 5, 2**50], [1000, 4, 2**53]).tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="k must be non-negative"):
        rule.continue_probability(-1, 3)


def test_a_rule_is_an_immutable_value():
    rule = bs.design(bs.Beta(2, 152), 20, latency=1)
    copy = pickle.loads(pickle.dumps(rule))
    assert copy == rule != bs.design(bs.Beta(2, 152), 21, latency=1)
    assert hash(copy) == hash(rule)
    assert repr(rule).startswith("<Rule optimal, prior=Beta(2, 152), budget=20.0, latency=1")
    with pytest.raises(AttributeError):
        rule.budget = 3
    with pytest.raises(ValueError, match="read-only"):
        copy.table.probability[0] = 0.5


def test_masked_truth_gives_nan():
    trials = bs.Rule.fixed(3).expected_trials(np.ma.array([0.5, 7], mask=[0, 1]))
    np.testing.assert_allclose(trials, [3, np.nan])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: bs.Beta(0, 1), "alpha must be positive"),
        (lambda: bs.Beta(1, 1e300), "beta must be from"),
        (lambda: bs.Rule.until_detections(1), "endless"),
        (lambda: bs.Rule.from_table([0], [0], [1]), "endless"),
        (lambda: bs.Rule.from_table([0, 2], [0, 0], [0, 0]), "no row left out"),
        (lambda: bs.Rule.from_table([0, 0], [0, 3], [1, 0], check_every=2), "multiples"),
        (lambda: bs.Rule.from_threshold(bs.Beta(1, 1), 1e-300), "beyond the limits"),
        (lambda: bs.Rule.fixed(5).expected_trials(), "no prior"),
        (lambda: bs.Rule.fixed(5).mse(0.1), "prior="),
        (lambda: bs.Rule.fixed(5).mse(0.1, estimator="map"), "'posterior', 'ml'"),
        (lambda: bs.Rule.fixed(2**31).expected_trials(0.1), "too large"),
        (lambda: bs.Rule.fixed(2**22 + 1).stopping_nodes(), "too large"),
    ],
)
def test_refusals_give_the_reason(call, reason):
    with pytest.raises(ValueError, match=reason):
        call()
