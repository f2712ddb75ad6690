import math

import cvxpy as cp
import numpy as np
import pylops
import pytest
from scipy import optimize, sparse
from scipy.sparse.linalg import aslinearoperator
from solvers.convex_oracle import (
    blur_matrix,
    minimum_and_value,
    negative_log_likelihood,
    penalty_matrix,
)

import pybernstop as bs

SHAPE = (8, 8)
SCENE = 0.3 * np.kron([[0.0, 1.0], [0.4, 0.1]], np.ones((4, 4)))
PSF = np.array([[1.0, 2, 0.5], [2, 6, 3], [0, 1, 1], [0.2, 0.4, 0]])
MATRIX = sparse.random_array((90, 64), density=0.1, rng=0).toarray() / 3


def forward_model(name):
    """The options of `reconstruct`, and the matrix that they stand for."""
    if name == "identity":
        return {}, np.eye(64)
    if name == "matrix":
        return {"operator": MATRIX, "shape": SHAPE}, MATRIX
    return {"psf": PSF, "boundary": name}, blur_matrix(PSF, SHAPE, name)


def observed(matrix, binomial, awkward, dispersion=math.inf):
    """Counts and their options; `awkward` adds uneven exposure, a background and a mask."""
    rng = np.random.default_rng(0)
    signal = (matrix @ SCENE.ravel()).reshape(SHAPE if len(matrix) == 64 else -1)
    dwell = rng.integers(10, 60, signal.shape) if awkward else 30
    options = {"trials" if binomial else "exposure": dwell}
    background = 0.0
    if awkward:
        background = rng.uniform(0, 0.02 if binomial else 0.5, signal.shape)
        options |= {"background": background, "mask": rng.random(signal.shape) < 0.1}
    if binomial:
        return rng.binomial(dwell, 1 - (1 - signal) * (1 - background)), options
    model = {"exposure": dwell, "background": background, "dispersion": dispersion}
    return bs.simulate_counts(signal, rng=rng, **model), options


@pytest.mark.parametrize("method", ["tv", "l1", "wavelet"])
@pytest.mark.parametrize("model", ["identity", "reflect", "zero", "matrix"])
@pytest.mark.parametrize("binomial", [False, True])
@pytest.mark.parametrize(("awkward", "solver"), [(False, "auto"), (True, "auto"), (True, "spiral")])
def test_convex_problems_agree_with_cvxpy(method, model, binomial, awkward, solver):
    options, matrix = forward_model(model)
    counts, data = observed(matrix, binomial, awkward)
    settings = {"method": method, "weight": 4, "wavelet": "haar", "solver": solver, "tol": 1e-7}
    result = bs.reconstruct(counts, dispersion=math.inf, **settings, **options, **data)
    seen = ~data.pop("mask", np.False_) & matrix.any(axis=1).reshape(counts.shape)
    least, value = minimum_and_value(
        lambda x: (
            negative_log_likelihood(matrix @ x, counts, seen=seen, **data)
            + 4 * cp.norm1(penalty_matrix(method, SHAPE) @ x)
        ),
        result.image,
        lambda x: [x >= 0, matrix @ x <= 1] if binomial else [x >= 0],
    )
    assert result.converged
    assert result.image.min() >= 0
    assert value == pytest.approx(least, abs=2e-4)
    assert result.objective == pytest.approx(value, abs=1e-7)


@pytest.mark.parametrize("shape", [(50,), (4, 5, 4)])
@pytest.mark.parametrize("blurred", [False, True])
def test_lines_and_volumes_agree_with_cvxpy(shape, blurred):
    rng = np.random.default_rng(1)
    counts, psf = rng.poisson(2, shape), 1 + np.pad([[[[9]]]], 1)[(1,) * (4 - len(shape))]
    matrix = blur_matrix(psf, shape, "reflect") if blurred else np.eye(counts.size)
    options = {"psf": psf if blurred else None, "axes": range(len(shape)), "dispersion": math.inf}
    least, value = minimum_and_value(
        lambda x: (
            negative_log_likelihood(matrix @ x, counts)
            + 0.3 * cp.norm1(penalty_matrix("tv", shape) @ x)
        ),
        bs.reconstruct(counts, method="tv", weight=0.3, tol=1e-7, **options).image,
        lambda x: [x >= 0],
    )
    assert value == pytest.approx(least, abs=1e-4)


@pytest.mark.parametrize("binomial", [False, True])
def test_log_tv_minimises_tv_on_the_natural_parameter(binomial):
    counts, options = observed(np.eye(64), binomial, awkward=True)
    dwell = options["trials" if binomial else "exposure"]
    del options["background"]
    result = bs.reconstruct(counts, method="log-tv", weight=1.5, tol=1e-9, **options)
    seen, x = ~options["mask"].ravel(), result.image
    cumulant = cp.logistic if binomial else cp.exp
    least, value = minimum_and_value(
        lambda t: (
            (seen * dwell.ravel()) @ cumulant(t)
            - (seen * counts.ravel()) @ t
            + 1.5 * cp.norm1(penalty_matrix("tv", SHAPE) @ t)
        ),
        np.log(x / (1 - x) if binomial else x),
    )
    assert value == pytest.approx(least, abs=1e-3)
    if binomial:
        assert result.objective == pytest.approx(value)


