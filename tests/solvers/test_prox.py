import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from solvers.convex_oracle import minimum_and_value, penalty_matrix

import pybernstop as bs


def noisy_steps(shape, seed=0):
    rng = np.random.default_rng(seed)
    return (np.indices(shape).sum(axis=0) // 5 % 2) + 0.3 * rng.standard_normal(shape)


def objective(x, y, weight):
    variation = sum(np.abs(np.diff(x, axis=axis)).sum() for axis in range(x.ndim))
    return np.sum((x - y) ** 2) / 2 + weight * variation


@pytest.mark.parametrize("shape", [(40,), (1, 30), (13, 17), (2, 31), (5, 6, 7)])
@pytest.mark.parametrize("weight", [0.02, 0.3, 30])
@pytest.mark.parametrize("tol", [1e-3, 1e-7])
def test_the_gap_that_tol_promises_holds_against_cvxpy(shape, weight, tol):
    y, differences = noisy_steps(shape), penalty_matrix("tv", shape)
    least, value = minimum_and_value(
        lambda x: cp.sum_squares(x - y.ravel()) / 2 + weight * cp.norm1(differences @ x),
        bs.prox_tv(y, weight, axes=range(len(shape)), tol=tol),
    )
    assert value <= least * (1 + tol + 1e-8)


@given(arrays(float, st.integers(1, 60), elements=st.integers(-4, 4)), st.floats(1e-3, 20))
def test_a_line_meets_its_optimality_conditions(y, weight):
    x = bs.prox_tv(y, weight)
    flows, jumps = np.cumsum(x - y), np.diff(x)
    assert abs(flows[-1]) < 1e-9
    assert np.all(np.abs(flows) <= weight + 1e-9)
    moves = np.abs(jumps) > 1e-9
    np.testing.assert_allclose(flows[:-1][moves], weight * np.sign(jumps[moves]), atol=1e-9)


@pytest.mark.parametrize("y", [np.linspace(0, 1, 5000) ** 2, noisy_steps((5000,)) + 1e6])
@pytest.mark.parametrize("weight", [1e-4, 0.5, 100])
def test_a_long_line_meets_them_too(y, weight):
    x = bs.prox_tv(y, weight)
    flows, jumps = np.cumsum(x - y)[:-1], np.diff(x)
    assert np.abs(flows).max() <= weight + 1e-5
    moves = np.abs(jumps) > 1e-8
    np.testing.assert_allclose(flows[moves], weight * np.sign(jumps[moves]), atol=1e-5)


@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.floats(-5, 5)))
def test_the_mean_is_kept_and_the_range_does_not_grow(y):
    x = bs.prox_tv(y, 0.7)
    assert x.mean() == pytest.approx(y.mean(), abs=1e-6)
    assert y.min() - 1e-4 <= x.min() <= x.max() <= y.max() + 1e-4


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_units_do_not_matter(scale):
    y = noisy_steps((30, 30))
    np.testing.assert_allclose(
        bs.prox_tv(scale * y, scale * 0.2) / scale, bs.prox_tv(y, 0.2), atol=1e-4
    )


@pytest.mark.parametrize("weight", [1e-20, 1e20])
def test_extreme_weights_give_the_data_or_their_mean(weight):
    y = noisy_steps((40, 50))
    np.testing.assert_allclose(bs.prox_tv(y, weight), y if weight < 1 else y.mean(), atol=1e-9)


@pytest.mark.parametrize("shape", [(700, 333), (70, 50, 60)])
def test_threads_do_not_change_the_result(shape):
    y, options = noisy_steps(shape), {"axes": range(len(shape)), "tol": 1e-4}
    np.testing.assert_array_equal(*(bs.prox_tv(y, 0.3, workers=n, **options) for n in (1, 3)))


def test_float32_stays_float32_and_integers_become_float64():
    y = noisy_steps((20, 20))
    single = bs.prox_tv(y.astype(">f4"), 0.2)
    assert single.dtype == np.float32
    assert objective(single, y, 0.2) == pytest.approx(objective(bs.prox_tv(y, 0.2), y, 0.2), 1e-5)
    assert bs.prox_tv(np.full((3, 3), 200, np.uint8), 1).tolist() == [[200.0] * 3] * 3


@pytest.mark.parametrize("axes", [0, 1, (0, 2), (2, 0)])
def test_other_axes_index_independent_signals(axes):
    y = noisy_steps((6, 7, 8))
    other = 1 if np.ndim(axes) else 2
    inner = None if np.ndim(axes) else axes
    apart = [bs.prox_tv(part, 0.2, axes=inner, tol=1e-10) for part in np.moveaxis(y, other, 0)]
    np.testing.assert_allclose(
        bs.prox_tv(y, 0.2, axes=axes, tol=1e-10), np.stack(apart, other), atol=1e-4
    )


def test_masked_entries_carry_no_weight():
    y, hidden = noisy_steps((9, 10)) - 3, np.random.default_rng(1).random((9, 10)) < 0.2
    differences, seen = penalty_matrix("tv", y.shape), np.flatnonzero(~hidden)
    least, value = minimum_and_value(
        lambda x: cp.sum_squares((x - y.ravel())[seen]) / 2 + 0.2 * cp.norm1(differences @ x),
        bs.prox_tv(np.ma.array(np.where(hidden, np.nan, y), mask=hidden), 0.2),
    )
    assert value == pytest.approx(least, 1e-5)


def test_the_input_is_not_shared_with_the_result():
    y = noisy_steps((5, 5))
    assert not np.shares_memory(bs.prox_tv(y, 0), y)


def test_falling_short_is_warned_of():
    with pytest.warns(bs.ConvergenceWarning, match="raise max_iter"):
        bs.prox_tv(noisy_steps((50, 50)), 0.5, max_iter=3)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([[1, np.nan]], {}, r"y\[0, 1\] is nan"),
        ([1, 2], {"weight": -1}, "weight"),
        ([1, 2], {"axes": 1}, "axes"),
        (np.ones((2, 2, 2, 2)), {"axes": range(4)}, "one, two or three"),
        (3.0, {}, "single number"),
        ([], {}, "empty"),
    ],
)
def test_bad_input_is_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        bs.prox_tv(y, **{"weight": 1, **options})
