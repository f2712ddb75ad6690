import json

import numpy as np
import pytest

import pybernstop as bs
from pybernstop.acquisition.planning import _select_tiles


def test_the_forecast_ranks_the_strategies_on_a_scene_with_edges():
    scene = 0.001 + 0.1 * bs.shepp_logan(48)
    forecast = bs.plan(*bs.simulate(bs.Rule.fixed(100), scene, rng=0))
    gains = forecast.gains
    assert (
        gains["until_detections"] < gains["fixed"] == 0 < 1.5 < min(gains["optimal"], gains["scan"])
    )
    assert forecast.verdict.startswith("Use ")
    assert len(repr(forecast).splitlines()) == 5
    assert (np.diff([forecast.errors[name] for name in ("fixed", "optimal", "scan")]) < 0).all()


def test_an_evenly_textured_sample_is_not_worth_adapting_to():
    rng = np.random.default_rng(0)
    pilot = rng.binomial(200, rng.uniform(0.3, 0.5, (24, 24)))
    forecast = bs.plan(pilot, 200, detection_cost=2, max_trials=400)
    assert forecast.budget == pytest.approx(200 + 2 * pilot.mean())
    assert "not worth it" in forecast.verdict
    summary = json.loads(json.dumps(forecast.summary(), allow_nan=False))
    assert summary["errors"]["fixed"][-1] is None  # three budgets are more than max_trials allows


@pytest.mark.parametrize(("seed", "background"), [(0, 0), (1, 0), (2, 0.05)])
def test_a_flat_sample_is_promised_nothing(seed, background):
    pilot = np.random.default_rng(seed).binomial(100, 0.02 + background, (48, 48))
    forecast = bs.plan(pilot, 100, background=background)
    assert set(forecast.gains.values()) == {0}
    assert "keep fixed dwell" in forecast.verdict


def test_a_gain_within_its_margin_is_not_recommended():
    gains, margins = {"fixed": 0, "optimal": 2, "scan": 1}, {"fixed": 0, "optimal": 3, "scan": 0.2}
    assert "multi-pass" in bs.Forecast(9, np.ones(3), {}, gains, 1, margins).verdict


@pytest.mark.parametrize(
    ("options", "possible"),
    [({"block": (1, 16)}, {"fixed", "scan"}), ({"burst": 40}, {"fixed", "optimal", "scan"})],
)
def test_only_what_the_instrument_can_run_is_forecast(options, possible):
    scene = np.ma.MaskedArray(0.001 + 0.1 * bs.shepp_logan(100), np.eye(100))
    forecast = bs.plan(*bs.simulate(bs.Rule.fixed(100), scene, rng=0), **options)
    assert {name for name, gain in forecast.gains.items() if np.isfinite(gain)} == possible
    assert forecast.gains["scan"] > 0.5


def test_tiles_stand_for_a_large_pilot_and_hold_whole_blocks():
    rows, columns = (_select_tiles(index, (3, 16)) for index in np.indices((2000, 1500)))
    assert 100_000 < rows.size < 250_000
    assert np.ptp(rows) > 1400
    assert not np.ptp(columns[0].reshape(-1, 16) // 16, axis=1).any()
    assert not np.ptp(rows[:, 0].reshape(-1, 3) // 3, axis=1).any()


@pytest.mark.parametrize("side", [48, 100])
def test_the_design_for_a_blank_pilot_is_refused_at_once_unless_capped(side):
    prior = bs.fit_prior(np.zeros((side, side)), 100)
    with pytest.raises(ValueError, match=r"almost no counts.*max_trials"):
        bs.design(prior, 100)
    assert bs.design(prior, 100, max_trials=1000).expected_trials() == pytest.approx(100)


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        (np.zeros((30, 30)), {}, "too few"),
        (np.ones((2, 2, 9, 9)), {}, "one line, image or volume"),
        (np.ones((12, 12)), {"max_trials": 5}, "over max_trials"),
    ],
)
def test_a_useless_pilot_is_refused(counts, options, message):
    with pytest.raises(ValueError, match=message):
        bs.plan(counts, 10, **options)


def test_a_dwell_too_long_to_design_for_leaves_the_other_forecasts():
    pilot = np.random.default_rng(0).binomial(100, 0.001 + 0.1 * bs.shepp_logan(24)).astype(float)
    pilot[0] = np.nan  # missing
    gains = bs.plan(pilot, 100, budget=1e6).gains
    assert np.isnan(gains["optimal"])
    assert gains["scan"] > 0.5