@pytest.mark.parametrize("method", ["tv", "l1", "wavelet"])
@pytest.mark.parametrize("model", ["identity", "zero", "matrix"])
@pytest.mark.parametrize("r", [0.05, 3])
def test_negative_binomial_solutions_are_stationary(method, model, r):
    options, matrix = forward_model(model)
    counts, data = observed(matrix, False, True, r)
    settings = {"method": method, "weight": 0.5, "wavelet": "haar", "dispersion": r, "tol": 1e-9}
    x = bs.reconstruct(counts, **settings, **options, **data).image.ravel()
    exposure = (data["exposure"] * ~data["mask"]).ravel()
    mean, y = exposure * (matrix @ x) + data["background"].ravel(), counts.ravel()
    gradient = matrix.T @ (exposure * ((r + y) / (r + mean) - y / mean))
    # Some subgradient of the penalty, with the multipliers of x ≥ 0, must cancel the gradient.
    rows = penalty_matrix(method, SHAPE)
    signs, free = np.sign(rows @ x), np.abs(rows @ x) < 1e-5
    lower = np.append(np.where(free, -1, signs - 1e-9), np.zeros(64))
    upper = np.append(np.where(free, 1, signs + 1e-9), np.where(x < 1e-5, np.inf, 1e-9))
    system = np.hstack([0.5 * rows.T, -np.eye(64)])
    rest = optimize.lsq_linear(system, -gradient, (lower, upper), "bvls").fun
    assert np.abs(rest).max() < 0.02


@pytest.mark.parametrize("method", ["tv", "l1", "wavelet"])
def test_both_solvers_agree_on_overdispersed_counts(method):
    options, matrix = forward_model("zero")
    counts, data = observed(matrix, False, False, 9)
    settings = {"method": method, "weight": 2, "dispersion": 9, "tol": 1e-7, **options, **data}
    ours, papers = (bs.reconstruct(counts, solver=s, **settings) for s in ("auto", "spiral"))
    assert ours.objective == pytest.approx(papers.objective, abs=1e-4)
    np.testing.assert_allclose(ours.image, papers.image, atol=3e-3)


def test_a_huge_dispersion_is_poisson():
    counts, data = observed(np.eye(64), False, False)
    fits = [
        bs.reconstruct(counts, method="tv", weight=4, dispersion=r, **data)
        for r in (1e12, math.inf)
    ]
    assert fits[0].objective == pytest.approx(fits[1].objective, abs=1e-3)


@pytest.mark.parametrize(
    "wrap", [sparse.csr_array, sparse.coo_matrix, aslinearoperator, pylops.MatrixMult]
)
def test_every_kind_of_operator_gives_one_answer(wrap):
    counts, data = observed(MATRIX, False, False)
    settings = {"shape": SHAPE, "method": "tv", "weight": 4, "tol": 1e-8, **data}
    images = (bs.reconstruct(counts, operator=a, **settings).image for a in (MATRIX, wrap(MATRIX)))
    np.testing.assert_allclose(*images, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("method", ["tv", "l1", "wavelet"])
def test_the_scale_of_the_operator_or_the_exposure_changes_nothing(scale, method):
    counts, _ = observed(MATRIX, False, False)
    settings = {"shape": SHAPE, "method": method, "dispersion": 20}
    plain = bs.reconstruct(counts, operator=MATRIX, weight=0.1, **settings)
    for scaled in ({"operator": scale * MATRIX}, {"operator": MATRIX, "exposure": scale}):
        result = bs.reconstruct(counts, weight=0.1 * scale, **scaled, **settings)
        np.testing.assert_allclose(result.image * scale, plain.image, atol=0.01)
        assert result.iterations == pytest.approx(plain.iterations, rel=0.3)


@pytest.mark.parametrize("method", ["tv", "log-tv", "reweighted-tv", "wavelet", "l1", "patch"])
def test_a_weight_of_zero_is_maximum_likelihood(method):
    counts, _ = observed(np.eye(64), True, False)
    np.testing.assert_allclose(
        bs.reconstruct(counts, 30, method=method, weight=0).image, counts / 30
    )


@pytest.mark.parametrize("psf", [None, PSF])
@pytest.mark.parametrize("method", ["tv", "reweighted-tv"])
@pytest.mark.parametrize("weight", [1e4, 1e12])
def test_a_huge_weight_gives_the_pooled_level(psf, method, weight):
    counts = np.random.default_rng(0).binomial(30, 0.2, (40, 50))
    result = bs.reconstruct(counts, 30, method=method, weight=weight, psf=psf)
    np.testing.assert_allclose(result.image, counts.mean() / 30, rtol=0.01)


def test_a_background_is_modelled_and_not_subtracted():
    counts = np.random.default_rng(0).poisson(3.2, (60, 60))
    image = bs.reconstruct(counts, background=3, method="tv", weight=5).image
    np.testing.assert_allclose(image, counts.mean() - 3, atol=0.01)
