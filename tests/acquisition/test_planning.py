import json

import numpy as np
import pytest

import pybernstop as bs


def test_the_forecast_ranks_the_strategies_on_a_scene_with_edges():
    scene = 0.001 + 0.1 * bs.shepp_logan(48)
    forecast = bs.plan(*bs.simulate(bs.Rule.fixed(100), scene, rng=0))
    gains = forecast.gains
    assert (
        gains["until_detections"] < gains["fixed"] == 0 < 1.5 < min(gains["optimal"], gains["scan"])
    )
    assert forecast.verdict.startswith("Use ")
    assert (np.diff([forecast.errors[name] for name in ("fixed", "optimal", "scan")]) < 0).all()


def test_an_evenly_textured_sample_is_not_worth_adapting_to():
    rng = np.random.default_rng(0)
    pilot = rng.binomial(200, rng.uniform(0.3, 0.5, (24, 24)))
    forecast = bs.plan(pilot, 200, detection_cost=2, max_trials=400)
    assert forecast.budget == pytest.approx(200 + 2 * pilot.mean())
    assert "not worth it" in forecast.verdict
    summary = json.loads(json.dumps(forecast.summary(), allow_nan=False))
    assert summary["errors"]["fixed"][-1] is None  # three budgets are more than max_trials allows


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
